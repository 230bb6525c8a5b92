//! The MAC-learning bridge.

mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arc_swap::{ArcSwap, Cache};

use crate::frame::ethernet::CUSTOMER_TAG;
use crate::{BATCH, Delegate, DropReason, Forward, Frame, Group, PortId, Presence, Routes, Tick};
pub(crate) use table::mix;
pub use table::{AGEING_SECONDS, Learned};
use table::{Key, Slots, Table};

/// How many addresses one port may have in the table, unless set otherwise.
pub const DEFAULT_ADDRESSES_PER_PORT: usize = 8192;

const ADDRESS: u64 = (1 << 48) - 1;
/// 01:80:C2:00:00:00, first byte lowest. The fifteen addresses after it never cross a bridge; this one,
/// spanning tree's, crosses a bridge that does not run the protocol itself.
const SPANNING_TREE: u64 = 0x00c2_8001;
const RESERVED_RANGE: u64 = 0x0f << 40;

type Cached<T> = Cache<Arc<ArcSwap<T>>, Arc<T>>;

/// Learns source addresses, forwards known unicast and floods the rest. Clones share one table.
#[derive(Clone)]
pub struct Bridge {
    table: Arc<Table>,
    slots: Cached<Slots>,
    /// The ports that floods go to.
    receivers: Cached<Vec<PortId>>,
    runs: Box<[Run; BATCH]>,
}

/// Consecutive frames with the same addresses and tag, which share one decision.
#[derive(Clone, Copy, Default)]
struct Run {
    frames: u64,
    source: (Key, usize),
    destination: (Key, usize),
    source_mac: u64,
    destination_mac: u64,
}

impl Bridge {
    pub fn new(addresses_per_port: usize) -> Self {
        let table = Arc::new(Table::new(addresses_per_port));
        Self {
            slots: Cache::new(table.current.clone()),
            table,
            receivers: Cache::new(Arc::default()),
            runs: Box::new([Run::default(); BATCH]),
        }
    }

    /// Every address that is known now, in no order.
    pub fn learned(&self, now: Tick) -> Vec<Learned> {
        self.table.rows(now.seconds())
    }

    /// Splits the frames into runs, and prefetches the slots that each run will need.
    #[inline]
    fn find_runs(&mut self, frames: Group<'_>) -> usize {
        let slots = self.slots.load();
        let (mut count, mut rest) = (0, frames);
        while let Some(start) = rest.first().map(Frame::start) {
            let before = rest.set();
            rest = rest.without_first();
            while rest.first().is_some_and(|frame| frame.start() == start) {
                rest = rest.without_first();
            }
            self.runs[count % BATCH] = Run::new(before ^ rest.set(), start, slots);
            count += 1;
        }
        count
    }

    fn flood(&mut self, frames: u64, from: PortId, to: &mut Routes) {
        let mut others = self.receivers.load().iter().filter(|&&port| port != from).peekable();
        if others.peek().is_none() {
            to.discard(frames, DropReason::NoDestination);
        }
        others.for_each(|&port| to.send(frames, port));
    }
}

impl Run {
    /// `start` has both addresses, the type and a tag's VLAN.
    #[inline(always)]
    fn new(frames: u64, start: u128, slots: &Slots) -> Self {
        let (destination_mac, source_mac) = (start as u64 & ADDRESS, (start >> 48) as u64 & ADDRESS);
        let (ether_type, tag) = (((start >> 96) as u16).swap_bytes(), ((start >> 112) as u16).swap_bytes());
        let vlan = if ether_type == CUSTOMER_TAG { tag & 0xfff } else { 0 };
        let [source, destination] = [source_mac, destination_mac].map(|mac| {
            let key = Key::new(mac, vlan);
            let hash = slots.hash(key);
            slots.prefetch(hash);
            (key, hash)
        });
        Self { frames, source, destination, source_mac, destination_mac }
    }

    #[inline(always)]
    fn refusal(&self) -> Option<DropReason> {
        if self.source_mac & 1 == 1 || self.source_mac == 0 {
            Some(DropReason::BadSource)
        } else if self.destination_mac & !RESERVED_RANGE == SPANNING_TREE && self.destination_mac != SPANNING_TREE {
            Some(DropReason::ReservedAddress)
        } else {
            None
        }
    }
}

impl Forward for Bridge {
    fn route(&mut self, from: PortId, frames: Group<'_>, now: Tick, to: &mut Routes) {
        let (now, count) = (now.seconds(), self.find_runs(frames));
        let mut slots = self.slots.load();
        let (mut writer, mut flooded) = (None, 0);
        for run in &self.runs[..count] {
            if let Some(reason) = run.refusal() {
                to.discard(run.frames, reason);
                continue;
            }
            if !slots.find(run.source.0, run.source.1).is_some_and(|slot| slot.refresh(from, now)) {
                writer.get_or_insert_with(|| self.table.writer()).learn(run.source.0, from, now);
                slots = self.slots.load();
            }
            // Multicast addresses are never learned, so they are never found.
            match slots.find(run.destination.0, run.destination.1).and_then(|slot| slot.port(now)) {
                Some(port) if port == from => to.discard(run.frames, DropReason::NoDestination),
                Some(port) => to.send(run.frames, port),
                None => flooded |= run.frames,
            }
        }
        drop(writer);
        if flooded != 0 {
            self.flood(flooded, from, to);
        }
    }

    fn fork(&self) -> Box<dyn Forward> {
        Box::new(self.clone())
    }

    fn set_delegate(&self, port: PortId, delegate: Option<Arc<dyn Delegate>>) {
        self.table.writer().set_delegate(port, delegate);
    }

    fn set_presence(&self, port: PortId, presence: Presence) {
        self.receivers.arc_swap().rcu(|receivers| {
            let others = receivers.iter().copied().filter(|&other| other != port);
            others.chain((presence == Presence::Receiving).then_some(port)).collect::<Vec<_>>()
        });
        if presence == Presence::Absent {
            self.table.writer().forget(port);
        }
    }
}
