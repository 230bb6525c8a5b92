//! A transmit queue whose frames are read through the view, and lent to their receiver.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use vuswitch_core::offload::{Offload, Offloads};
use vuswitch_core::{
    Batch, Fault, Interrupts, MAX_FRAME, Notifications, ScatterWriter, SharedBytes, SharedBytesMut, Source,
};

use crate::area::Leases;

/// A guest with an area, as one of its queues sees it.
pub struct Party {
    pub leases: Leases,
    pub tenant: Option<Arc<str>>,
    pub is_migrating: bool,
}

pub struct Lender {
    pub source: Box<dyn Source>,
    pub party: Party,
}

impl Source for Lender {
    fn requests(&self) -> Offloads {
        self.source.requests()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        let Self { source, party } = self;
        let outcome = source.take(into);
        if !into.is_empty() {
            let mut for_headers = Leases::new(party.leases.window.clone());
            into.relocate(
                |header| read_header(header, &mut for_headers),
                |span, spans| {
                    // An oversize frame is dropped, and must not cost a lease for each of its pages.
                    if span.len() > MAX_FRAME || !party.leases.take(span, |room| spans.push(room.as_readable())) {
                        spans.push(span);
                    }
                },
            );
            into.lend(party);
        }
        outcome
    }

    fn give_back(&mut self) {
        self.party.leases.clear();
        self.source.give_back();
    }
}

/// Its lease ends at once, because a second one on the frame's page would forbid the swap.
fn read_header(header: SharedBytes<'_>, leases: &mut Leases) -> Offload {
    let mut bytes = [0; Offload::LEN];
    let rooms = [SharedBytesMut::from(&mut bytes[..])];
    let mut copy = ScatterWriter::new(&rooms);
    if !leases.take(header, |room| copy.write(room.as_readable())) {
        copy.write(header);
    }
    leases.clear();
    Offload::read(bytes[..].into())
}

impl Notifications for Lender {
    fn kick(&self) -> Arc<OwnedFd> {
        self.source.kick()
    }

    fn arm(&mut self) -> bool {
        self.source.arm()
    }

    fn disarm(&mut self) {
        self.source.disarm();
    }

    fn notify(&mut self, interrupts: &mut Interrupts) {
        self.source.notify(interrupts);
    }
}
