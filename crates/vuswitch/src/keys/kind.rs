//! What a port leads to, and the keys that belong to one kind of port.

use vuswitch_core::bridge::PortRole;
use vuswitch_host_ports::{InterfaceName, Nat, PortForward, Xdp};
use vuswitch_keys::{Key, KeyError, PortKind, ensure, quoted, values};
use vuswitch_port_runtime::MAX_QUEUE_PAIRS;

const MOST_FORWARDS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttachmentKind {
    VhostUser,
    Stream,
    Tap {
        name: InterfaceName,
        queues: usize,
    },
    Xdp(Xdp),
    Nat(Nat),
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
    Key::new(
        "forward",
        "2222:22+udp:5353:53",
        "Ports of the host that lead to guests, each as [udp:][HOST_ADDRESS:]PORT:[GUEST_ADDRESS:]PORT.",
        |kind, text| {
            if let AttachmentKind::Nat(nat) = kind {
                nat.forwards = forwards(text)?;
            }
            Ok(())
        },
    )
    .only_for(&[PortKind::NAT])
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
            None if target == "nat" => (Self::Nat(Nat::default()), target),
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

    pub fn interface(&self) -> Option<&InterfaceName> {
        match self {
            Self::Tap { name, .. } | Self::Xdp(Xdp { name, .. }) => Some(name),
            _ => None,
        }
    }
}

fn forwards(text: &str) -> Result<Vec<PortForward>, KeyError> {
    let mut forwards: Vec<PortForward> = Vec::new();
    for item in values::items(text).filter_map(values::unless_none) {
        let forward = item.parse().map_err(|error| KeyError::new(error).within(quoted(item)))?;
        ensure!(forwards.len() < MOST_FORWARDS, "a port may have at most {MOST_FORWARDS} forwards");
        let collides = forwards.iter().any(|other| other.collides_with(&forward));
        ensure!(!collides, "{} listens where an earlier forward does; choose another port", quoted(item));
        forwards.push(forward);
    }
    Ok(forwards)
}
