//! The switch's side: it finds each connection a setter, and runs a channel as that port's queues.

mod child;
mod link;
mod remote;
mod saved;
mod tenancy;

use std::io;
use std::os::unix::net::UnixStream;

use serde_json::Value;
use vuswitch_core::PortQueues;
use vuswitch_port_runtime::{InheritedFds, Link, check_descriptor_reserve};
use vuswitch_vhost_port::{FeatureOffer, GuestMapper};

pub use child::SetterLauncher;
use link::SetterLink;
use saved::SavedLink;

/// A setter maps the guest. This says where it runs.
#[derive(Clone)]
pub enum InSetter {
    /// In a child of this process, which gets each connection. Ports of one tenant share it.
    Child { launcher: SetterLauncher, tenant: Option<String>, is_real_time: bool },
    /// Elsewhere: what connects to the port is the setter.
    External,
}

impl GuestMapper for InSetter {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues, offer: FeatureOffer) -> io::Result<Box<dyn Link>> {
        check_descriptor_reserve().map_err(io::Error::other)?;
        let (socket, slot) = match &*self {
            Self::External => (connection, None),
            Self::Child { launcher, tenant, is_real_time } => {
                let (socket, slot) = launcher.serve(connection, tenant.as_deref(), *is_real_time)?;
                (socket, Some(slot))
            }
        };
        Ok(Box::new(SetterLink::open(socket, queues, offer, slot).map_err(io::Error::other)?))
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        queues: PortQueues,
        _: FeatureOffer,
    ) -> io::Result<Box<dyn Link>> {
        let mut saved: SavedLink = serde_json::from_value(saved)?;
        let slot = match (&*self, saved.slot.take()) {
            (Self::Child { launcher, tenant, .. }, Some(slot)) => {
                Some(launcher.resume(slot, tenant.as_deref(), inherited)?)
            }
            _ => None,
        };
        Ok(Box::new(SetterLink::resume(saved, inherited, queues, slot)?))
    }
}
