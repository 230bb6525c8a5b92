//! The ports of a file so far, indexed so that each new one is checked only against those that it could clash with.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;

use crate::keys::PortSpec;

/// Ports that have none of these in common cannot clash.
#[derive(PartialEq, Eq, Hash)]
enum Claim {
    /// A port's own name, or its peer's.
    Name(String),
    Socket(PathBuf),
    Interface(String),
    /// The network of a port that has neither a socket nor an interface.
    Gateway(Option<String>),
}

fn claims(port: &PortSpec) -> impl Iterator<Item = Claim> {
    let names = [Some(port.name.clone()), port.policy.peer.clone()].into_iter().flatten().map(Claim::Name);
    let target = match port.attachment.kind.interface() {
        Some(interface) => Claim::Interface(interface.to_string()),
        None if port.attachment.kind.has_socket() => Claim::Socket(port.attachment.path.clone()),
        None => Claim::Gateway(port.policy.network.clone()),
    };
    names.chain([target])
}

pub struct Neighbours {
    ports: Vec<PortSpec>,
    /// How many of the ports are not the file's.
    foreign: usize,
    claimants: HashMap<Claim, Vec<usize>>,
}

impl Neighbours {
    pub fn new(beside: &[PortSpec]) -> Self {
        let mut neighbours = Self { ports: Vec::new(), foreign: beside.len(), claimants: HashMap::new() };
        beside.iter().for_each(|port| neighbours.insert(port.clone()));
        neighbours
    }

    pub fn add(&mut self, port: PortSpec) -> Result<()> {
        let mut rivals: Vec<_> = claims(&port).filter_map(|claim| self.claimants.get(&claim)).flatten().collect();
        rivals.sort_unstable();
        rivals.dedup();
        port.check_beside(rivals.iter().map(|&&index| &self.ports[index]))?;
        self.insert(port);
        Ok(())
    }

    fn insert(&mut self, port: PortSpec) {
        claims(&port).for_each(|claim| self.claimants.entry(claim).or_default().push(self.ports.len()));
        self.ports.push(port);
    }

    pub fn into_added(mut self) -> Vec<PortSpec> {
        self.ports.split_off(self.foreign)
    }
}
