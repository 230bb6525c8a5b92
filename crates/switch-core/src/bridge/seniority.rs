//! Which ports had an address before another took it, and in what order.
//!
//! An entry is its displaced port's, and counts against that port's quota, so no other port can erase it.

use std::collections::{HashMap, VecDeque};

use super::table::AGEING_SECONDS;
use crate::{MacAddr, PortId};

/// An address that a port has lost to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressLoss {
    pub mac: MacAddr,
    /// Its place among all losses and claims. It stays while the port loses the address again and again.
    pub serial: u64,
    /// In seconds of the monotonic clock.
    pub at: u32,
}

#[derive(Default)]
struct PortLosses {
    by_address: HashMap<MacAddr, AddressLoss>,
    order: VecDeque<MacAddr>,
}

pub(super) struct Seniority {
    ports: HashMap<PortId, PortLosses>,
    quota: usize,
}

impl Seniority {
    pub fn new(quota: usize) -> Self {
        Self { ports: HashMap::new(), quota }
    }

    /// The lower, the longer the port has used the address. `None`: it has not lost it lately.
    pub fn serial(&self, port: PortId, mac: MacAddr, now: u32) -> Option<u64> {
        let loss = self.ports.get(&port)?.by_address.get(&mac)?;
        (now.saturating_sub(loss.at) < AGEING_SECONDS).then_some(loss.serial)
    }

    pub fn record(&mut self, port: PortId, loss: AddressLoss) {
        let serial = self.serial(port, loss.mac, loss.at).unwrap_or(loss.serial);
        let PortLosses { by_address, order } = self.ports.entry(port).or_default();
        if by_address.insert(loss.mac, AddressLoss { serial, ..loss }).is_none() {
            order.push_back(loss.mac);
        }
        if order.len() > self.quota
            && let Some(oldest) = order.pop_front()
        {
            by_address.remove(&oldest);
        }
    }

    pub fn losses(&self, port: PortId) -> Vec<AddressLoss> {
        self.ports.get(&port).iter().flat_map(|it| it.order.iter().map(|mac| it.by_address[mac])).collect()
    }

    pub fn forget(&mut self, port: PortId) {
        self.ports.remove(&port);
    }
}
