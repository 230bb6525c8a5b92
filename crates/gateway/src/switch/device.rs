//! Starts a gateway's child, or takes one over.

use std::io;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use vuswitch_core::PortHandle;
use vuswitch_port_runtime::{ChildProcess, HostDevice, InheritedFds, Link, OpenError, Reaping, SavedFd};
use vuswitch_strategy_s2h::channel::Channel;

use super::child_socket::{GatewayChild, GatewayCommand};
use super::link::{GatewayLink, SavedGateway};
use super::queues::{self, SenderTrailers};
use super::state::Gateway;
use crate::protocol::ToGateway;

pub struct GatewayDevice {
    pub(super) gateway: Gateway,
    pub(super) command: GatewayCommand,
    pub(super) trailers: SenderTrailers,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum SavedNat {
    Gateway(SavedGateway),
    /// From the first release, whose NAT was a QEMU.
    Qemu {
        child: SavedQemu,
    },
}

#[derive(Deserialize)]
struct SavedQemu {
    pid: i32,
    lifeline: SavedFd,
}

impl HostDevice for GatewayDevice {
    fn open(&mut self, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        let channel = Channel::create()?;
        let child = GatewayChild::start(&self.command, &self.gateway, &channel, port.log())?;
        self.link(child, channel, port)
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        let saved = match serde_json::from_value(saved).map_err(io::Error::from)? {
            SavedNat::Gateway(saved) => saved,
            SavedNat::Qemu { child } => {
                drop(ChildProcess::resume(child.pid, child.lifeline, inherited, Reaping::InDrop)?);
                port.log().info(format_args!("the gateway takes the place of its QEMU, whose connections end"));
                return self.open(port);
            }
        };
        let mut state = self.gateway.state();
        state.leases = saved.leases.into_iter().collect();
        for (forward, socket) in saved.listeners {
            let forward = forward.parse().map_err(io::Error::other)?;
            state.listeners.insert(forward, Arc::new(inherited.claim(socket)?.into()));
        }
        self.gateway.publish_claims(&state);
        self.gateway.publish_listeners(&state);
        drop(state);

        let mut child = GatewayChild::of(ChildProcess::resume(saved.pid, saved.lifeline, inherited, Reaping::InDrop)?)?;
        child.reader.bytes = saved.bytes;
        let channel = Channel::resume(inherited.claim_all(saved.channel)?, saved.last_ticket)?;
        child.send(&ToGateway::Retire, &[])?;
        self.link(child, channel, port)
    }
}

impl GatewayDevice {
    fn link(&self, child: GatewayChild, channel: Arc<Channel>, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        let mut queues = port.connect();
        queues::start(&mut queues, &channel, self.trailers.clone());
        Ok(Box::new(GatewayLink::new(queues, self.gateway.clone(), child, channel, self.command.clone())?))
    }
}
