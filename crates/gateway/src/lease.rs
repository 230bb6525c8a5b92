//! The addresses that DHCP has handed out.

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use vuswitch_core::MacAddr;

pub const LEASE_SECONDS: u32 = 24 * 60 * 60;
/// The vendor class by which a client asks for a transient lease.
pub const TRANSIENT_CLASS: &[u8] = b"vuswitch exec";
pub const VENDOR_CLASS: u8 = 60;
pub const MOST_ADDRESSES6: usize = 4;

/// This is a stored form.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub address: Ipv4Addr,
    pub mac: [u8; 6],
    /// The port at which its guest was last seen.
    pub port: String,
    /// What its guest calls itself.
    pub name: Option<String>,
    /// The IPv6 addresses that its guest has used in the gateway's subnet, with the latest last.
    pub addresses6: Vec<Ipv6Addr>,
    /// In seconds since 1970.
    pub expires: u64,
    /// Its guest is a command that no restart of the switch brings back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_transient: bool,
}

impl Lease {
    pub fn is_active(&self, unix_time: u64) -> bool {
        unix_time < self.expires
    }
}

pub fn is_host_name(name: &str) -> bool {
    (1..=253).contains(&name.len()) && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it))
}

/// A lease stays after it has expired, so that its guest gets the same address again.
#[derive(Clone, Default)]
pub struct LeaseTable {
    by_address: BTreeMap<Ipv4Addr, Lease>,
    by_mac: HashMap<MacAddr, Ipv4Addr>,
}

impl LeaseTable {
    pub fn at(&self, address: Ipv4Addr) -> Option<&Lease> {
        self.by_address.get(&address)
    }

    pub fn of(&self, mac: MacAddr) -> Option<&Lease> {
        self.at(*self.by_mac.get(&mac)?)
    }

    /// In the order of their addresses.
    pub fn iter(&self) -> impl Iterator<Item = &Lease> {
        self.by_address.values()
    }

    /// It replaces any other of its address or its guest.
    pub fn insert(&mut self, lease: Lease) {
        if let Some(former) = self.by_address.remove(&lease.address) {
            self.by_mac.remove(&MacAddr(former.mac));
        }
        if let Some(former) = self.by_mac.insert(MacAddr(lease.mac), lease.address) {
            self.by_address.remove(&former);
        }
        self.by_address.insert(lease.address, lease);
    }

    /// Ends the leases of ports that are gone, and says whether they had any.
    pub fn expire_at(&mut self, is_gone: impl Fn(&str) -> bool, unix_time: u64) -> bool {
        let ending = self.by_address.values_mut().filter(|lease| lease.is_active(unix_time) && is_gone(&lease.port));
        ending.map(|lease| lease.expires = unix_time).count() > 0
    }
}

impl FromIterator<Lease> for LeaseTable {
    fn from_iter<I: IntoIterator<Item = Lease>>(leases: I) -> Self {
        let mut table = Self::default();
        for lease in leases {
            table.insert(lease);
        }
        table
    }
}

/// In seconds since 1970.
pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
