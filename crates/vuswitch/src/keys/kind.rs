//! What a port leads to, and the keys that belong to one kind of port.

use vuswitch_core::bridge::PortRole;
use vuswitch_gateway::GatewaySettings;
use vuswitch_host_ports::{InterfaceName, Xdp};
use vuswitch_keys::{Key, KeyError, PortKind, values};
use vuswitch_port_runtime::MAX_QUEUE_PAIRS;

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
];

impl AttachmentKind {
    /// Also returns the rest of the target: a socket's path, or else the port's default name.
    pub(super) fn of(target: &str) -> Result<(Self, &str), KeyError> {
        const NAMED_NAT: &str = "nat takes no name; write nat,name=NAME, or put ./ before a file of that name";
        let interface = |name: &str| name.parse().map_err(KeyError::new);
        Ok(match target.split_once(':') {
            Some(("stream", path)) => (Self::Stream, path),
            Some(("tap", name)) => (Self::Tap { name: interface(name)?, queues: 1 }, name),
            Some(("xdp", name)) => (Self::Xdp(Xdp { name: interface(name)?, is_forced: false }), name),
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

    pub fn side(&self) -> PortRole {
        self.port_kind().role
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
