//! Gives a port its socket and its strategy, or its device. This is the one place that names them all.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use vuswitch_core::PortHandle;
use vuswitch_host_ports::{REFUSED, StreamStrategy, TapDevice};
use vuswitch_strategy_copy::{Copier, InProcess};
use vuswitch_strategy_remap::{DEFAULT_SWAP_FROM, RemapStrategy, Tally};
use vuswitch_vhost_port::{Endpoint, HostDevice, InheritedFds, PortServer, SavedServer, Strategy};

use super::ports::PATIENCE;
use crate::keys::{Attachment, Kind, SocketRole, StrategyName};

pub fn serve(port: &PortHandle, attachment: &Attachment, tally: &Arc<Tally>) -> Result<PortServer> {
    let server = match device(attachment) {
        Some(device) => PortServer::open(port.clone(), device),
        None => PortServer::start(port.clone(), endpoint(attachment)?, strategy(attachment, tally)),
    };
    let server = server.context("cannot start its thread")?;
    // After any other failure the port waits for its device, so that the switch's other ports can run.
    if let Some(refusal) = server.first_failure().filter(|error| error.kind() == REFUSED).map(ToString::to_string) {
        server.stop(PATIENCE);
        bail!(refusal);
    }
    Ok(server)
}

/// Takes a port over after an upgrade.
pub fn resume(
    port: &PortHandle,
    attachment: &Attachment,
    tally: &Arc<Tally>,
    saved: SavedServer,
    inherited: &mut InheritedFds,
) -> Result<PortServer> {
    let (port, path) = (port.clone(), attachment.socket_path());
    Ok(match device(attachment) {
        Some(device) => PortServer::reopen(port, device, saved, inherited)?,
        None => PortServer::resume(port, path, strategy(attachment, tally), saved, inherited)?,
    })
}

fn device(attachment: &Attachment) -> Option<Box<dyn HostDevice>> {
    match attachment.kind.clone() {
        Kind::VhostUser | Kind::Stream => None,
        Kind::Tap { name, queues } => Some(Box::new(TapDevice::new(name, queues))),
        Kind::Xdp(xdp) => Some(Box::new(xdp)),
        Kind::Nat(nat) => Some(Box::new(nat)),
    }
}

pub fn endpoint(attachment: &Attachment) -> Result<Endpoint> {
    let path = attachment.socket_path();
    Ok(match attachment.role {
        SocketRole::Listen => Endpoint::listen(path, attachment.group)?,
        SocketRole::Connect => Endpoint::connect(path)?,
    })
}

fn strategy(attachment: &Attachment, tally: &Arc<Tally>) -> Box<dyn Strategy> {
    let offer = attachment.offer;
    match attachment.strategy {
        _ if attachment.kind == Kind::Stream => Box::new(StreamStrategy),
        StrategyName::Copy => Box::new(InProcess { offer, mover: Copier }),
        StrategyName::Remap => Box::new(RemapStrategy {
            offer,
            swap_from: attachment.swap_from.unwrap_or(DEFAULT_SWAP_FROM),
            tenant: attachment.tenant.as_deref().map(Arc::from),
            tally: tally.clone(),
        }),
        StrategyName::S2h => Box::new(crate::setter::strategy(attachment)),
        StrategyName::Custom(custom) => Box::new(InProcess { offer, mover: custom.mover() }),
    }
}
