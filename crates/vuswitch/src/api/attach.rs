//! Gives a port its socket and its strategy, or its device. This is the one place that names them all.

use anyhow::{Context, Result, bail};
use vuswitch_core::PortHandle;
use vuswitch_host_ports::{StreamProtocol, TapDevice};
use vuswitch_port_runtime::{Endpoint, HostDevice, InheritedFds, OpenError, PortServer, SavedServer, SocketProtocol};
use vuswitch_strategy_remap::DEFAULT_SWAP_FROM;
use vuswitch_vhost_port::{InProcess, VhostUser};

use super::ports::PATIENCE;
use crate::keys::{Attachment, Kind, SocketRole, StrategyName};

pub fn serve(port: &PortHandle, attachment: &Attachment) -> Result<PortServer> {
    let server = match device(attachment) {
        Some(device) => PortServer::open(port.clone(), device),
        None => PortServer::start(port.clone(), endpoint(attachment)?, protocol(port, attachment)),
    };
    let server = server.context("cannot start its thread")?;
    // After any other failure the port waits for its device, so that the switch's other ports can run.
    if let Some(refusal) =
        server.first_failure().filter(|error| matches!(error, OpenError::Refused(_))).map(ToString::to_string)
    {
        server.stop(PATIENCE);
        bail!(refusal);
    }
    Ok(server)
}

/// Takes a port over after an upgrade.
pub fn resume(
    port: &PortHandle,
    attachment: &Attachment,
    saved: SavedServer,
    inherited: &mut InheritedFds,
) -> Result<PortServer> {
    let path = attachment.socket_path();
    Ok(match device(attachment) {
        Some(device) => PortServer::reopen(port.clone(), device, saved, inherited)?,
        None => PortServer::resume(port.clone(), path, protocol(port, attachment), saved, inherited)?,
    })
}

fn device(attachment: &Attachment) -> Option<Box<dyn HostDevice>> {
    match attachment.kind.clone() {
        Kind::VhostUser | Kind::Stream | Kind::InProcess => None,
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

fn protocol(port: &PortHandle, attachment: &Attachment) -> Box<dyn SocketProtocol> {
    if attachment.kind == Kind::Stream {
        return Box::new(StreamProtocol);
    }
    let mapper = match attachment.strategy {
        StrategyName::Copy => vuswitch_strategy_copy::strategy(),
        StrategyName::Remap => {
            let swap_from = attachment.swap_from.unwrap_or(DEFAULT_SWAP_FROM);
            vuswitch_strategy_remap::strategy(port, swap_from, attachment.tenant.as_deref())
        }
        StrategyName::S2h => crate::setter::strategy(attachment),
        StrategyName::Custom(_) => Box::new(InProcess(crate::custom::Custom::get().expect("it was named").mover())),
    };
    Box::new(VhostUser { offer: attachment.offer, mapper })
}
