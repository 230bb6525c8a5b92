//! A strategy's first question: who maps the guest?

use std::io;
use std::os::unix::net::UnixStream;

use serde_json::Value;
use vuswitch_core::PortQueues;
use vuswitch_port_runtime::{InheritedFds, Link, SocketProtocol};
use vuswitch_virtio_net::ByteMover;

use crate::connection::VhostConnection;
use crate::nic::VhostNic;
use crate::offer::FeatureOffer;

/// Who maps a guest's memory, and so answers its front end: this process, or a setter.
pub trait GuestMapper: Send {
    /// Takes a front end's connection, of which nothing has been read.
    fn attach(&mut self, connection: UnixStream, queues: PortQueues, offer: FeatureOffer) -> io::Result<Box<dyn Link>>;

    /// Takes over a connection after an upgrade, from what [`Link::save`] returned.
    fn resume(&mut self, _: Value, _: &mut InheritedFds, _: PortQueues, _: FeatureOffer) -> io::Result<Box<dyn Link>>;
}

/// This process maps the guest, and each connection gets a clone of the mover.
pub struct InProcess<M>(pub M);

impl<M: ByteMover + Clone> GuestMapper for InProcess<M> {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues, offer: FeatureOffer) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(VhostConnection::new(connection, VhostNic::new(queues, offer, self.0.clone()))))
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        queues: PortQueues,
        offer: FeatureOffer,
    ) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(VhostConnection::resume(saved, inherited, VhostNic::new(queues, offer, self.0.clone()))?))
    }
}

/// The protocol of a vhost-user port: what it offers, under which strategy.
pub struct VhostUser {
    pub offer: FeatureOffer,
    pub mapper: Box<dyn GuestMapper>,
}

impl SocketProtocol for VhostUser {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        self.mapper.attach(connection, queues, self.offer)
    }

    fn resume(&mut self, saved: Value, inherited: &mut InheritedFds, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        self.mapper.resume(saved, inherited, queues, self.offer)
    }
}
