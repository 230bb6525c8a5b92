//! The keys of a `nat` port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use ipnet::IpNet;
use vuswitch_keys::rules::{self, DestinationList, RuleList};
use vuswitch_keys::{Key, KeyError, PortKind, ensure, quoted, values};

use crate::forward::{ForwardTarget, PortForward};
use crate::subnets::Subnets;

const MOST_FORWARDS: usize = 4096;
const MOST_FIXED_LEASES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GatewaySettings {
    pub(crate) subnets: Subnets,
    /// By the name of the guest's port.
    pub(crate) fixed_leases: BTreeMap<String, Ipv4Addr>,
    pub(crate) forwards: Vec<PortForward>,
    pub(crate) allow_host: RuleList,
    pub(crate) allow_to: DestinationList,
    pub(crate) flow_log: Option<PathBuf>,
    pub(crate) serves_uplinks: bool,
}

impl Default for GatewaySettings {
    fn default() -> Self {
        Self {
            subnets: Subnets::DEFAULT,
            fixed_leases: BTreeMap::new(),
            forwards: Vec::new(),
            allow_host: RuleList::Only(Vec::new()),
            allow_to: DestinationList::default(),
            flow_log: None,
            serves_uplinks: false,
        }
    }
}

type GatewayKey = Key<GatewaySettings>;

const NAT: &[PortKind] = &[PortKind::NAT];

pub const KEYS: &[GatewayKey] = &[
    GatewayKey::new("subnet", "10.64.0.0/16", "The guests' IPv4 subnet. Default: 10.0.2.0/24.", |gateway, text| {
        gateway.subnets.v4 = match values::optional(text, subnet)? {
            None => Subnets::DEFAULT.v4,
            Some(IpNet::V4(subnet)) if (8..=27).contains(&subnet.prefix_len()) => subnet,
            Some(_) => return Err(KeyError::new("use an IPv4 prefix from /8 to /27, such as 10.64.0.0/16")),
        };
        Ok(())
    })
    .only_for(NAT)
    .not_live(),
    GatewayKey::new("subnet6", "fd00::/64|off", "The guests' IPv6 subnet. Default: fec0::/64.", |gateway, text| {
        gateway.subnets.v6 = match values::unless_none(text).map(|text| (text, subnet(text))) {
            None => Subnets::DEFAULT.v6,
            Some((text, _)) if text.eq_ignore_ascii_case("off") => None,
            Some((_, Ok(IpNet::V6(subnet)))) if subnet.prefix_len() == 64 => Some(subnet),
            Some((_, parsed)) => return parsed.and(Err(KeyError::new("use an IPv6 prefix of /64, or off"))),
        };
        Ok(())
    })
    .only_for(NAT)
    .not_live(),
    GatewayKey::new("lease", "web:10.0.2.20", "Fixed addresses for the guests of those ports.", |gateway, text| {
        gateway.fixed_leases = fixed_leases(text)?;
        Ok(())
    })
    .only_for(NAT),
    GatewayKey::new(
        "forward",
        "2222:22+udp:5353:web:53",
        "Ports of the host that lead to guests, each as [udp:][HOST_ADDRESS:]PORT:[GUEST:]PORT.",
        |gateway, text| {
            gateway.forwards = forwards(text)?;
            Ok(())
        },
    )
    .only_for(NAT),
    GatewayKey::new(
        "allow-host",
        "5432+udp:5000",
        "The ports of the host that guests may reach. Default: nothing.",
        |gateway, text| {
            gateway.allow_host = values::unless_none(text).unwrap_or("nothing").parse()?;
            let names_an_address = gateway.allow_host.rules().iter().any(|rule| rule.remote.is_some());
            ensure!(!names_an_address, "list ports alone, such as 5432+udp:5000; addresses belong in allow-to=");
            Ok(())
        },
    )
    .only_for(NAT),
    GatewayKey::new(
        "allow-to",
        "example.org:443+192.0.2.0/24",
        "The only destinations of guests, by name or address.",
        |gateway, text| {
            gateway.allow_to = values::optional(text, str::parse)?.unwrap_or_default();
            Ok(())
        },
    )
    .only_for(NAT)
    .restriction(),
    GatewayKey::new(
        "flow-log",
        "FILE|none",
        "A file that gets a JSON line for each connection and each refusal.",
        |gateway, text| {
            gateway.flow_log = values::unless_none(text).map(PathBuf::from);
            Ok(())
        },
    )
    .only_for(NAT)
    .naming_a_file(),
    GatewayKey::new(
        "serve",
        "guests|all",
        "Whether the gateway also serves what lies behind uplinks. Default: guests.",
        |gateway, text| {
            gateway.serves_uplinks = values::choice(text, &[("guests", false), ("all", true)])?;
            Ok(())
        },
    )
    .only_for(NAT),
];

