//! Whether a guest may reach an address. It is a pure function of the address after translation.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;

use vuswitch_keys::rules::{IpNet, Rule, RuleList, Service, Services};

use crate::protocol::RouterSetup;
use crate::refusal::Refusal;
use crate::settings::GatewaySettings;

/// Clouds' metadata services that lie outside of 169.254.0.0/16.
const METADATA: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

#[derive(Clone, Debug)]
pub struct Destination {
    pub address: IpAddr,
    pub service: Service,
    pub locality: Locality,
    /// The names by which the guest has learned it.
    pub names: Vec<Rc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locality {
    /// The guest has asked for the router, which stands for the host's loopback.
    Router,
    /// It is one of the host's own addresses.
    Host,
    Remote,
}

impl Destination {
    pub fn judge(&self, settings: &GatewaySettings, setup: &RouterSetup) -> Result<(), Refusal> {
        let Self { address, service, locality, .. } = *self;
        let rules = &settings.allow_to.addresses;
        let matching = || rules.rules().iter().filter(|rule| rule.matches(address, service));
        let is_named =
            |is_narrow: fn(&IpNet) -> bool| matching().any(|rule| rule.remote.as_ref().is_some_and(is_narrow));
        let is_one_address = |prefix: &IpNet| prefix.prefix_len() == prefix.max_prefix_len();

        if locality != Locality::Router && (is_never_reached(address) || settings.subnets.contains(address)) {
            return Err(Refusal::ReservedAddress);
        }
        let is_link_local = matches!(address, IpAddr::V4(address) if address.is_link_local());
        if is_link_local && !is_named(|prefix| prefix.prefix_len() >= 16)
            || METADATA.contains(&address) && !is_named(is_one_address)
        {
            return Err(Refusal::ReservedAddress);
        }
        let is_for_a_tunnel = matches!(service, Service::Udp(port) if setup.tunnel_ports.contains(&port));
        if is_for_a_tunnel
            && !matching().any(|rule| names_one_port(rule) && rule.remote.as_ref().is_some_and(is_one_address))
        {
            return Err(Refusal::TunnelPort);
        }
        if locality != Locality::Remote {
            let naming = matching()
                .filter(|rule| locality == Locality::Host && rule.remote.as_ref().is_some_and(is_one_address));
            let opening = settings.allow_host.rules().iter().filter(|rule| rule.matches(address, service));
            let opening: Vec<_> = opening.chain(naming).collect();
            let is_open = match service {
                Service::Tcp(port) | Service::Udp(port)
                    if setup.own_listeners.contains(&(service == Service::Udp(port), port)) =>
                {
                    opening.into_iter().any(names_one_port)
                }
                _ => settings.allow_host == RuleList::All || !opening.is_empty(),
            };
            if !is_open {
                return Err(Refusal::HostNotAllowed);
            }
        }
        let by_name =
            || !is_private(address) && self.names.iter().any(|name| settings.allow_to.allows_named(name, service));
        let is_allowed = locality == Locality::Router || rules.allows(address, service) || by_name();
        if is_allowed { Ok(()) } else { Err(Refusal::DestinationNotAllowed) }
    }
}

fn names_one_port(rule: &Rule) -> bool {
    matches!(&rule.services, Services::Tcp(ports) | Services::Udp(ports) if ports.start() == ports.end())
}

/// The host would take such an address for itself, for a group, or for one of IPv4.
pub fn is_never_reached(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => matches!(address.octets()[0], 0 | 127 | 224..240) || address.is_broadcast(),
        IpAddr::V6(address) => {
            address.to_bits() >> 64 == 0 || address.is_multicast() || address.is_unicast_link_local()
        }
    }
}

/// Whoever owns a name could point it at such an address.
fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => {
            address.is_private() || address.is_link_local() || matches!(address.octets(), [100, 64..128, ..])
        }
        IpAddr::V6(address) => address.is_unique_local() || address.segments()[0] >= 0xfe80,
    }
}

#[cfg(test)]
mod tests {
    use super::Locality::*;
    use super::*;
    use crate::refusal::Refusal::*;

    const METRICS: u16 = 9464;

