//! What a port leads to, and which keys make sense for that.

use anyhow::{Result, anyhow, bail, ensure};
use vuswitch_core::bridge::PortRole;
use vuswitch_host_ports::{InterfaceName, Nat, PortForward, Xdp};
use vuswitch_port_runtime::MAX_QUEUE_PAIRS;

use super::{policy, quoted, values};

const MOST_FORWARDS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    VhostUser,
    Stream,
    Tap { name: InterfaceName, queues: usize },
    Xdp(Xdp),
    Nat(Nat),
}

impl Kind {
    /// Also returns the rest of the target: a socket's path, or else the port's default name.
    pub(super) fn of(target: &str) -> Result<(Self, &str)> {
        let interface = |name: &str| name.parse().map_err(|error| anyhow!("{error}"));
        Ok(match target.split_once(':') {
            Some(("stream", path)) => (Self::Stream, path),
            Some(("tap", name)) => (Self::Tap { name: interface(name)?, queues: 1 }, name),
            Some(("xdp", name)) => (Self::Xdp(Xdp { name: interface(name)?, is_forced: false }), name),
            Some(("nat", _)) => bail!("nat takes no name; write nat,name=NAME, or put ./ before a file of that name"),
            None if target == "nat" => (Self::Nat(Nat::default()), target),
            _ => (Self::VhostUser, target),
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::VhostUser => "vhost-user",
            Self::Stream => "stream",
            Self::Tap { .. } => "tap",
            Self::Xdp(_) => "xdp",
            Self::Nat(_) => "nat",
        }
    }

    /// Whether somebody connects to it. The others have a device, which the switch opens.
    pub fn has_socket(&self) -> bool {
        matches!(self, Self::VhostUser | Self::Stream)
    }

    pub fn side(&self) -> PortRole {
        match self {
            Self::VhostUser => PortRole::Guest,
            Self::Stream | Self::Nat(_) => PortRole::Program,
            Self::Tap { .. } | Self::Xdp(_) => PortRole::Uplink,
        }
    }

    pub fn interface(&self) -> Option<&InterfaceName> {
        match self {
            Self::Tap { name, .. } | Self::Xdp(Xdp { name, .. }) => Some(name),
            _ => None,
        }
    }

    pub(super) fn check_key(&self, key: &str) -> Result<()> {
        let kinds: &[_] = match key {
            "strategy" | "swap-from" | "tenant" | "setter" | "disable" => &["vhost-user"],
            "socket" | "group" => &["vhost-user", "stream"],
            "direct" => &["tap", "vhost-user"],
            "queues" => &["tap"],
            "force" => &["xdp"],
            "forward" => &["nat"],
            _ => return Ok(()),
        };
        let (ours, theirs) = (self.name(), kinds.join(" and "));
        ensure!(kinds.contains(&ours), "{key} is a key of {theirs} ports, and not of {ours} ports; leave it out");
        Ok(())
    }

    /// Sets the one key that is this kind's own.
    pub(super) fn set_own_key(&mut self, value: &str) -> Result<()> {
        match self {
            Self::Tap { queues, .. } => {
                *queues = values::number_or_auto(value, 1..=MAX_QUEUE_PAIRS as u16)?.map_or(1, usize::from);
            }
            Self::Xdp(xdp) => xdp.is_forced = values::switch(value, ["on", "off"])?,
            Self::Nat(nat) => nat.forwards = forwards(value)?,
            Self::VhostUser | Self::Stream => {}
        }
        Ok(())
    }
}

fn forwards(text: &str) -> Result<Vec<PortForward>> {
    let mut forwards: Vec<PortForward> = Vec::new();
    for item in policy::items(text).filter(|item| !item.eq_ignore_ascii_case("none")) {
        let forward = item.parse().map_err(|error| anyhow!("{}: {error}", quoted(item)))?;
        ensure!(forwards.len() < MOST_FORWARDS, "a port may have at most {MOST_FORWARDS} forwards");
        let collides = forwards.iter().any(|other| other.collides_with(&forward));
        ensure!(!collides, "{} listens where an earlier forward does; choose another port", quoted(item));
        forwards.push(forward);
    }
    Ok(forwards)
}
