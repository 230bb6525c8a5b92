//! Ports that lead to the host: a TAP device, a NIC through AF_XDP, a stream socket, a namespace, and a tunnel.
//!
//! Each is ordinary sources and sinks, which workers run, and a link on the port's own thread, which does what may
//! be slow or privileged. A stream port accepts connections as a guest's port does. The others are devices.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod arena;
mod events;
mod interface;
mod ivshmem;
mod netlink;
mod netns;
mod stream;
mod tap;
mod vxlan;
mod xdp;

pub use interface::InterfaceName;
pub use ivshmem::IvshmemServer;
pub use netns::{
    EndOfNamespace, NamespaceAccess, Netns, NetnsDevice, TapHelperCommand, TapRequest, add_address, add_default_route,
    make_tap, run_tap_helper,
};
pub use stream::StreamProtocol;
pub use tap::TapDevice;
pub use vxlan::{FAR_END_CLOSED, OVER_PATH_MTU, STRANGER, VXLAN_PORT, Vxlan};
pub use xdp::Xdp;

/// The service's unit forbids what TAP and AF_XDP ports need.
const UNIT_REMEDY: &str = "under systemd, run `systemctl edit vuswitch`, add RestrictAddressFamilies=AF_NETLINK and \
                           DeviceAllow=/dev/net/tun rw (for xdp:, the lines in docs/host-ports.md), and restart it";

/// Queues are numbered as a guest's are: each pair's sink, and then its source.
fn queue_numbers(pair: usize) -> [u16; 2] {
    [2 * pair as u16, 2 * pair as u16 + 1]
}
