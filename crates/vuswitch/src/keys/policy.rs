//! The keys that say whom a port may talk to.

use std::collections::BTreeSet;

use vuswitch_core::bridge::VlanSet;
use vuswitch_core::{MAX_PORTS, MacAddr};
use vuswitch_keys::{Key, KeyError, PortKind, ensure, quoted, values};

const MOST_ADDRESSES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PolicySpec {
    pub link: LinkState,
    pub network: Option<String>,
    pub peer: Option<String>,
    pub vlan: Option<u16>,
    pub trunk: Trunk,
    pub qinq: Option<u16>,
    pub mac: Option<MacAddr>,
    pub allowed_sources: Vec<MacAddr>,
    pub is_isolated: bool,
    /// The names of the ports whose frames it gets copies of.
    pub mirrored: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkState {
    #[default]
    Up,
    Down,
    /// Down, and closed to its VMM.
    Unplugged,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Trunk {
    #[default]
    None,
    All,
    Listed(Box<VlanSet>),
}

type PolicyKey = Key<PolicySpec>;

pub const KEYS: &[PolicyKey] = &[LINK, NETWORK, PEER, VLAN, TRUNK, QINQ, MAC, ALLOW_MAC, ISOLATED, MIRROR];

const LINK: PolicyKey = PolicyKey::new(
    "link",
    "up|down|unplugged",
    "down cuts the port's traffic, and unplugged also hangs up on its VMM.",
    |port, text| {
        port.link = match values::switch(text) {
            Ok(true) => LinkState::Up,
            Ok(false) => LinkState::Down,
            Err(_) => values::choice(text, &LinkState::ALL.map(|link| (link.name(), link)))?,
        };
        Ok(())
    },
)
.also_for(&[PortKind::VSOCK]);

pub const NETWORK: PolicyKey = PolicyKey::new("network", "NAME", "A broadcast domain of its own.", |port, text| {
    port.network = values::optional(text, values::name)?;
    Ok(())
})
.also_for(&[PortKind::VSOCK])
.placing();

pub const PEER: PolicyKey = PolicyKey::new(
    "peer",
    "NAME",
    "A wire: the two ports exchange every frame, and none with any other.",
    |port, text| {
        port.peer = values::optional(text, values::name)?;
        Ok(())
    },
)
.placing();

pub const VLAN: PolicyKey = PolicyKey::new("vlan", "10", "The untagged VLAN.", |port, text| {
    port.vlan = values::optional(text, vlan)?;
    Ok(())
})
.placing();

pub const TRUNK: PolicyKey = PolicyKey::new("trunk", "20+30-40|all", "The tagged VLANs.", |port, text| {
    port.trunk = values::optional(text, trunk)?.unwrap_or_default();
    Ok(())
})
.placing();

pub const QINQ: PolicyKey =
    PolicyKey::new("qinq", "100", "All of the port's frames, tagged or not, travel inside this VLAN.", |port, text| {
        port.qinq = values::optional(text, vlan)?;
        Ok(())
    })
    .placing();

pub const MAC: PolicyKey = PolicyKey::new(
    "mac",
    "ADDRESS",
    "The guest's address, which the port owns. Default: one derived from the path.",
    |port, text| {
        port.mac = values::optional(text, values::mac_address)?;
        Ok(())
    },
)
.formatted_by(|port| join(port.mac.as_slice()));

pub const ALLOW_MAC: PolicyKey =
    PolicyKey::new("allow-mac", "A+B", "The only source addresses that the port may use.", |port, text| {
        port.allowed_sources = values::optional(text, addresses)?.unwrap_or_default();
        Ok(())
    })
    .restriction()
    .formatted_by(|port| join(&port.allowed_sources));

pub const ISOLATED: PolicyKey =
    PolicyKey::new("isolated", "on|off", "The port exchanges no frames with other isolated ports.", |port, text| {
        port.is_isolated = values::switch(text)?;
        Ok(())
    })
    .also_for(&[PortKind::VSOCK]);

pub const MIRROR: PolicyKey = PolicyKey::new(
    "mirror",
    "A+B",
    "The port gets a copy of what those ports send and receive, and takes no other part.",
    |port, text| {
        port.mirrored = values::optional(text, port_names)?.unwrap_or_default();
        Ok(())
    },
)
.restriction();

impl LinkState {
    pub const ALL: [Self; 3] = [Self::Up, Self::Down, Self::Unplugged];

    pub fn name(self) -> &'static str {
        ["up", "down", "unplugged"][self as usize]
    }
}

impl PolicySpec {
    pub fn has_vlans(&self) -> bool {
        self.vlan.is_some() || self.trunk != Trunk::None || self.qinq.is_some()
    }

    pub fn is_mirror(&self) -> bool {
        !self.mirrored.is_empty()
    }

    pub(super) fn check(&self, name: &str) -> Result<(), KeyError> {
        ensure!(
            self.qinq.is_none() || self.vlan.is_none() && self.trunk == Trunk::None,
            "qinq= puts all of the port's frames into one VLAN, so it can have no vlan or trunk; set one side to none"
        );
        ensure!(!self.mirrored.contains(name), "a port cannot mirror itself; name other ports in mirror=");
        ensure!(!self.is_mirror() || self.peer.is_none(), "a mirror exchanges no frames; leave out peer= or mirror=");
        Ok(())
    }

    /// Whether a key's value says where the port belongs.
    pub fn is_placed(&self) -> bool {
        self.has_vlans() || self.network.is_some() || self.peer.is_some()
    }

    /// Whether it has a key that a wire would have to ignore.
    pub(super) fn has_filters(&self) -> bool {
        let limits_addresses = !self.allowed_sources.is_empty();
        self.has_vlans() || self.network.is_some() || limits_addresses || self.is_isolated || self.is_mirror()
    }
}

fn vlan(text: &str) -> Result<u16, KeyError> {
    values::number(text.trim(), 1..=4094)
        .map_err(|remedy| KeyError::new(format_args!("{} is not a VLAN; {remedy}", quoted(text))))
}

fn trunk(text: &str) -> Result<Trunk, KeyError> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(Trunk::All);
    }
    let range = |item: &str| {
        let (first, last) = item.split_once(['-', '–']).unwrap_or((item, item));
        let range = vlan(first)?..=vlan(last)?;
        ensure!(!range.is_empty(), "the range {item} runs backwards; put the lower VLAN first");
        Ok(range)
    };
    let mut ranges = values::items(text).map(range).collect::<Result<Vec<_>, _>>()?;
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

fn port_names(text: &str) -> Result<BTreeSet<String>, KeyError> {
    ensure!(values::items(text).count() <= MAX_PORTS, "a switch has at most {MAX_PORTS} ports; name fewer");
    values::items(text).map(values::name).collect()
}

fn addresses(text: &str) -> Result<Vec<MacAddr>, KeyError> {
    let mut addresses = Vec::new();
    for item in values::items(text) {
        let address = values::mac_address(item)?;
        ensure!(addresses.len() < MOST_ADDRESSES, "a port may have at most {MOST_ADDRESSES} addresses");
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

/// Other commands pass addresses on, so they are kept in the one form that every program reads.
fn join(addresses: &[MacAddr]) -> String {
    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join("+")
}