impl GatewaySettings {
    /// From a port's keys, of which it ignores those that are not its own.
    pub(crate) fn of(keys: &BTreeMap<String, String>) -> Result<Self, KeyError> {
        let mut settings = Self::default();
        for (key, value) in KEYS.iter().filter_map(|key| Some((key, keys.get(key.info.name)?))) {
            key.set(&mut settings, value)?;
        }
        Ok(settings)
    }

    /// Checks that the keys agree with each other.
    pub fn check(&self) -> Result<(), KeyError> {
        let targets = self.forwards.iter().filter_map(|forward| match forward.guest {
            ForwardTarget::Address(address) => Some(address),
            _ => None,
        });
        for address in targets.chain(self.fixed_leases.values().map(|&address| address.into())) {
            let (first, last) = self.subnets.guest_range().into_inner();
            ensure!(
                self.subnets.is_for_a_guest(address),
                "no guest can have {address}; use an address between {first} and {last}, or change the subnets"
            );
        }
        Ok(())
    }

    /// Whether a running gateway can change from these settings to those.
    pub fn can_become(&self, other: &Self) -> bool {
        self.subnets == other.subnets
    }

    /// By the name of the guest's port.
    pub fn fixed_leases(&self) -> &BTreeMap<String, Ipv4Addr> {
        &self.fixed_leases
    }

    pub fn forwards(&self) -> &[PortForward] {
        &self.forwards
    }

    pub fn flow_log(&self) -> Option<&std::path::Path> {
        self.flow_log.as_deref()
    }
}

fn subnet(text: &str) -> Result<IpNet, KeyError> {
    let subnet = rules::prefix(&text.to_ascii_lowercase())?;
    let is_special = match subnet {
        IpNet::V4(it) => matches!(it.addr().octets(), [0 | 127 | 224.., ..] | [169, 254, ..]),
        IpNet::V6(it) => matches!(it.addr().segments()[0], 0 | 0xfe80..0xfec0 | 0xff00..),
    };
    ensure!(!is_special, "{subnet} is reserved; use a private subnet, such as 10.64.0.0/16 or fd00::/64");
    Ok(subnet)
}

fn fixed_leases(text: &str) -> Result<BTreeMap<String, Ipv4Addr>, KeyError> {
    let mut leases = BTreeMap::new();
    let mut taken = BTreeSet::new();
    for item in values::items(text).filter_map(values::unless_none) {
        let parts = item.rsplit_once(':').and_then(|(port, address)| Some((port, address.trim().parse().ok()?)));
        let malformed = || KeyError::new(format_args!("{} is not a lease; write it like web:10.0.2.20", quoted(item)));
        let (port, address) = parts.ok_or_else(malformed)?;
        ensure!(leases.len() < MOST_FIXED_LEASES, "a port may have at most {MOST_FIXED_LEASES} fixed leases");
        ensure!(taken.insert(address), "{address} is given twice; give each port an address of its own");
        ensure!(
            leases.insert(values::name(port.trim())?, address).is_none(),
            "{} has two leases; keep one",
            quoted(port)
        );
    }
    Ok(leases)
}

fn forwards(text: &str) -> Result<Vec<PortForward>, KeyError> {
    let mut forwards = Vec::new();
    let mut by_port: BTreeMap<u16, Vec<PortForward>> = BTreeMap::new();
    for item in values::items(text).filter_map(values::unless_none) {
        let forward: PortForward = item.parse().map_err(|error: KeyError| error.within(quoted(item)))?;
        ensure!(forwards.len() < MOST_FORWARDS, "a port may have at most {MOST_FORWARDS} forwards");
        let earlier = by_port.entry(forward.host.address.port()).or_default();
        let collides = earlier.iter().any(|other| *other == forward || other.host.collides_with(&forward.host));
        ensure!(!collides, "{} listens where an earlier forward does; choose another port", quoted(item));
        earlier.push(forward.clone());
        forwards.push(forward);
    }
    Ok(forwards)
}
