//! A transmit queue whose frames are read through the view, and lent to their receiver.

use std::sync::Arc;

use vuswitch_core::offload::Offload;
use vuswitch_core::{Batch, Fault, MAX_FRAME, ScatterWriter, SharedBytes, SharedBytesMut, Source};
use vuswitch_virtio_net::SourceHook;

use crate::area::Leases;

/// A guest with an area, as one of its queues sees it.
pub struct RemapGuest {
    pub leases: Leases,
    pub tenant: Option<Arc<str>>,
    pub is_migrating: bool,
}

pub struct LeasingHook {
    pub sender: RemapGuest,
    /// Each ends at once, because a second lease on the frame's page would forbid the swap.
    pub header_leases: Leases,
}

impl SourceHook for LeasingHook {
    fn take<'m>(&'m mut self, source: &'m mut dyn Source, into: &mut Batch<'m>) -> Result<(), Fault> {
        let outcome = source.take(into);
        if into.is_empty() {
            return outcome;
        }
        // All leases are taken first, because their pages borrow from them.
        let mut taken = Vec::new();
        into.relocate(
            |header| read_header(header, &mut self.header_leases),
            |bytes, pieces| {
                // An oversize frame is dropped, and must not cost a lease for each of its pages.
                taken.push(if bytes.len() > MAX_FRAME { None } else { self.sender.leases.take(bytes) });
                pieces.push(bytes);
            },
        );
        let leases = &self.sender.leases;
        let mut taken = taken.into_iter();
        into.relocate(Offload::read, |bytes, pieces| match taken.next().flatten() {
            Some(taken) => pieces.extend(taken.map(|lease| leases.bytes(lease).as_readable())),
            None => pieces.push(bytes),
        });
        into.lend(&self.sender);
        outcome
    }

    fn before_give_back(&mut self) {
        self.sender.leases.clear();
    }
}

fn read_header(header: SharedBytes<'_>, leases: &mut Leases) -> Offload {
    let mut bytes = [0; Offload::LEN];
    let destination = [SharedBytesMut::from(&mut bytes[..])];
    let mut copy = ScatterWriter::new(&destination);
    match leases.take(header) {
        Some(taken) => taken.for_each(|lease| copy.write(leases.bytes(lease).as_readable())),
        None => copy.write(header),
    }
    leases.clear();
    Offload::read(bytes[..].into())
}
