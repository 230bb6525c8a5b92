//! The one grammar of lists of rules and of addresses, such as `22+udp:53+10.0.0.0/8:5432+icmp`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

pub use ipnet::IpNet;

use crate::error::{KeyError, quoted};
use crate::{ensure, values};

/// Each new connection is held against every rule.
const MOST_ITEMS: usize = 4096;
const FORM: &str = "write rules like 22, udp:53, 8000-8100, 10.0.0.0/8:5432, udp:[2001:db8::/32]:53, 10.0.0.1 or icmp, \
                    and join them with +; or write all, or nothing";

/// What a connection is opened to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Tcp(u16),
    Udp(u16),
    /// Of either version of IP.
    Icmp,
    Other,
}

/// The connections that a list of rules allows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum RuleList {
    #[default]
    All,
    /// Those that any of these matches.
    Only(Vec<Rule>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// `None` for any address.
    pub remote: Option<IpNet>,
    pub services: Services,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Services {
    Any,
    Tcp(RangeInclusive<u16>),
    Udp(RangeInclusive<u16>),
    Icmp,
}

impl RuleList {
    /// `remote` is the end of the connection that the list does not belong to.
    pub fn allows(&self, remote: IpAddr, service: Service) -> bool {
        match self {
            Self::All => true,
            Self::Only(rules) => rules.iter().any(|rule| rule.matches(remote, service)),
        }
    }

    pub fn rules(&self) -> &[Rule] {
        match self {
            Self::All => &[],
            Self::Only(rules) => rules,
        }
    }
}

impl Services {
    fn has(&self, service: Service) -> bool {
        match (self, service) {
            (Self::Any, _) | (Self::Icmp, Service::Icmp) => true,
            (Self::Tcp(ports), Service::Tcp(port)) | (Self::Udp(ports), Service::Udp(port)) => ports.contains(&port),
            _ => false,
        }
    }
}

impl Rule {
    pub fn matches(&self, remote: IpAddr, service: Service) -> bool {
        self.services.has(service) && self.remote.is_none_or(|prefix| prefix.contains(&remote))
    }
}

/// A list in which a rule may also have a name, or `*.` and a domain, in place of an address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DestinationList {
    pub addresses: RuleList,
    /// By the name as it was written, in lower case.
    names: BTreeMap<String, Vec<Services>>,
}

impl DestinationList {
    pub fn has_names(&self) -> bool {
        !self.names.is_empty()
    }

    /// The name is in lower case, here and below.
    pub fn allows_named(&self, name: &str, service: Service) -> bool {
        self.services_of(name).any(|services| services.has(service))
    }

    /// Whether a connection to that name could be allowed, so that a query for it tells outsiders nothing more.
    pub fn may_resolve(&self, name: &str) -> bool {
        let is_anywhere =
            |rule: &Rule| rule.services != Services::Icmp && rule.remote.is_none_or(|it| it.prefix_len() == 0);
        self.addresses == RuleList::All
            || self.addresses.rules().iter().any(is_anywhere)
            || self.services_of(name).next().is_some()
    }

    fn services_of(&self, name: &str) -> impl Iterator<Item = &Services> {
        let wildcards = name.match_indices('.').map(|(at, _)| format!("*{}", &name[at..]));
        wildcards.chain([name.to_owned()]).filter_map(|pattern| self.names.get(&pattern)).flatten()
    }
}

impl FromStr for DestinationList {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = text.trim().to_ascii_lowercase();
        if ["all", "nothing"].contains(&&*text) {
            return Ok(Self { addresses: text.parse()?, names: BTreeMap::new() });
        }
        let mut names: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let mut rules = Vec::new();
        for (name, rule) in list(&text, named_rule)? {
            match name {
                Some(name) => names.entry(name).or_default().push(rule.services),
                None => rules.push(rule),
            }
        }
        Ok(Self { addresses: RuleList::Only(rules), names })
    }
}

