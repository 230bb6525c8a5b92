//! Makes a TAP device or attaches to one, and says what to do if that fails.

use std::io::{self};
use std::os::fd::OwnedFd;

use libc::{IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TAP, IFF_VNET_HDR, c_int, c_uint};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use vuswitch_core::offload::{Offload, Offloads};
use vuswitch_port_runtime::OpenError;

use crate::interface::ioctl;
use crate::{InterfaceName, UNIT_REMEDY};

const CLONE_DEVICE: &str = "/dev/net/tun";

/// One descriptor for each queue.
pub(super) fn attach(name: &InterfaceName, queues: usize, exists: bool) -> Result<Vec<OwnedFd>, OpenError> {
    let open = |_| {
        let file = rustix::fs::open(CLONE_DEVICE, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        let file = file.map_err(|error| {
            let remedy = match error {
                // That is how a cgroup's device policy refuses.
                Errno::PERM => UNIT_REMEDY,
                Errno::ACCESS => "let this user read and write that file",
                Errno::MFILE | Errno::NFILE => "raise `ulimit -n`",
                _ => "run `modprobe tun`; under systemd, also leave PrivateDevices= off",
            };
            io::Error::other(format!("cannot open {CLONE_DEVICE}: {error}; {remedy}"))
        })?;
        // The flag must match a device that exists, however many of its queues are used.
        let outcome = match set_interface(&file, name, if queues > 1 { IFF_MULTI_QUEUE } else { 0 }) {
            Err(Errno::INVAL) if queues == 1 => set_interface(&file, name, IFF_MULTI_QUEUE),
            outcome => outcome,
        };
        outcome.map(|()| file).map_err(|error| explain(error, name, queues, exists))
    };
    (0..queues).map(open).collect()
}

fn set_interface(file: &OwnedFd, name: &InterfaceName, flags: c_int) -> Result<(), Errno> {
    let mut request = name.request();
    request.ifr_ifru.ifru_flags = (IFF_TAP | IFF_NO_PI | IFF_VNET_HDR | flags) as libc::c_short;
    // SAFETY: the request takes an `ifreq`.
    unsafe { ioctl(file, libc::TUNSETIFF, &raw mut request as _) }
}

pub(super) fn command_to_make(name: &InterfaceName) -> String {
    let user = rustix::process::geteuid().as_raw();
    format!("ip tuntap add {name} mode tap multi_queue user {user} && ip link set {name} up")
}

pub(super) fn taken(name: &InterfaceName) -> io::Error {
    io::Error::other(format!(
        "another program has the device {name} open, and gets its frames; stop that, or name another"
    ))
}

fn explain(error: Errno, name: &InterfaceName, queues: usize, exists: bool) -> OpenError {
    let make = command_to_make(name);
    let failed = |message| OpenError::Failed(io::Error::other(message));
    match error {
        Errno::PERM if exists => failed(format!(
            "no permission for the device {name}, which is another user's; as root, delete it and run `{make}`"
        )),
        Errno::PERM => failed(format!(
            "making the device {name} needs the permission CAP_NET_ADMIN; grant that, or as root run `{make}`"
        )),
        Errno::BUSY => taken(name).into(),
        Errno::INVAL if queues > 1 => OpenError::Refused(format!(
            "{name} is not a TAP device with several queues; leave out queues=, or delete it and run `{make}`"
        )),
        Errno::INVAL => {
            OpenError::Refused(format!("{name} is not a TAP device; name another, or use xdp:{name} for a NIC"))
        }
        _ => failed(format!("cannot attach to the device {name}: {error}")),
    }
}

/// Checks that a descriptor is one that `attach` could have made.
pub(super) fn check(file: &OwnedFd) -> io::Result<()> {
    let mut request = [0u16; size_of::<libc::ifreq>() / 2];
    // SAFETY: the request writes an `ifreq`, whose flags follow the name.
    let is_attached = unsafe { ioctl(file, libc::TUNGETIFF, &raw mut request as _) }.is_ok();
    let wanted = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
    if !is_attached || c_int::from(request[libc::IFNAMSIZ / 2]) & wanted != wanted {
        return Err(io::Error::other("the descriptor is not one of a TAP device with virtio headers"));
    }
    Ok(rustix::fs::fcntl_setfl(file, OFlags::NONBLOCK)?)
}

/// Sets the header's length and every offload that the kernel has, and returns those.
pub(super) fn configure(file: &OwnedFd) -> io::Result<Offloads> {
    let header_len = Offload::LEN as c_int;
    // SAFETY: the request reads an `int`.
    unsafe { ioctl(file, libc::TUNSETVNETHDRSZ, &raw const header_len as _) }?;
    let for_tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
    // From Linux 6.2 on.
    if set_offloads(file, for_tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6).is_ok() {
        return Ok(Offloads::all());
    }
    set_offloads(file, for_tcp)?;
    Ok(Offloads::CHECKSUM | Offloads::TSO4 | Offloads::TSO6 | Offloads::ECN)
}

/// The device's present name, in whichever namespace it is.
pub(super) fn name_of(file: &OwnedFd) -> Option<InterfaceName> {
    let mut request = [0u8; size_of::<libc::ifreq>()];
    // SAFETY: the request writes an `ifreq`, which starts with the name.
    unsafe { ioctl(file, libc::TUNGETIFF, &raw mut request as _) }.ok()?;
    std::ffi::CStr::from_bytes_until_nul(&request).ok()?.to_str().ok()?.parse().ok()
}

pub(super) fn set_offloads(file: &OwnedFd, flags: c_uint) -> Result<(), Errno> {
    // SAFETY: the request takes a number.
    unsafe { ioctl(file, libc::TUNSETOFFLOAD, flags as usize) }
}
