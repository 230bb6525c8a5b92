//! A gateway's subnets, and its own addresses in them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::{Ipv4Net, Ipv6Net};
use vuswitch_core::MacAddr;

/// The router's and the name server's, for IPv4 and then for IPv6. Running guests have them cached.
pub const GATEWAY_MACS: [MacAddr; 4] = [
    MacAddr([0x52, 0x55, 10, 0, 2, 2]),
    MacAddr([0x52, 0x55, 10, 0, 2, 3]),
    MacAddr([0x52, 0x56, 0, 0, 0, 2]),
    MacAddr([0x52, 0x56, 0, 0, 0, 3]),
];
pub const LINK_LOCAL_ROUTER: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2);
const FIRST_BY_HAND: u32 = 4;
const FIRST_LEASE: u32 = 15;
const LAST_LEASE: u32 = 0xfffe;

/// Each is its place in the subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GatewayRole {
    Router = 2,
    NameServer = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnets {
    pub v4: Ipv4Net,
    pub v6: Option<Ipv6Net>,
}

impl Subnets {
    pub const DEFAULT: Self = Self {
        v4: Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 2, 0), 24),
        v6: Some(Ipv6Net::new_assert(Ipv6Addr::new(0xfec0, 0, 0, 0, 0, 0, 0, 0), 64)),
    };

    fn nth(&self, place: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.v4.network().to_bits() + place)
    }

    pub fn address4(&self, role: GatewayRole) -> Ipv4Addr {
        self.nth(role as u32)
    }

    pub fn address6(&self, role: GatewayRole) -> Option<Ipv6Addr> {
        Some(Ipv6Addr::from_bits(self.v6?.network().to_bits() + role as u128))
    }

    /// The router's address of the same version of IP as `other`.
    pub fn router_for(&self, other: IpAddr) -> IpAddr {
        match other {
            IpAddr::V4(_) => self.address4(GatewayRole::Router).into(),
            IpAddr::V6(_) => self.address6(GatewayRole::Router).unwrap_or(LINK_LOCAL_ROUTER).into(),
        }
    }

    pub fn own_addresses(&self) -> impl Iterator<Item = (IpAddr, GatewayRole)> {
        let in_subnets = [GatewayRole::Router, GatewayRole::NameServer].into_iter().flat_map(|role| {
            let addresses = [Some(self.address4(role).into()), self.address6(role).map(IpAddr::V6)];
            addresses.into_iter().flatten().map(move |address| (address, role))
        });
        in_subnets.chain(self.v6.map(|_| (LINK_LOCAL_ROUTER.into(), GatewayRole::Router)))
    }

    pub fn role_of(&self, address: IpAddr) -> Option<GatewayRole> {
        self.own_addresses().find_map(|(own, role)| (own == address).then_some(role))
    }

    /// The MAC address that the gateway sends packets of this source from.
    pub fn mac_for(&self, source: IpAddr) -> MacAddr {
        let is_name_server = self.role_of(source) == Some(GatewayRole::NameServer);
        GATEWAY_MACS[2 * usize::from(source.is_ipv6()) + usize::from(is_name_server)]
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.v4.contains(&address),
            IpAddr::V6(address) => self.v6.is_some_and(|subnet| subnet.contains(&address)),
        }
    }

    pub fn is_for_a_guest(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.guest_range().contains(&address),
            IpAddr::V6(_) => self.contains(address) && self.role_of(address).is_none(),
        }
    }

    pub fn guest_range(&self) -> RangeInclusive<Ipv4Addr> {
        self.nth(FIRST_BY_HAND)..=self.nth(self.v4.hostmask().to_bits() - 1)
    }

    /// The addresses that DHCP hands out.
    pub fn pool(&self) -> RangeInclusive<Ipv4Addr> {
        self.nth(FIRST_LEASE)..=self.nth(LAST_LEASE.min(self.v4.hostmask().to_bits() - 1))
    }
}