    fn judge(keys: &str, locality: Locality, address: &str, port: u16, names: &[&str]) -> Result<(), Refusal> {
        let pairs = keys.split_terminator(',').map(|pair| pair.split_once('=').unwrap());
        let settings = GatewaySettings::of(&pairs.map(|(key, value)| (key.into(), value.into())).collect()).unwrap();
        let names = names.iter().map(|&name| name.into()).collect();
        Destination { address: address.parse().unwrap(), service: Service::Tcp(port), locality, names }
            .judge(&settings, &RouterSetup { own_listeners: vec![(false, METRICS)], ..RouterSetup::default() })
    }

    #[test]
    fn no_key_opens_an_address_that_the_host_would_take_for_itself_or_for_a_group() {
        let reserved = "0.0.0.0 0.1.2.3 127.0.0.1 127.9.9.9 224.0.0.1 255.255.255.255 10.0.2.9 :: ::1 ::127.0.0.1 \
                        ::ffff:127.0.0.1 ::ffff:169.254.169.254 ::ffff:192.0.2.1 fe80::1 ff02::1 fec0::9";
        for address in reserved.split_whitespace() {
            for keys in ["", "allow-host=all,allow-to=0.0.0.0/0+::/0+127.0.0.1+::1+fe80::1"] {
                assert_eq!(judge(keys, Remote, address, 80, &[]), Err(ReservedAddress), "{address}");
            }
        }
    }

    #[test]
    fn link_local_and_metadata_addresses_are_reached_only_if_they_are_named() {
        for address in ["169.254.169.254", "100.100.100.200", "fd00:ec2::254"] {
            for keys in
                ["", "allow-to=all", "allow-to=80", "allow-to=0.0.0.0/0+::/0", "allow-to=a.org", "allow-host=all"]
            {
                assert_eq!(judge(keys, Remote, address, 80, &["a.org"]), Err(ReservedAddress), "{address} {keys}");
            }
            assert_eq!(judge(&format!("allow-to={address}"), Remote, address, 80, &[]), Ok(()));
        }
    }

    #[test]
    fn the_host_is_closed_but_for_the_listed_ports_and_all_leaves_out_the_switchs_own() {
        for (locality, address) in [(Router, "127.0.0.1"), (Router, "::1"), (Host, "192.0.2.1")] {
            let opens = |keys, port| judge(keys, locality, address, port, &[]).is_ok();
            assert_eq!(judge("", locality, address, 22, &[]), Err(HostNotAllowed));
            assert!(
                !opens("allow-to=all", 22) && !opens("allow-to=192.0.2.0/24", 22) && !opens("allow-host=udp:22", 22)
            );
            assert!(opens("allow-host=22", 22) && !opens("allow-host=22", 23) && opens("allow-host=all", 23));
            assert!(!opens("allow-host=all", METRICS) && !opens("allow-host=1-65535", METRICS));
            assert!(opens("allow-host=9464", METRICS));
            assert_eq!(opens("allow-to=192.0.2.1+127.0.0.1+::1", 22), locality == Host);
            assert_eq!(opens("allow-to=nothing,allow-host=22", 22), locality == Router);
        }
    }

    #[test]
    fn a_name_opens_its_public_addresses_on_its_ports() {
        let keys = "allow-to=a.org:443+*.b.net";
        assert_eq!(judge(keys, Remote, "192.0.2.7", 443, &["c.com", "a.org"]), Ok(()));
        assert_eq!(judge(keys, Remote, "2001:db8::7", 1, &["x.y.b.net"]), Ok(()));
        for (address, port, name) in [
            ("192.0.2.7", 80, "a.org"),
            ("192.0.2.7", 443, "x.a.org"),
            ("192.0.2.7", 443, "b.net"),
            ("192.0.2.7", 443, "xb.net"),
            ("192.168.1.1", 443, "a.org"),
            ("100.64.0.1", 443, "a.org"),
            ("fd00::1", 443, "a.org"),
        ] {
            assert_eq!(judge(keys, Remote, address, port, &[name]), Err(DestinationNotAllowed), "{address} {name}");
        }
    }
}
