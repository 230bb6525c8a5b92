//! The XDP program that sends each queue's frames to its socket. It is six instructions, so it needs no compiler.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

use crate::interface::last_errno;

const MAP_CREATE: libc::c_int = 0;
const MAP_UPDATE_ELEM: libc::c_int = 2;
const PROG_LOAD: libc::c_int = 5;
const LINK_CREATE: libc::c_int = 28;

const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const FLAG_GENERIC: u32 = 1 << 1;
const FLAG_IN_DRIVER: u32 = 1 << 2;

pub(super) struct Program {
    sockets: OwnedFd,
    /// The kernel detaches the program when this closes, however the switch ends.
    pub link: OwnedFd,
    /// Only then can a socket work without a copy.
    pub is_in_driver: bool,
}

impl Program {
    /// Frames of a queue without a socket go on to the host.
    pub fn attach(interface: u32, queues: usize) -> Result<Self, Errno> {
        // SAFETY: this command's attributes hold no address.
        let sockets = unsafe { create(MAP_CREATE, &[MAP_TYPE_XSKMAP, 4, 4, queues as u32]) }?;
        let code = [
            // r2 = context->rx_queue_index
            instruction(0x61, 2, 1, 16, 0),
            // r1 = the map, in two slots
            instruction(0x18, 1, 1, 0, sockets.as_raw_fd()),
            0,
            // r3 = XDP_PASS
            instruction(0xb7, 3, 0, 0, 2),
            // return bpf_redirect_map(r1, r2, r3)
            instruction(0x85, 0, 0, 0, 51),
            instruction(0x95, 0, 0, 0, 0),
        ];
        let ([c0, c1], [l0, l1]) = (address(&code), address(c"Apache-2.0 OR MIT"));
        // SAFETY: the addresses are of as many instructions as are named, and of a C string.
        let program = unsafe { create(PROG_LOAD, &[PROG_TYPE_XDP, code.len() as u32, c0, c1, l0, l1]) }?;
        // SAFETY: this command's attributes hold no address.
        let link =
            |flags| unsafe { create(LINK_CREATE, &[program.as_raw_fd() as u32, interface, ATTACH_TYPE_XDP, flags]) };
        match link(FLAG_IN_DRIVER) {
            Ok(link) => Ok(Self { sockets, link, is_in_driver: true }),
            Err(error @ (Errno::BUSY | Errno::EXIST | Errno::PERM)) => Err(error),
            Err(_) => Ok(Self { sockets, link: link(FLAG_GENERIC)?, is_in_driver: false }),
        }
    }

    pub fn redirect(&self, queue: u32, socket: impl AsFd) -> Result<(), Errno> {
        let socket = socket.as_fd().as_raw_fd();
        let ([k0, k1], [v0, v1]) = (address(&queue), address(&socket));
        // SAFETY: the addresses are of a key and a value of four bytes each, as the map has them.
        unsafe { bpf(MAP_UPDATE_ELEM, &[self.sockets.as_raw_fd() as u32, 0, k0, k1, v0, v1]) }.map(drop)
    }
}

fn instruction(code: u8, to: u8, from: u8, offset: u16, value: i32) -> u64 {
    u64::from(code) | u64::from(to | from << 4) << 8 | u64::from(offset) << 16 | u64::from(value as u32) << 32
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