fn named_rule(text: &str) -> Result<(Option<String>, Rule), KeyError> {
    ensure!(!text.contains("://"), "{} is a URL; write a name and its port, such as example.org:443", quoted(text));
    ensure!(text.is_ascii(), "{} is not ASCII; write an international name in its xn-- form", quoted(text));
    let RuleParts { remote, .. } = RuleParts::of(text);
    let is_label = |label: &str| {
        (1..64).contains(&label.len()) && label.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
    };
    let is_name = |name: &&str| {
        let name = name.strip_prefix("*.").unwrap_or(name);
        name.split('.').all(is_label) && name.rsplit('.').next().is_some_and(|last| last.contains(char::is_alphabetic))
    };
    match remote.map(|name| name.strip_suffix('.').unwrap_or(name)).filter(|_| text != "icmp").filter(is_name) {
        Some(name) => Ok((Some(name.to_owned()), Rule { remote: None, services: RuleParts::of(text).services(text)? })),
        None => rule(text).map(|rule| (None, rule)).map_err(|error| {
            KeyError::new(format_args!("{error}; a name is written like example.org:443 or *.example.net"))
        }),
    }
}

impl FromStr for RuleList {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "all" => Ok(Self::All),
            "nothing" => Ok(Self::Only(Vec::new())),
            text => list(text, rule).map(Self::Only),
        }
    }
}

/// Addresses and prefixes, or `all`, or `nothing`.
pub fn prefixes(text: &str) -> Result<Vec<IpNet>, KeyError> {
    match text.trim().to_ascii_lowercase().as_str() {
        "all" => list("0.0.0.0/0+::/0", prefix),
        "nothing" => Ok(Vec::new()),
        text => list(text, prefix),
    }
}

fn list<T>(text: &str, parse: fn(&str) -> Result<T, KeyError>) -> Result<Vec<T>, KeyError> {
    ensure!(values::items(text).count() <= MOST_ITEMS, "a list has at most {MOST_ITEMS} items; use prefixes or ranges");
    let item = |item| {
        ensure!(!["all", "nothing", "none"].contains(&item), "{item} cannot be part of a list; write it alone");
        parse(item)
    };
    values::items(text).map(item).collect()
}

fn rule(text: &str) -> Result<Rule, KeyError> {
    if text == "icmp" {
        return Ok(Rule { remote: None, services: Services::Icmp });
    }
    let parts @ RuleParts { remote, .. } = RuleParts::of(text);
    ensure!(remote.is_none_or(|remote| any_prefix(remote).is_some()), "{} is not a rule; {FORM}", quoted(text));
    let services = parts.services(text)?;
    Ok(Rule { remote: remote.map(prefix).transpose()?, services })
}

#[derive(Clone, Copy)]
struct RuleParts<'a> {
    protocol: Option<&'a str>,
    remote: Option<&'a str>,
    ports: Option<&'a str>,
}

impl<'a> RuleParts<'a> {
    fn of(text: &'a str) -> Self {
        let (protocol, rest) = match text.split_once(':') {
            Some((protocol @ ("tcp" | "udp"), rest)) => (Some(protocol), rest),
            _ => (None, text),
        };
        let is_ports = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let (remote, ports) = match rest.rsplit_once(':') {
            None if is_ports(rest) => (None, Some(rest)),
            Some((remote, ports)) if is_ports(ports) && (remote.ends_with(']') || !remote.contains(':')) => {
                (Some(remote), Some(ports))
            }
            _ => (Some(rest), None),
        };
        Self { protocol, remote, ports }
    }

    /// `text` is the whole rule.
    fn services(self, text: &str) -> Result<Services, KeyError> {
        Ok(match (self.protocol, self.ports) {
            (None, None) => Services::Any,
            (Some(_), None) => {
                let remedy = "add them, as in udp:10.0.0.1:53 or tcp:[2001:db8::1]:1-65535";
                return Err(KeyError::new(format_args!("{} names a protocol and no ports; {remedy}", quoted(text))));
            }
            (Some("udp"), Some(ports)) => Services::Udp(port_range(ports)?),
            (_, Some(ports)) => Services::Tcp(port_range(ports)?),
        })
    }
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, KeyError> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let port = |port| values::number(port, 1..=u16::MAX).map_err(|error| error.within(quoted(text)));
    let range = port(first)?..=port(last)?;
    ensure!(!range.is_empty(), "the range {} is empty; write the lower port first", quoted(text));
    Ok(range)
}

