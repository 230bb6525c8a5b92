//! The seams for a port that is split over two switches: one beside its guest, and one that forwards.

use std::time::Instant;

use crate::{PortReport, PortSettings};

/// The far half of a port, as the forwarding switch sees it.
pub trait RemoteHalf: Send + Sync {
    /// Asks for what `amend` needs.
    fn query(&self);

    /// Waits for the answers to all queries, though only for a limited time after `asked`.
    fn await_answers(&self, asked: Instant);

    /// Turns a report of this half into one of the whole port.
    fn amend(&self, report: &mut PortReport);

    /// Asks it to apply the settings, which it answers as it does a query.
    fn configure(&self, settings: PortSettings);
}

/// Sees what a connection does with its queues, in the switch beside the guest.
pub trait QueueObserver: Send {
    /// Whether a source may have frames that it does not show.
    fn is_holding_back(&self) -> bool;

    /// A queue started or stopped, or the front end named an MTU. The front end waits meanwhile.
    fn changed(&self, announced_mtu: Option<u16>);
}
