//! The kinds of port.

use vuswitch_core::bridge::PortRole;

/// What all ports of one kind have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortKind {
    pub name: &'static str,
    pub role: PortRole,
    /// Whether somebody connects to it.
    pub has_socket: bool,
    /// Whether it is on the bridge. Keys of frames suit no other.
    pub has_frames: bool,
}

impl PortKind {
    pub const VHOST_USER: Self = Self::of_frames("vhost-user", PortRole::Guest, true);
    pub const STREAM: Self = Self::of_frames("stream", PortRole::Program, true);
    pub const TAP: Self = Self::of_frames("tap", PortRole::Uplink, false);
    pub const XDP: Self = Self::of_frames("xdp", PortRole::Uplink, false);
    pub const NAT: Self = Self::of_frames("nat", PortRole::Program, false);
    pub const NETNS: Self = Self::of_frames("netns", PortRole::Guest, false);
    pub const VXLAN: Self = Self::of_frames("vxlan", PortRole::Uplink, false);
    pub const IN_PROCESS: Self = Self::of_frames("in-process", PortRole::Guest, false);
    pub const VSOCK: Self = Self { has_frames: false, ..Self::of_frames("vsock", PortRole::Program, true) };
    pub const SHARED: Self = Self { has_frames: false, ..Self::of_frames("shared", PortRole::Program, false) };

    const fn of_frames(name: &'static str, role: PortRole, has_socket: bool) -> Self {
        Self { name, role, has_socket, has_frames: true }
    }
}
