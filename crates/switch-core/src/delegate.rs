//! The seams for a port that is split over two switches: one beside its guest, and one that forwards.

use std::sync::Arc;
use std::time::Instant;

use crate::{FrameGroup, PortReport, PortSettings, Routes, Source, Tick};

/// The far half of a port, as the forwarding switch sees it.
pub trait RemoteHalf: Send + Sync {
    /// Asks for what `amend` needs.
    fn query(&self);

    /// Waits for the answers to all queries, though only for a limited time after `asked`.
    fn await_answers(&self, asked: Instant);

    /// Turns a report of this half into one of the whole port.
    fn amend(&self, report: &mut PortReport);

    /// Returns once the settings are in force, or the far half has had its chance.
    fn configure(&self, settings: PortSettings);

    /// Frames to or from the port may go elsewhere from now on. Workers call this, so it must not wait.
    fn revoke_routes(&self);
}

/// Learns where a source's frames go, in order to cache the decisions.
pub trait RouteWatcher: Send + Sync {
    fn routed(&self, frames: FrameGroup<'_>, routes: &Routes, now: Tick);
}

/// Sees what a connection does with its queues, in the switch beside the guest.
pub trait QueueObserver: Send {
    /// The source to run in place of this one.
    fn wrap(&self, source: Box<dyn Source>) -> Box<dyn Source>;

    /// Whether a wrapped source may have frames that it does not show.
    fn is_holding_back(&self) -> bool;

    /// A queue started or stopped, or the front end named an MTU. The front end waits meanwhile.
    fn changed(&self, announced_mtu: Option<u16>);
}

/// Takes a port's log lines, each with whether it is a warning. Workers call it, so it must not wait.
pub type LogOutlet = Arc<dyn Fn(bool, &str) + Send + Sync>;
