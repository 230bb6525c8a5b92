//! A port of the host that leads to a guest.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vuswitch_keys::{KeyError, values};

const FORM: &str = "write a forward as [udp:][HOST_ADDRESS:]PORT:[GUEST:]PORT, such as 2222:22, 2222:web:22 or \
                    0.0.0.0:8080:10.0.2.16:80";

/// Where a forward listens. This is a stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostPort {
    pub is_udp: bool,
    pub address: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ForwardTarget {
    /// The first address that DHCP hands out.
    FirstLease,
    Address(IpAddr),
    /// The guest of the port that has this name.
    Port(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortForward {
    pub host: HostPort,
    pub guest: ForwardTarget,
    pub guest_port: u16,
}

impl HostPort {
    /// Whether the two could not both be listened on.
    pub fn collides_with(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| it.address.ip());
        let overlap = ours == theirs || ours.is_unspecified() || theirs.is_unspecified();
        let kind = |it: &Self| (it.is_udp, it.address.is_ipv4(), it.address.port());
        self.address.port() != 0 && kind(self) == kind(other) && overlap
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", if self.is_udp { "udp" } else { "tcp" }, self.address)
    }
}

impl fmt::Display for ForwardTarget {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FirstLease => Ok(()),
            Self::Address(IpAddr::V6(address)) => write!(out, "[{address}]"),
            Self::Address(address) => write!(out, "{address}"),
            Self::Port(name) => write!(out, "{name}"),
        }
    }
}

/// In a form that parses to the same forward.
impl fmt::Display for PortForward {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.guest == ForwardTarget::FirstLease { "" } else { ":" };
        write!(out, "{}:{}{colon}{}", self.host, self.guest, self.guest_port)
    }
}

impl FromStr for PortForward {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let malformed = || KeyError::new(FORM);
        let (protocol, rest) = match text.split_once(':') {
            Some((protocol, rest)) if ["tcp", "udp"].iter().any(|it| it.eq_ignore_ascii_case(protocol.trim())) => {
                (protocol.trim(), rest.trim())
            }
            _ => ("tcp", text.trim()),
        };
        let end_of_first = if rest.starts_with('[') { rest.find("]:").map(|at| at + 1) } else { rest.find(':') };
        let (first, after_first) = rest.split_at(end_of_first.ok_or_else(malformed)?);
        let (host_address, rest) = match address(first.trim()) {
            Some(address) => (address, &after_first[1..]),
            None => (Ipv4Addr::LOCALHOST.into(), rest),
        };
        let (host_port, rest) = rest.split_once(':').ok_or_else(malformed)?;
        let (guest, guest_port) = match rest.rsplit_once(':') {
            Some((guest, port)) => (target(guest.trim()).ok_or_else(malformed)?, port),
            None => (ForwardTarget::FirstLease, rest),
        };
        let host_port = host_port.trim().parse().map_err(|_| malformed())?;
        let guest_port = values::number(guest_port.trim(), 1..=u16::MAX).map_err(|_| malformed())?;
        let is_udp = protocol.eq_ignore_ascii_case("udp");
        Ok(Self { host: HostPort { is_udp, address: SocketAddr::new(host_address, host_port) }, guest, guest_port })
    }
}

fn address(text: &str) -> Option<IpAddr> {
    match text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
        Some(inner) => inner.parse().ok().map(IpAddr::V6).filter(|address| *address == address.to_canonical()),
        None => text.parse().ok().map(IpAddr::V4),
    }
}

fn target(text: &str) -> Option<ForwardTarget> {
    let is_meant_as_address = text.contains([':', '[']) || text.chars().all(|it| it.is_ascii_digit() || it == '.');
    if is_meant_as_address {
        address(text).map(ForwardTarget::Address)
    } else {
        values::name(text).ok().map(ForwardTarget::Port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forward_listens_on_loopback_and_leads_to_the_first_guest_unless_it_says_otherwise() {
        for (text, whole) in [
            ("2222:22", "tcp:127.0.0.1:2222:22"),
            ("UDP:0.0.0.0:53:10.0.2.16:5353", "udp:0.0.0.0:53:10.0.2.16:5353"),
            ("0: web.1 :22", "tcp:127.0.0.1:0:web.1:22"),
            ("[::1]:80:[fec0::15]:8080", "tcp:[::1]:80:[fec0::15]:8080"),
        ] {
            let forward: PortForward = text.parse().unwrap();
            assert_eq!(forward.to_string(), whole);
            assert_eq!(whole.parse::<PortForward>().unwrap(), forward);
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "22", "22:0", "1:65536", "1:2:3", "sctp:1:2", "1:10.0.2:2", "1::2", "[::1:1:2", "1:a:b:2"] {
            assert!(text.parse::<PortForward>().is_err(), "{text}");
        }
    }
}
