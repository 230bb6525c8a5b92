//! Takes hold of an interface, and says what to do if that must not or cannot be done.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use vuswitch_port_runtime::{MAX_QUEUE_PAIRS, OpenError};

use super::program::{AttachedProgram, XdpProgram};
use super::socket::XdpSocket;
use crate::interface::last_errno;
use crate::netlink::Interface;
use crate::{InterfaceName, UNIT_REMEDY};

const VETH: &str = "veth";
const CHUNK_LENS: [u32; 2] = [2048, 4096];
/// What a chunk holds besides a frame's payload: the kernel's headroom, an Ethernet header and two tags.
const OVERHEAD: u32 = 256 + 14 + 8;
/// The kernel frees a queue some time after its last socket has closed.
const RELEASE_TIME: Duration = Duration::from_secs(2);

/// An `xdp:` port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Xdp {
    pub name: InterfaceName,
    /// Take the interface even if the host uses it, or it may hide VLAN tags.
    pub is_forced: bool,
}

/// What the port holds of its interface.
pub(super) struct XdpAttachment {
    pub index: u32,
    pub mtu: u32,
    /// The program's link, and a socket that keeps the interface promiscuous.
    pub held_open: [OwnedFd; 2],
    pub sockets: Vec<Arc<XdpSocket>>,
    /// The program puts back a VLAN tag that arrives beside its frame.
    pub restores_tags: bool,
}

impl Xdp {
    fn interface(&self) -> Result<Interface, OpenError> {
        let missing = format!("there is no interface {}; add it, or name one that `ip link` lists", self.name);
        self.name.look_up()?.ok_or(OpenError::Absent(missing))
    }

    pub(super) fn usable_interface(&self) -> Result<Interface, OpenError> {
        let name = &self.name;
        let interface = self.interface()?;
        let down = || OpenError::Absent(format!("the interface {name} is down; run `ip link set {name} up`"));
        Some(interface).filter(|it| it.is_up).ok_or_else(down)
    }

    /// Why the port must not have the interface.
    fn objection(&self, interface: Interface) -> io::Result<Option<String>> {
        let name = &self.name;
        let takes_traffic = |cause: &str| {
            format!(
                "{name} {cause}, and the switch would take the host's own traffic; use another NIC, or add force=on"
            )
        };
        Ok(match name.address()? {
            _ if !interface.is_ethernet => Some(format!("{name} is not an Ethernet interface; name another")),
            _ if self.is_forced => None,
            Some(address) => Some(takes_traffic(&format!("has the address {address}"))),
            None if interface.has_master => Some(takes_traffic("belongs to a bond or a bridge")),
            None => {
                // The two ends of a pair name each other in the same way.
                let is_upper = |it: &Interface| it.lower == Some(interface.index) && interface.lower != Some(it.index);
                let upper = Interface::all()?.into_iter().find(is_upper);
                upper.map(|upper| takes_traffic(&format!("carries the {} device {}", upper.kind, upper.name)))
            }
        })
    }

    /// Fails if frames can arrive with their VLAN tag beside them, where only a program that restores it sees it.
    pub(super) fn check_tags_are_inline(&self, interface: &Interface) -> io::Result<()> {
        let name = &self.name;
        let peer = interface.lower.map(Interface::with_index).transpose()?.flatten();
        let remedy = match (interface.kind == VETH, peer.and_then(|peer| peer.name.parse::<InterfaceName>().ok())) {
            (true, Some(peer)) if peer.vlan_offloads()?.on_transmit => format!("run `ethtool -K {peer} txvlan off`"),
            (true, None) if !self.is_forced => {
                "run `ethtool -K PEER txvlan off` in its peer's namespace, and then add force=on".to_owned()
            }
            (false, _) if name.vlan_offloads()?.on_receive && !self.is_forced => {
                format!("run `ethtool -K {name} rxvlan off`, or add force=on if no tagged frame can arrive")
            }
            _ => return Ok(()),
        };
        Err(io::Error::other(format!("{name} hides VLAN tags from XDP, so frames would change their VLAN; {remedy}")))
    }

