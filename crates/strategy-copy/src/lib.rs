//! The copy strategy: the switch maps each guest's memory, and copies a frame once, from the sender's
//! buffer to the receiver's.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

use std::io;
use std::os::unix::net::UnixStream;

use serde_json::Value;
use vuswitch_core::PortQueues;
use vuswitch_vhost_port::{Connection, FeatureOffer, InheritedFds, Link, Strategy};
use vuswitch_virtio_net::{Mover, Placement};

/// Serves a port's front ends in this process. With [`Copier`], it is the copy strategy.
pub struct InProcess<M> {
    pub offer: FeatureOffer,
    pub mover: M,
}

impl<M: Mover + Clone> Strategy for InProcess<M> {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(Connection::new(connection, queues, self.offer, self.mover.clone())))
    }

    fn resume(&mut self, saved: Value, inherited: &mut InheritedFds, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(Connection::resume(saved, inherited, queues, self.offer, self.mover.clone())?))
    }
}

/// Moves frames by copying them.
#[derive(Clone, Copy)]
pub struct Copier;

impl Mover for Copier {
    const ALLOWS_DIRECT_RECEIVE: bool = true;

    // Its own function, so that the loop has the registers to itself.
    #[inline(never)]
    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>) {
        for placement in placements {
            placement.copy();
        }
    }
}
