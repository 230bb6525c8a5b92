//! The keys that say whom a port may talk to.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use vuswitch_core::MacAddr;
use vuswitch_core::bridge::{PortIdentity, PortRole, VlanSet, Vlans};

use super::{Kind, PortSpec, quoted, values};

const MOST_ADDRESSES: usize = 1024;
/// The keys that say where a port belongs.
pub const PLACING_KEYS: [&str; 4] = ["network", "peer", "trunk", "vlan"];
/// libslirp's router and name server, for IPv4 and for IPv6.
const NAT_ADDRESSES: [[u8; 6]; 4] =
    [[0x52, 0x55, 10, 0, 2, 2], [0x52, 0x55, 10, 0, 2, 3], [0x52, 0x56, 0, 0, 0, 2], [0x52, 0x56, 0, 0, 0, 3]];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    #[default]
    Up,
    Down,
    /// Down, and closed to its VMM.
    Unplugged,
}

impl Link {
    pub const ALL: [Self; 3] = [Self::Up, Self::Down, Self::Unplugged];

    pub fn name(self) -> &'static str {
        ["up", "down", "unplugged"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Trunk {
    #[default]
    None,
    All,
    Listed(Box<VlanSet>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PolicySpec {
    pub link: Link,
    pub network: Option<String>,
    pub peer: Option<String>,
    pub vlan: Option<u16>,
    pub trunk: Trunk,
    pub mac: Option<MacAddr>,
    pub allowed_sources: Vec<MacAddr>,
    pub is_isolated: bool,
}

impl PolicySpec {
    pub fn has_vlans(&self) -> bool {
        self.vlan.is_some() || self.trunk != Trunk::None
    }

    /// Whether a key's value says where the port belongs.
    pub fn is_placed(&self) -> bool {
        self.has_vlans() || self.network.is_some() || self.peer.is_some()
    }

    /// Whether it has a key that a wire would have to ignore.
    fn filters(&self) -> bool {
        self.has_vlans() || self.network.is_some() || !self.allowed_sources.is_empty() || self.is_isolated
    }
}

impl PortSpec {
    pub fn is_plugged(&self) -> bool {
        self.policy.link != Link::Unplugged
    }

    pub fn vlans(&self) -> Vlans {
        match (self.policy.vlan, &self.policy.trunk) {
            (None, Trunk::None) if self.attachment.kind.side() == PortRole::Uplink => Vlans::All { untagged: 0 },
            (None, Trunk::None) => Vlans::Unnamed,
            (untagged, Trunk::None) => Vlans::Named { untagged, tagged: None },
            (untagged, Trunk::All) => Vlans::All { untagged: untagged.unwrap_or(0) },
            (untagged, Trunk::Listed(tagged)) => Vlans::Named { untagged, tagged: Some(tagged.clone()) },
        }
    }

    pub fn identity(&self) -> PortIdentity {
        let (policy, kind) = (&self.policy, &self.attachment.kind);
        let mut listed: Vec<_> = policy.allowed_sources.iter().copied().chain(policy.mac).collect();
        listed.extend(NAT_ADDRESSES.map(MacAddr).into_iter().filter(|_| matches!(kind, Kind::Nat(_))));
        // As `port show` chooses it.
        let named = listed.first().copied();
        let assigned = kind.has_socket().then(|| named.unwrap_or_else(|| address_of_socket(&self.attachment.path)));
        PortIdentity { tenant: self.attachment.tenant.clone(), assigned, listed }
    }

    /// The name of the port at the other end of its wire, whichever end names it.
    pub fn partner<'a>(&'a self, mut others: impl Iterator<Item = &'a Self>) -> Option<&'a str> {
        let names_it = |other: &&Self| other.policy.peer.as_ref() == Some(&self.name);
        self.policy.peer.as_deref().or_else(|| Some(&others.find(names_it)?.name))
    }

    /// Checks that the port can stand beside the others in one switch.
    pub fn check_beside<'a>(&'a self, others: impl Iterator<Item = &'a Self> + Clone) -> Result<()> {
        let (name, path) = (&self.name, &self.attachment.path);
        for other in others.clone() {
            ensure!(other.name != *name, "there is a port {name} already; use another name=, or `vuswitch port set`");
            ensure!(
                other.attachment.path != *path || !self.attachment.kind.has_socket(),
                "{path:?} is in use as the socket of port {}; choose another path",
                other.name
            );
            if let Some(interface) = self.attachment.kind.interface() {
                let is_free = other.attachment.kind.interface() != Some(interface);
                ensure!(is_free, "port {} has the interface {interface} already; name another", other.name);
            }
        }
        let Some(partner) = self.partner(others.clone()) else { return Ok(()) };
        ensure!(partner != name, "a port cannot be its own peer; name another");
        let ends = [name.as_str(), partner];
        for port in others.chain([self]) {
            let (is_end, peer) = (ends.contains(&port.name.as_str()), port.policy.peer.as_deref());
            ensure!(
                peer.is_none_or(|peer| ends.contains(&peer) == is_end),
                "{name} and {partner} cannot be wired, because {} has peer={}; a port has one peer",
                port.name,
                peer.unwrap_or_default()
            );
            ensure!(
                !(is_end && port.policy.filters()),
                "the wire between {name} and {partner} carries every frame unchanged, so {} can have no vlan, trunk, \
                 network, allow-mac or isolated; leave those out, or peer=",
                port.name
            );
        }
        Ok(())
    }
}

pub fn vlan(text: &str) -> Result<u16> {
    let number = text.trim().parse().ok().filter(|number| (1..=4094).contains(number));
    number.with_context(|| format!("{} is not a VLAN; use a number from 1 to 4094", quoted(text)))
}

/// The items of a list, however people join them.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(['+', ',']).map(str::trim).filter(|item| !item.is_empty())
}

pub fn link(text: &str) -> Result<Link> {
    match values::switch(text, ["up", "down"]) {
        Ok(is_up) => Ok(if is_up { Link::Up } else { Link::Down }),
        Err(_) => values::choice(text, &Link::ALL.map(|link| (link.name(), link))),
    }
}

pub fn trunk(text: &str) -> Result<Trunk> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(Trunk::All);
    }
    let range = |item: &str| {
        let (first, last) = item.split_once(['-', '–']).unwrap_or((item, item));
        let range = vlan(first)?..=vlan(last)?;
        ensure!(!range.is_empty(), "the range {item} runs backwards; put the lower VLAN first");
        Ok(range)
    };
    let mut ranges = items(text).map(range).collect::<Result<Vec<_>>>()?;
    // Overlaps are cut away, so that a long list of wide ranges takes no longer than it is long.
    ranges.sort_by_key(|range| *range.start());
    let mut next = 0;
    let apart = ranges.iter().map(|range| {
        let start = next.max(*range.start());
        next = next.max(range.end() + 1);
        start..=*range.end()
    });
    Ok(if ranges.is_empty() { Trunk::None } else { Trunk::Listed(Box::new(apart.collect())) })
}