fn any_prefix(text: &str) -> Option<IpNet> {
    let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    // The standard parser refuses leading zeroes, which some programs read as octal.
    let address: IpAddr = text.split('/').next()?.parse().ok()?;
    match text.split_once('/') {
        Some((_, len)) => IpNet::new(address, len.parse().ok()?).ok(),
        None => Some(address.into()),
    }
}

pub fn prefix(text: &str) -> Result<IpNet, KeyError> {
    const FORM: &str = "is not an address or a prefix; write it like 10.1.0.5, 10.1.0.0/24 or 2001:db8::/64";
    let prefix = any_prefix(text).ok_or_else(|| KeyError::new(format_args!("{} {FORM}", quoted(text))))?;
    let address = prefix.addr();
    let network = prefix.trunc();
    ensure!(prefix == network, "{prefix} is ambiguous; write {address} for that address, or {network} for its network");
    ensure!(address == address.to_canonical(), "{address} is an IPv4 address; write it as {}", address.to_canonical());
    Ok(prefix)
}

#[cfg(test)]
mod tests {
    use super::Service::*;
    use super::*;

    #[test]
    fn each_form_of_rule_allows_what_it_names_and_no_more() {
        let probes = [
            ("10.1.2.3", Tcp(22)),
            ("10.1.2.3", Udp(22)),
            ("11.0.0.1", Tcp(23)),
            ("11.0.0.1", Icmp),
            ("10.1.2.3", Other),
            ("2001:db8::1", Tcp(22)),
            ("2001:db8::1:22", Udp(24)),
        ];
        for (text, expected) in [
            ("all", "1111111"),
            ("Nothing", "0000000"),
            ("22", "1000010"),
            ("TCP:22-23", "1010010"),
            ("udp:22-24", "0100001"),
            ("icmp + 23", "0011000"),
            ("10.0.0.0/8", "1100100"),
            ("10.0.0.0/8:22", "1000000"),
            ("udp:10.1.2.3:1-65535", "0100000"),
            ("0.0.0.0/0", "1111100"),
            ("::/0", "0000011"),
            ("2001:db8::1:22", "0000001"),
            ("[2001:db8::1]:22", "0000010"),
            ("[2001:DB8::1]", "0000010"),
            ("udp:[2001:db8::/32]:24", "0000001"),
        ] {
            let list: RuleList = text.parse().unwrap();
            let verdicts = probes.map(|(remote, service)| list.allows(remote.parse().unwrap(), service));
            assert_eq!(verdicts.map(|it| u8::from(it).to_string()).concat(), expected, "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_remedy() {
        for (text, expected) in [
            ("ssh", "is not a rule"),
            ("tcp:", "is not a rule"),
            (":22", "is not a rule"),
            ("sctp:22", "is not a rule"),
            ("10.0.0.0/33", "is not a rule"),
            ("010.0.0.1", "is not a rule"),
            ("2001:db8::/32:22", "is not a rule"),
            ("0", "from 1 to 65535"),
            ("65536", "from 1 to 65535"),
            ("1-2-3", "from 1 to 65535"),
            ("30-20", "lower port first"),
            ("udp:10.0.0.1", "no ports"),
            ("tcp:2001:db8::1:22", "no ports"),
            ("22+all", "write it alone"),
            ("10.1.0.5/24:22", "write 10.1.0.5 for that address, or 10.1.0.0/24"),
            ("::ffff:10.0.0.1", "write it as 10.0.0.1"),
            (&"1+".repeat(MOST_ITEMS + 1), "at most 4096"),
        ] {
            let error = text.parse::<RuleList>().unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
        assert!(prefixes("10.0.0.1:22").unwrap_err().to_string().contains("not an address or a prefix"));
    }
}
