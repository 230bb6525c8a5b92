//! Finds a function in the kernel's description of itself (BTF), by whose number a BPF program calls it.

use zerocopy::FromBytes;

const FUNCTION: u32 = 12;

/// `None`: this kernel has no such function, or does not describe itself.
pub(super) fn function_id(name: &str) -> Option<u32> {
    let btf = std::fs::read("/sys/kernel/btf/vmlinux").ok()?;
    let ([_, header_len, types_at, types_len, strings_at], _) = <[u32; 5]>::read_from_prefix(&btf).ok()?;
    let section = |at: u32| btf.get(header_len as usize + at as usize..);
    let mut types = section(types_at)?.get(..types_len as usize)?;
    let strings = section(strings_at)?;
    let name = [name.as_bytes(), &[0]].concat();
    for id in 1.. {
        let ([name_at, info, _], rest) = <[u32; 3]>::read_from_prefix(types).ok()?;
        let kind = info >> 24 & 0x1f;
        let members = info as usize & 0xffff;
        if kind == FUNCTION && strings.get(name_at as usize..)?.starts_with(&name) {
            return Some(id);
        }
        types = rest.get(trailer_len(kind, members)?..)?;
    }
    None
}

/// How many bytes follow the common part of a type.
fn trailer_len(kind: u32, members: usize) -> Option<usize> {
    Some(match kind {
        // Pointers, forward declarations, typedefs, qualifiers, functions, floats and type tags.
        2 | 7..=12 | 16 | 18 => 0,
        // Integers, variables and declaration tags.
        1 | 14 | 17 => 4,
        // Arrays.
        3 => 12,
        // Enums and prototypes.
        6 | 13 => 8 * members,
        // Structs, unions, sections and 64-bit enums.
        4 | 5 | 15 | 19 => 12 * members,
        _ => return None,
    })
}
