//! Starts a gateway's child, or takes one over.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use vuswitch_core::PortHandle;
use vuswitch_port_runtime::{ChildProcess, HostDevice, InheritedFds, Link, OpenError, Reaping, SavedFd};
use vuswitch_strategy_s2h::channel::Channel;
use vuswitch_strategy_s2h::protocol::plain;

use super::child_socket::{GatewayChild, GatewayCommand};
use super::link::{GatewayLink, SavedGateway};
use super::queues::SenderTrailers;
use super::state::Gateway;
use crate::protocol::{FromGateway, ToGateway};

/// A child may be slow to start on a busy host.
const START_PATIENCE: Duration = Duration::from_secs(20);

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
        let mut child = GatewayChild::spawn(&self.command)?;
        let mut state = self.gateway.state();
        // The link reports a forward that is busy, and tries it again.
        let _ = self.gateway.bind_forwards(&mut state);
        let start = ToGateway::Start { setup: state.setup(), leases: state.leases.iter().cloned().collect() };
        state.removed_ports.clear();
        drop(state);
        let answer = child
            .send(&start, &channel.descriptors())
            .and_then(|()| child.receive(Some(Instant::now() + START_PATIENCE)));
        let cause = match answer {
            Ok(Some(FromGateway::Ready { gaps })) => {
                gaps.iter().for_each(|gap| port.log().alert(format_args!("{}", plain(gap))));
                return Ok(Box::new(GatewayLink::new(
                    port.connect(),
                    self.gateway.clone(),
                    child,
                    channel,
                    self.trailers.clone(),
                )?));
            }
            Ok(Some(FromGateway::Failed { cause })) => plain(&cause),
            _ => "it did not answer; see that its program is this version of vuswitch".to_owned(),
        };
        Err(io::Error::other(format!("its gateway did not start: {cause}")).into())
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
                return Err(OpenError::Absent(
                    "the gateway takes the place of its QEMU, whose connections end".to_owned(),
                ));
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
        Ok(Box::new(GatewayLink::new(port.connect(), self.gateway.clone(), child, channel, self.trailers.clone())?))
    }
}
