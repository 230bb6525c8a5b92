//! What a port leads to, and the keys that belong to one kind of port.

use std::net::IpAddr;

use vuswitch_core::bridge::PortRole;
use vuswitch_gateway::GatewaySettings;
use vuswitch_host_ports::{InterfaceName, Netns, VXLAN_PORT, Vxlan, Xdp};
use vuswitch_keys::{Key, KeyError, PortKind, ensure, quoted, values};
use vuswitch_port_runtime::MAX_QUEUE_PAIRS;

use super::vsock::VsockSettings;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttachmentKind {
    VhostUser,
    Stream,
    Tap {
        name: InterfaceName,
        queues: usize,
    },
    Xdp(Xdp),
    Nat(Box<GatewaySettings>),
    Netns(Netns),
    Vxlan(Vxlan),
    Vsock(VsockSettings),
    Shared {
        size: u64,
    },
    /// The program that runs the switch supplies its queues. No target names it.
    InProcess,
}

pub const KEYS: &[Key<AttachmentKind>] = &[
    Key::new("queues", "N", "How many queues of the TAP to use. Default: 1.", |kind, text| {
        if let AttachmentKind::Tap { queues, .. } = kind {
            *queues = values::number_or_auto(text, 1..=MAX_QUEUE_PAIRS as u16)?.map_or(1, usize::from);
        }
        Ok(())
    })
    .only_for(&[PortKind::TAP])
    .not_live(),
    Key::new("force", "on|off", "Takes an interface even if the host uses it.", |kind, text| {
        if let AttachmentKind::Xdp(xdp) = kind {
            xdp.is_forced = values::switch(text)?;
        }
        Ok(())
    })
    .only_for(&[PortKind::XDP])
    .not_live(),
    Key::new("ifname", "NAME", "The name of the device in its namespace. Default: eth0.", |kind, text| {
        if let AttachmentKind::Netns(netns) = kind {
            netns.interface = values::unless_none(text).unwrap_or(FIRST_INTERFACE).parse().map_err(KeyError::new)?;
        }
        Ok(())
    })
    .only_for(&[PortKind::NETNS])
    .not_live(),
    Key::new("vni", "N", "The number of the network within the tunnel.", |kind, text| {
        if let AttachmentKind::Vxlan(tunnel) = kind {
            tunnel.vni = Some(values::number(text, 0..=(1 << 24) - 1)?);
        }
        Ok(())
    })
    .only_for(&[PortKind::VXLAN])
    .not_live(),
    Key::new("local", "ADDRESS", "This host's end of the tunnel. Default: any of its addresses.", |kind, text| {
        if let AttachmentKind::Vxlan(tunnel) = kind {
            tunnel.local = values::optional(text, tunnel_address)?;
        }
        Ok(())
    })
    .only_for(&[PortKind::VXLAN])
    .not_live(),
    Key::new("port", "N", "The UDP port of both ends of the tunnel. Default: 4789.", |kind, text| {
        if let AttachmentKind::Vxlan(tunnel) = kind {
            tunnel.port = values::optional(text, |text| values::number(text, 1..=u16::MAX))?.unwrap_or(VXLAN_PORT);
        }
        Ok(())
    })
    .only_for(&[PortKind::VXLAN])
    .not_live(),
    Key::new("size", "16M", "The size of the shared memory, a power of two. Default: 16M.", |kind, text| {
        if let AttachmentKind::Shared { size } = kind {
            *size = values::optional(text, values::size)?.unwrap_or(SHARED_SIZE);
            ensure!(size.is_power_of_two() && (1 << 20..=64 << 30).contains(size), "use a power of two from 1M to 64G");
        }
        Ok(())
    })
    .only_for(&[PortKind::SHARED])
    .not_live(),
];

const SHARED_SIZE: u64 = 16 << 20;
const FIRST_INTERFACE: &str = "eth0";

fn tunnel_address(text: &str) -> Result<IpAddr, KeyError> {
    let malformed = || {
        KeyError::new(format_args!(
            "{} is not an address; write it like 192.0.2.7 or 2001:db8::7, and any port as port=",
            quoted(text)
        ))
    };
    let address = text
        .trim()
        .trim_start_matches('[')
        .trim_end_matches(']')
        .parse::<IpAddr>()
        .map_err(|_| malformed())?
        .to_canonical();
    let is_link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    let is_of_one_host = !address.is_unspecified() && !address.is_multicast() && !is_link_local;
    ensure!(is_of_one_host, "{address} cannot be the end of a tunnel; use one host's address that is not link-local");
    Ok(address)
}

