//! The kinds of port.

use vuswitch_core::bridge::PortRole;

/// What all ports of one kind have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortKind {
    pub name: &'static str,
    pub role: PortRole,
    /// Whether somebody connects to it.
    pub has_socket: bool,
}

impl PortKind {
    pub const VHOST_USER: Self = Self { name: "vhost-user", role: PortRole::Guest, has_socket: true };
    pub const STREAM: Self = Self { name: "stream", role: PortRole::Program, has_socket: true };
    pub const TAP: Self = Self { name: "tap", role: PortRole::Uplink, has_socket: false };
    pub const XDP: Self = Self { name: "xdp", role: PortRole::Uplink, has_socket: false };
    pub const NAT: Self = Self { name: "nat", role: PortRole::Program, has_socket: false };
    pub const NETNS: Self = Self { name: "netns", role: PortRole::Guest, has_socket: false };
    pub const VXLAN: Self = Self { name: "vxlan", role: PortRole::Uplink, has_socket: false };
    pub const IN_PROCESS: Self = Self { name: "in-process", role: PortRole::Guest, has_socket: false };
}
