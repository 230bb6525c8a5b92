//! The rules between the ports of one switch. Each operation costs the same however many ports there are.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use vuswitch_keys::{KeyError, ensure};

use super::spec::PortSpec;

/// Ports that can stand beside each other: no two have one name, socket or interface, and each wire has two ends.
#[derive(Clone, Debug, Default)]
pub struct Neighbours {
    by_name: HashMap<String, Neighbour>,
    /// The name of the port that has each.
    owners: HashMap<ExclusiveClaim, String>,
}

#[derive(Clone, Debug)]
struct Neighbour {
    /// Its sockets, its interface or its address.
    targets: Vec<ExclusiveClaim>,
    peer: Option<String>,
    has_filters: bool,
    has_frames: bool,
}

/// What only one port can have.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum ExclusiveClaim {
    Socket(PathBuf),
    Interface(String),
    /// Its far end and its VNI.
    Tunnel(SocketAddr, Option<u32>),
    /// In a network.
    Cid(Option<String>, u32),
    /// It need not exist.
    Peer(String),
}

impl Neighbour {
    fn of(spec: &PortSpec) -> Self {
        // A wire ignores the defaults that it has no use for.
        let policy = &spec.own().policy;
        let attachment = &spec.attachment;
        let interface = attachment.kind.interface().map(|name| ExclusiveClaim::Interface(name.to_string()));
        let socket = attachment.kind.has_path().then(|| ExclusiveClaim::Socket(attachment.path.clone()));
        let tunnel =
            attachment.kind.tunnel().map(|it| ExclusiveClaim::Tunnel(SocketAddr::new(it.peer, it.port), it.vni));
        let vsock = attachment.kind.vsock();
        let host = vsock.and_then(|it| it.host.clone()).map(ExclusiveClaim::Socket);
        let cid = spec.vsock_network().zip(vsock).map(|(network, it)| ExclusiveClaim::Cid(network, it.cid));
        Self {
            targets: [interface, socket, tunnel, host, cid].into_iter().flatten().collect(),
            peer: policy.peer.clone(),
            has_filters: policy.has_filters(),
            has_frames: attachment.kind.has_frames(),
        }
    }

    fn claims(&self) -> impl Iterator<Item = ExclusiveClaim> {
        self.targets.clone().into_iter().chain(self.peer.clone().map(ExclusiveClaim::Peer))
    }
}

impl Neighbours {
    /// Adds a port, unless it breaks a rule.
    pub fn insert(&mut self, spec: &PortSpec) -> Result<(), KeyError> {
        let port = Neighbour::of(spec);
        self.check_unique(&spec.name, &port)?;
        self.check_wire(&spec.name, &port)?;
        self.insert_unchecked(&spec.name, port);
        Ok(())
    }

    fn named_by(&self, name: &str) -> Option<&str> {
        self.owners.get(&ExclusiveClaim::Peer(name.to_owned())).map(String::as_str)
    }

    fn insert_unchecked(&mut self, name: &str, port: Neighbour) {
        self.owners.extend(port.claims().map(|claim| (claim, name.to_owned())));
        self.by_name.insert(name.to_owned(), port);
    }

    pub fn remove(&mut self, name: &str) {
        let Some(port) = self.by_name.remove(name) else { return };
        for claim in port.claims() {
            self.owners.remove(&claim);
        }
    }

    fn check_unique(&self, name: &str, port: &Neighbour) -> Result<(), KeyError> {
        let is_new = !self.by_name.contains_key(name);
        ensure!(is_new, "there is a port {name} already; use another name=, or `vuswitch port set`");
        let complaint = match port.targets.iter().find_map(|target| self.owners.get_key_value(target)) {
            Some((ExclusiveClaim::Socket(path), owner)) => {
                format!("{path:?} is in use as the socket of port {owner}; choose another path")
            }
            Some((ExclusiveClaim::Interface(name), owner)) => {
                format!("port {owner} has the interface {name} already; name another")
            }
            Some((ExclusiveClaim::Tunnel(peer, _), owner)) => {
                format!("port {owner} has that VNI to {peer} already; choose another vni=")
            }
            Some((ExclusiveClaim::Cid(..), owner)) => {
                format!("port {owner} has that CID in its network already; choose another cid=")
            }
            _ => return Ok(()),
        };
        Err(KeyError::new(complaint))
    }

    fn check_wire(&self, name: &str, port: &Neighbour) -> Result<(), KeyError> {
        let Some(partner) = port.peer.as_deref().or_else(|| self.named_by(name)) else { return Ok(()) };
        ensure!(partner != name, "a port cannot be its own peer; name another");
        let ends = [name, partner];
        let concerned = [Some(partner), self.named_by(name), self.named_by(partner)].into_iter().flatten();
        let concerned = concerned.filter_map(|other| Some((other, self.by_name.get(other)?)));
        for (other, Neighbour { peer, has_filters, has_frames, .. }) in concerned.chain([(name, port)]) {
            let is_end = ends.contains(&other);
            ensure!(!is_end || *has_frames, "{other} has no frames, so it cannot be on a wire; name another peer=");
            if let Some(peer) = peer.as_deref() {
                ensure!(
                    ends.contains(&peer) == is_end,
                    "{name} and {partner} cannot be wired, because {other} has peer={peer}; a port has one peer"
                );
            }
            ensure!(
                !(is_end && *has_filters),
                "the wire between {name} and {partner} carries every frame unchanged, so {other} can have no vlan, \
                 trunk, qinq, network, allow-mac, isolated or mirror; leave those out, or peer="
            );
        }
        Ok(())
    }
}

/// Leaves out a port that clashes with an earlier one.
impl<'a> FromIterator<&'a PortSpec> for Neighbours {
    fn from_iter<I: IntoIterator<Item = &'a PortSpec>>(specs: I) -> Self {
        let mut neighbours = Self::default();
        for spec in specs {
            let _ = neighbours.insert(spec);
        }
        neighbours
    }
}
