//! The remap strategy: a frame that has pages of a swap area to itself is delivered by exchanging
//! them for the receiver's, through `kvm-helper`. Every other frame is copied.
//!
//! An area is mapped like any other memory. That mapping always shows the guest's present pages, so
//! rings may lie in it. Touching it slows a page's next swap, though, so buffers are reached through
//! the helper's view, under a lease that keeps the page from changing hands meanwhile.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod area;
mod delivery;
mod lender;
mod mover;
mod tally;
mod uapi;
mod view;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde_json::Value;
use vuswitch_core::PortQueues;
use vuswitch_vhost_port::{Connection, FeatureOffer, InheritedFds, Link, Strategy};

use mover::Swapper;
pub use tally::Tally;

/// The shortest frame that is swapped, unless a port says otherwise.
pub const DEFAULT_SWAP_FROM: u16 = 1024;

const PAGE: usize = 4096;

/// Serves a port's front ends in this process.
pub struct RemapStrategy {
    pub offer: FeatureOffer,
    /// The shortest frame that reaches this port by a swap.
    pub swap_from: u16,
    /// Pages pass uncleared between ports that name the same one.
    pub tenant: Option<Arc<str>>,
    pub tally: Arc<Tally>,
}

impl Strategy for RemapStrategy {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        let swapper = Swapper::new(self, queues.log().clone());
        Ok(Box::new(Connection::new(connection, queues, self.offer, swapper)))
    }

    fn resume(&mut self, saved: Value, inherited: &mut InheritedFds, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        let swapper = Swapper::new(self, queues.log().clone());
        Ok(Box::new(Connection::resume(saved, inherited, queues, self.offer, swapper)?))
    }
}

pub fn is_helper_loaded() -> bool {
    view::Device::find().is_some()
}