    /// Replaces the program that an earlier version attached to a veth.
    pub(super) fn begin_restoring_tags(&self, attachment: &XdpAttachment) -> io::Result<()> {
        if self.name.look_up()?.is_none_or(|interface| interface.kind != VETH) {
            return Err(ErrorKind::Unsupported.into());
        }
        let program = XdpProgram::restoring_tags(attachment.index, attachment.sockets.len())?;
        (0..).zip(&attachment.sockets).try_for_each(|(queue, socket)| program.redirect(queue, &socket.fd))?;
        Ok(program.take_over(&attachment.held_open[0])?)
    }

    pub(super) fn attach(&self) -> Result<XdpAttachment, OpenError> {
        if let Some(objection) = self.objection(self.interface()?)? {
            return Err(OpenError::Refused(objection));
        }
        let name = &self.name;
        let interface = self.usable_interface()?;
        let Interface { index, mtu, .. } = interface;
        let chunk_len = CHUNK_LENS.into_iter().find(|len| mtu <= len - OVERHEAD).ok_or_else(|| {
            let most = CHUNK_LENS[1] - OVERHEAD;
            io::Error::other(format!(
                "{name} has an MTU of {mtu}, above xdp's {most}; run `ip link set {name} mtu 1500`"
            ))
        })?;
        let queues = name.receive_queues()?;
        let most = MAX_QUEUE_PAIRS;
        if queues > most {
            let remedy = format!("run `ethtool -L {name} combined {most}`");
            return Err(
                io::Error::other(format!("{name} has {queues} queues, and a port at most {most}; {remedy}")).into()
            );
        }
        let is_veth = interface.kind == VETH;
        // Before it attaches, which takes many NICs down for a while.
        if !is_veth {
            self.check_tags_are_inline(&interface)?;
        }
        let explain = |error| self.explain(error);
        let promiscuity = promiscuity(index).map_err(explain)?;
        let AttachedProgram { program, link, is_in_driver, restores_tags } =
            AttachedProgram::to(index, queues, is_veth).map_err(explain)?;
        if is_veth && !restores_tags {
            self.check_tags_are_inline(&interface)?;
        }
        let socket = |queue| {
            let socket = bind_once_free(index, queue, chunk_len, !is_in_driver)?;
            program.redirect(queue, &socket.fd).map(|()| Arc::new(socket))
        };
        let sockets = (0..queues as u32).map(socket).collect::<Result<_, _>>().map_err(explain)?;
        Ok(XdpAttachment { index, mtu, held_open: [link, promiscuity], sockets, restores_tags })
    }

    fn explain(&self, error: Errno) -> io::Error {
        let remedy = match error {
            Errno::PERM | Errno::ACCESS => {
                "run the switch as root, or give it the permissions CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF"
            }
            Errno::NOBUFS | Errno::NOMEM => {
                "raise `ulimit -l` by 6 MiB for each queue, or give the switch CAP_IPC_LOCK"
            }
            Errno::BUSY | Errno::EXIST => "stop the program that has XDP on it",
            Errno::AFNOSUPPORT if std::env::var_os("INVOCATION_ID").is_some() => UNIT_REMEDY,
            _ => "xdp needs Linux 5.9 or later, with AF_XDP and AF_PACKET allowed",
        };
        io::Error::other(format!("cannot attach to {}: {error}; {remedy}", self.name))
    }
}

fn bind_once_free(interface: u32, queue: u32, chunk_len: u32, must_copy: bool) -> Result<XdpSocket, Errno> {
    let start = Instant::now();
    loop {
        let outcome = XdpSocket::bind(interface, queue, chunk_len, must_copy);
        match outcome.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)) {
            Err(Errno::BUSY) if start.elapsed() < RELEASE_TIME => std::thread::sleep(Duration::from_millis(20)),
            outcome => return outcome,
        }
    }
}

/// A socket that receives nothing, but has the NIC accept frames for every address for as long as it is open.
fn promiscuity(interface: u32) -> Result<OwnedFd, Errno> {
    let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let mr_ifindex = interface as i32;
    let mr_type = libc::PACKET_MR_PROMISC as u16;
    let request = libc::packet_mreq { mr_ifindex, mr_type, mr_alen: 0, mr_address: [0; 8] };
    let value = (&raw const request).cast();
    let len = size_of_val(&request) as libc::socklen_t;
    // SAFETY: the option reads a `packet_mreq`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, value, len) } {
        0 => Ok(socket),
        _ => Err(last_errno()),
    }
}
