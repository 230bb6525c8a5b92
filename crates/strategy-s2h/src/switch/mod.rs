//! The switch's side: it finds each connection a setter, and runs a channel as that port's queues.

mod child;
mod link;
mod reaper;
mod saved;
mod session;
mod tenancy;

use std::io;
use std::os::unix::net::UnixStream;

use serde_json::Value;
use vuswitch_core::PortQueues;
use vuswitch_vhost_port::{FeatureOffer, InheritedFds, Link, Strategy, check_descriptor_reserve};

pub use child::Children;
use link::SetterLink;
pub use reaper::{dying_setters, reap_setter};
use saved::SavedLink;

/// Where a port's setter runs.
#[derive(Clone)]
pub enum Home {
    /// In a child of this process, which gets each connection. Ports of one tenant share it.
    Child { children: Children, tenant: Option<String>, is_real_time: bool },
    /// Elsewhere: what connects to the port is the setter.
    External,
}

pub struct S2hStrategy {
    pub offer: FeatureOffer,
    pub home: Home,
}

impl Strategy for S2hStrategy {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        check_descriptor_reserve().map_err(io::Error::other)?;
        let (socket, seat) = match &self.home {
            Home::External => (connection, None),
            Home::Child { children, tenant, is_real_time } => {
                let (socket, seat) = children.serve(connection, tenant.as_deref(), *is_real_time)?;
                (socket, Some(seat))
            }
        };
        Ok(Box::new(SetterLink::open(socket, queues, self.offer, seat).map_err(io::Error::other)?))
    }

    fn resume(&mut self, saved: Value, inherited: &mut InheritedFds, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        let mut saved: SavedLink = serde_json::from_value(saved)?;
        let seat = match (&self.home, saved.seat.take()) {
            (Home::Child { children, tenant, .. }, Some(seat)) => {
                Some(children.resume(seat, tenant.as_deref(), inherited)?)
            }
            _ => None,
        };
        Ok(Box::new(SetterLink::resume(saved, inherited, queues, seat)?))
    }
}