impl AttachmentKind {
    /// Also returns the rest of the target: a socket's path, or else the port's default name.
    pub(super) fn of(target: &str) -> Result<(Self, &str), KeyError> {
        const NAMED_NAT: &str = "nat takes no name; write nat,name=NAME, or put ./ before a file of that name";
        let interface = |name: &str| name.parse().map_err(KeyError::new);
        Ok(match target.split_once(':') {
            Some(("stream", path)) => (Self::Stream, path),
            Some(("vsock", path)) => (Self::Vsock(VsockSettings::default()), path),
            Some(("shared", path)) => (Self::Shared { size: SHARED_SIZE }, path),
            Some(("tap", name)) => (Self::Tap { name: interface(name)?, queues: 1 }, name),
            Some(("xdp", name)) => (Self::Xdp(Xdp { name: interface(name)?, is_forced: false }), name),
            Some(("vxlan", peer)) => {
                (Self::Vxlan(Vxlan { peer: tunnel_address(peer)?, vni: None, local: None, port: VXLAN_PORT }), peer)
            }
            Some(("netns", "")) => (Self::Netns(Netns { path: None, interface: interface(FIRST_INTERFACE)? }), "exec"),
            Some(("netns", path)) => {
                // Every process calls its namespace that.
                let name = path.strip_suffix("/ns/net").unwrap_or(path);
                (Self::Netns(Netns { path: Some(path.into()), interface: interface(FIRST_INTERFACE)? }), name)
            }
            Some(("nat", _)) => return Err(KeyError::new(NAMED_NAT)),
            None if target == "nat" => (Self::Nat(Box::default()), target),
            _ => (Self::VhostUser, target),
        })
    }

    pub(super) fn port_kind(&self) -> PortKind {
        match self {
            Self::VhostUser => PortKind::VHOST_USER,
            Self::Stream => PortKind::STREAM,
            Self::Tap { .. } => PortKind::TAP,
            Self::Xdp(_) => PortKind::XDP,
            Self::Nat(_) => PortKind::NAT,
            Self::Netns(_) => PortKind::NETNS,
            Self::Vxlan(_) => PortKind::VXLAN,
            Self::Vsock(_) => PortKind::VSOCK,
            Self::Shared { .. } => PortKind::SHARED,
            Self::InProcess => PortKind::IN_PROCESS,
        }
    }

    pub fn name(&self) -> &'static str {
        self.port_kind().name
    }

    pub fn is_device(&self) -> bool {
        !self.has_socket() && *self != Self::InProcess
    }

    pub fn has_socket(&self) -> bool {
        self.port_kind().has_socket
    }

    /// Whether its target is the path of a socket. A `shared:` port has any number of peers at its own.
    pub fn has_path(&self) -> bool {
        self.has_socket() || matches!(self, Self::Shared { .. })
    }

    pub fn has_frames(&self) -> bool {
        self.port_kind().has_frames
    }

    pub fn side(&self) -> PortRole {
        self.port_kind().role
    }

    pub(super) fn check(&self) -> Result<(), KeyError> {
        if let Self::Vxlan(Vxlan { peer, vni, local, .. }) = *self {
            ensure!(vni.is_some(), "a tunnel needs the number of its network; add it, as in vni=100");
            ensure!(
                local.is_none_or(|local| local.is_ipv4() == peer.is_ipv4()),
                "local= and {peer} must be of one version of IP"
            );
            ensure!(local != Some(peer), "{peer} is both ends of the tunnel; name the other host before the keys");
        }
        self.vsock().map_or(Ok(()), VsockSettings::check)?;
        self.gateway().map_or(Ok(()), GatewaySettings::check)
    }

    /// Whether `[defaults]` is for it.
    pub(super) fn takes_defaults(&self) -> bool {
        matches!(self, Self::VhostUser | Self::Netns(_) | Self::Vsock(_))
    }

    /// Whether `vuswitch exec` has handed the switch its device.
    pub fn is_handed(&self) -> bool {
        matches!(self, Self::Netns(Netns { path: None, .. }))
    }

    /// Whether it would mean something else, or nothing, to a later switch.
    pub fn is_of_a_process(&self) -> bool {
        matches!(self, Self::Netns(netns) if netns.is_of_a_process())
    }

    pub fn tunnel(&self) -> Option<&Vxlan> {
        if let Self::Vxlan(tunnel) = self { Some(tunnel) } else { None }
    }

    pub fn vsock(&self) -> Option<&VsockSettings> {
        if let Self::Vsock(settings) = self { Some(settings) } else { None }
    }

    pub fn gateway(&self) -> Option<&GatewaySettings> {
        if let Self::Nat(settings) = self { Some(settings) } else { None }
    }

    pub fn interface(&self) -> Option<&InterfaceName> {
        match self {
            Self::Tap { name, .. } | Self::Xdp(Xdp { name, .. }) => Some(name),
            _ => None,
        }
    }
}