pub fn addresses(text: &str) -> Result<Vec<MacAddr>> {
    let mut addresses = Vec::new();
    for address in items(text).map(address) {
        let address = address?;
        ensure!(addresses.len() < MOST_ADDRESSES, "a port may have at most {MOST_ADDRESSES} addresses");
        addresses.extend((!addresses.contains(&address)).then_some(address));
    }
    Ok(addresses)
}

/// Reads `02:ab:00:00:00:01`, `02-AB-00-00-00-01`, `2:ab:0:0:0:1`, `02ab.0000.0001` and `02ab00000001`.
pub fn address(text: &str) -> Result<MacAddr> {
    let groups: Vec<_> = text.split([':', '-', '.']).collect();
    let width = 12 / groups.len().min(12);
    let fits = |group: &&str| group.len() == width || (width == 2 && group.len() == 1);
    let digits: String = groups.iter().map(|group| format!("{group:0>width$}")).collect();
    let is_whole = groups.iter().all(fits) && digits.len() == 12 && digits.chars().all(|it| it.is_ascii_hexdigit());
    let number = u64::from_str_radix(&digits, 16).ok().filter(|_| is_whole);
    let number =
        number.with_context(|| format!("{} is not a MAC address; write it like 02:ab:00:00:00:01", quoted(text)))?;
    let [_, _, bytes @ ..] = number.to_be_bytes();
    ensure!(bytes[0] & 1 == 0 && number != 0, "{text} is a multicast or zero address, which no frame may come from");
    Ok(MacAddr(bytes))
}

/// The address of the guest at a socket's absolute path, unless a key names another. It must never change.
pub fn address_of_socket(path: &Path) -> MacAddr {
    let fnv1a = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = path.as_os_str().as_bytes().iter().fold(0xcbf2_9ce4_8422_2325, fnv1a);
    // Folding lets every bit of the hash count.
    let [.., a, b, c, d, e] = (hash ^ (hash >> 40)).to_be_bytes();
    MacAddr([2, a, b, c, d, e])
}
