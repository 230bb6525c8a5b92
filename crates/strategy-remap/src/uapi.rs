//! The parts of `kvm_helper.h` that the switch uses.

use rustix::ioctl::{Opcode, opcode};

pub const PAGE: usize = 4096;
pub const VERSION: u32 = 1;
pub const MAX_BATCH: usize = 512;
pub const VIEW_PAGES: usize = 4_194_304;
/// Any other result above 0 is a portable swap.
pub const SWAPPED_IN_PLACE: i32 = 1;

const TYPE: u8 = 0xb9;
pub const GET_INFO: Opcode = opcode::read::<Info>(TYPE, 0x40);
pub const CREATE_VIEW: Opcode = opcode::none(TYPE, 0x41);
pub const ATTACH: Opcode = opcode::write::<Attach>(TYPE, 0x42);
pub const DETACH: Opcode = opcode::write::<Detach>(TYPE, 0x43);
pub const SWAP: Opcode = opcode::write::<Swap>(TYPE, 0x44);

macro_rules! structures {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty),* })*) => {
        $(
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }
        )*

        /// C expressions, and the values that they must have.
        #[cfg(test)]
        fn layouts() -> Vec<(String, usize)> {
            vec![$(
                (format!("sizeof(struct {})", $c_name), size_of::<$name>()),
                $(
                    (format!("offsetof(struct {}, {})", $c_name, stringify!($field)), std::mem::offset_of!($name, $field)),
                    (format!("sizeof(((struct {} *)0)->{})", $c_name, stringify!($field)), size_of::<$type>()),
                )*
            )*]
        }
    };
}

structures! {
    Info = "kvm_helper_info" { version: u32, flags: u32, area_id: u64, slots: u64, quota_pages: u64, quota_used: u64 }
    Attach = "kvm_helper_attach" { area_fd: i32, slots: u32, identities: u64 }
    Detach = "kvm_helper_detach" { area_fd: i32, reserved: u32 }
    Pair = "kvm_helper_pair" { slot: [u32; 2], identity: [u32; 2], result: i32, reserved: u32 }
    Swap = "kvm_helper_swap" { area_fd: [i32; 2], count: u32, flags: u32, pairs: u64 }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    fn header_agrees(facts: &[(String, usize)]) -> bool {
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-xc", "-", "-include", "stddef.h", "-include"])
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../kvm-helper/uapi/kvm_helper.h"))
            .stdin(Stdio::piped())
            .spawn()
            .expect("a C compiler is installed");
        for (expression, value) in facts {
            let assertion = format!("_Static_assert({expression} == {value}u, \"{expression}\");\n");
            compiler.stdin.as_mut().unwrap().write_all(assertion.as_bytes()).unwrap();
        }
        compiler.wait().unwrap().success()
    }

    #[test]
    fn every_constant_and_field_matches_the_kernels_header() {
        macro_rules! constants {
            ($($name:ident),*) => { [$((format!("KVM_HELPER_{}", stringify!($name)), $name as usize)),*] };
        }
        let mut facts = layouts();
        facts.extend(constants![VERSION, MAX_BATCH, VIEW_PAGES, SWAPPED_IN_PLACE]);
        facts.extend(constants![GET_INFO, CREATE_VIEW, ATTACH, DETACH, SWAP]);
        assert!(header_agrees(&facts));
        facts[0].1 += 1;
        assert!(!header_agrees(&facts), "a difference must be noticed");
    }
}
