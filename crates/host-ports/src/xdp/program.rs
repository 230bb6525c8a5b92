//! The XDP program that sends each queue's frames to its socket. It is short, so it needs no compiler.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

use super::btf;
use crate::interface::last_errno;

const MAP_CREATE: libc::c_int = 0;
const MAP_UPDATE_ELEM: libc::c_int = 2;
const PROG_LOAD: libc::c_int = 5;
const LINK_CREATE: libc::c_int = 28;
const LINK_UPDATE: libc::c_int = 29;

const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const FLAG_GENERIC: u32 = 1 << 1;
const FLAG_IN_DRIVER: u32 = 1 << 2;
const DEVICE_BOUND: u32 = 1 << 6;

/// A loaded program, and its map of sockets. Frames of a queue without a socket go on to the host.
pub(super) struct XdpProgram {
    program: OwnedFd,
    sockets: OwnedFd,
}

/// A program on an interface.
pub(super) struct AttachedProgram {
    pub program: XdpProgram,
    /// The kernel detaches the program when this closes, however the switch ends.
    pub link: OwnedFd,
    /// Only then can a socket work without a copy.
    pub is_in_driver: bool,
    pub restores_tags: bool,
}

impl AttachedProgram {
    /// `knows_tags`: its driver tells a program of a VLAN tag that is kept beside the frame, if the kernel can ask.
    pub fn to(interface: u32, queues: usize, knows_tags: bool) -> Result<Self, Errno> {
        if knows_tags
            && let Ok(program) = XdpProgram::restoring_tags(interface, queues)
            && let Ok(link) = program.link(interface, FLAG_IN_DRIVER)
        {
            return Ok(Self { program, link, is_in_driver: true, restores_tags: true });
        }
        let program = XdpProgram::load(&[], 0, queues)?;
        let (link, is_in_driver) = match program.link(interface, FLAG_IN_DRIVER) {
            Ok(link) => (link, true),
            Err(error @ (Errno::BUSY | Errno::EXIST | Errno::PERM)) => return Err(error),
            Err(_) => (program.link(interface, FLAG_GENERIC)?, false),
        };
        Ok(Self { program, link, is_in_driver, restores_tags: false })
    }
}

impl XdpProgram {
    /// One that first puts such a tag back into its frame. It needs Linux 6.8.
    pub fn restoring_tags(interface: u32, queues: usize) -> Result<Self, Errno> {
        let read_tag = btf::function_id("bpf_xdp_metadata_rx_vlan_tag").ok_or(Errno::OPNOTSUPP)?;
        let context_as_r1 = instruction(MOVE, 1, 6, 0, 0);
        let set = |register, value| instruction(SET, register, 0, 0, value);
        let point = |register, at| [instruction(MOVE, register, 10, 0, 0), instruction(ADD, register, 0, 0, at)];
        let call = |helper| instruction(CALL, 0, 0, 0, helper);
        // if r0 != 0: return XDP_DROP
        let or_drop = [instruction(SKIP_IF_EQUAL, 0, 0, 2, 0), set(0, 1), EXIT];
        // The stack's last 16 bytes become the frame's first: the addresses, the tag's type, and the tag.
        let insert_tag = [
            // The tag comes in the host's byte order.
            &[instruction(LOAD_16, 2, 10, -2, 0), instruction(TO_BIG_ENDIAN, 2, 0, 0, 16)][..],
            &[instruction(STORE_16, 10, 2, -2, 0)],
            // bpf_xdp_load_bytes(context, 0, stack - 16, 12)
            &[context_as_r1, set(2, 0)],
            &point(3, -16),
            &[set(4, 12), call(189)],
            &or_drop,
            // bpf_xdp_adjust_head(context, -4)
            &[context_as_r1, set(2, -4), call(44)],
            &or_drop,
            // bpf_xdp_store_bytes(context, 0, stack - 16, 16)
            &[context_as_r1, set(2, 0)],
            &point(3, -16),
            &[set(4, 16), call(190)],
            &or_drop,
        ]
        .concat();
        let prologue = [
            &[instruction(MOVE, 6, 1, 0, 0), instruction(CLEAR_64, 10, 0, -16, 0), instruction(CLEAR_64, 10, 0, -8, 0)]
                [..],
            // if bpf_xdp_metadata_rx_vlan_tag(context, stack - 4, stack - 2) == 0: insert_tag
            &point(2, -4),
            &point(3, -2),
            &[instruction(CALL, 0, KERNEL_FUNCTION, 0, read_tag as i32)],
            &[instruction(SKIP_UNLESS_EQUAL, 0, 0, insert_tag.len() as i16, 0)],
            &insert_tag,
            &[context_as_r1],
        ];
        Self::load(&prologue.concat(), interface, queues)
    }

    /// `prologue` leaves the context in r1. One that asks the driver needs its interface as `bound_to`; others give 0.
    fn load(prologue: &[u64], bound_to: u32, queues: usize) -> Result<Self, Errno> {
        // SAFETY: this command's attributes hold no address.
        let sockets = unsafe { create(MAP_CREATE, &[MAP_TYPE_XSKMAP, 4, 4, queues as u32]) }?;
        let redirect = [
            // r2 = context->rx_queue_index
            instruction(LOAD_32, 2, 1, 16, 0),
            // r1 = the map, in two slots
            instruction(SET_64, 1, 1, 0, sockets.as_raw_fd()),
            0,
            // r3 = XDP_PASS
            instruction(SET, 3, 0, 0, 2),
            // return bpf_redirect_map(r1, r2, r3)
            instruction(CALL, 0, 0, 0, 51),
            EXIT,
        ];
        let code = [prologue, &redirect].concat();
        // This is how the kernel spells the MIT licence, and it lets only such programs call its functions.
        let ([c0, c1], [l0, l1]) = (address(&code[..]), address(c"Dual MIT/GPL"));
        let flags = if bound_to == 0 { 0 } else { DEVICE_BOUND };
        // The zeroes are for a log, a version and a name.
        let attributes = [PROG_TYPE_XDP, code.len() as u32, c0, c1, l0, l1, 0, 0, 0, 0, 0, flags, 0, 0, 0, 0, bound_to];
        // SAFETY: the addresses are of as many instructions as are named, and of a C string.
        Ok(Self { program: unsafe { create(PROG_LOAD, &attributes) }?, sockets })
    }

    fn link(&self, interface: u32, flags: u32) -> Result<OwnedFd, Errno> {
        // SAFETY: this command's attributes hold no address.
        unsafe { create(LINK_CREATE, &[self.program.as_raw_fd() as u32, interface, ATTACH_TYPE_XDP, flags]) }
    }

    /// Takes the place of a link's program, between two frames.
    pub fn take_over(&self, link: &OwnedFd) -> Result<(), Errno> {
        // SAFETY: this command's attributes hold no address.
        unsafe { bpf(LINK_UPDATE, &[link.as_raw_fd() as u32, self.program.as_raw_fd() as u32]) }.map(drop)
    }

    pub fn redirect(&self, queue: u32, socket: impl AsFd) -> Result<(), Errno> {
        let socket = socket.as_fd().as_raw_fd();
        let ([k0, k1], [v0, v1]) = (address(&queue), address(&socket));
        // SAFETY: the addresses are of a key and a value of four bytes each, as the map has them.
        unsafe { bpf(MAP_UPDATE_ELEM, &[self.sockets.as_raw_fd() as u32, 0, k0, k1, v0, v1]) }.map(drop)
    }
}

// Operation codes. The jumps compare 32 bits.
const ADD: u8 = 0x07;
const SKIP_IF_EQUAL: u8 = 0x16;
const SET_64: u8 = 0x18;
const SKIP_UNLESS_EQUAL: u8 = 0x56;
const LOAD_32: u8 = 0x61;
const LOAD_16: u8 = 0x69;
const STORE_16: u8 = 0x6b;
const CLEAR_64: u8 = 0x7a;
const CALL: u8 = 0x85;
const SET: u8 = 0xb7;
const MOVE: u8 = 0xbf;
const TO_BIG_ENDIAN: u8 = 0xdc;
const EXIT: u64 = 0x95;
/// In a call's source register.
const KERNEL_FUNCTION: u8 = 2;

fn instruction(code: u8, to: u8, from: u8, offset: i16, value: i32) -> u64 {
    u64::from(code) | u64::from(to | from << 4) << 8 | u64::from(offset as u16) << 16 | u64::from(value as u32) << 32
}

fn address<T: ?Sized>(of: &T) -> [u32; 2] {
    let address = std::ptr::from_ref(of).cast::<u8>().expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}

/// # Safety
/// `attributes` must be the start of the command's `bpf_attr`, and each address in it must be of what it should be.
unsafe fn bpf(command: libc::c_int, attributes: &[u32]) -> Result<libc::c_int, Errno> {
    // SAFETY: the kernel reads this many bytes and takes the rest for zeroes. The caller vouches for the addresses.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) } {
        result @ 0.. => Ok(result as libc::c_int),
        _ => Err(last_errno()),
    }
}

/// # Safety
/// As for `bpf`, and the command must be one that returns a descriptor.
unsafe fn create(command: libc::c_int, attributes: &[u32]) -> Result<OwnedFd, Errno> {
    // SAFETY: the caller vouches for the attributes, and the descriptor is new.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}
