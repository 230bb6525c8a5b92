//! Gives a port its socket and its strategy. This is the one place that names all three.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use vuswitch_core::Port;
use vuswitch_strategy_copy::{Copier, InProcess};
use vuswitch_strategy_remap::{DEFAULT_SWAP_FROM, RemapStrategy, Tally};
use vuswitch_vhost_port::{Endpoint, Server, Strategy};

use crate::spec::{Attachment, SocketRole, StrategyName};

pub fn serve(port: &Port, attachment: &Attachment, tally: &Arc<Tally>) -> Result<Server> {
    Server::start(port.clone(), endpoint(attachment)?, strategy(attachment, tally)).context("cannot start its thread")
}

pub fn endpoint(attachment: &Attachment) -> Result<Endpoint> {
    let path = shortest_form(&attachment.path);
    Ok(match attachment.role {
        SocketRole::Listen => Endpoint::listen(path, attachment.group)?,
        SocketRole::Connect => Endpoint::connect(path)?,
    })
}

pub fn strategy(attachment: &Attachment, tally: &Arc<Tally>) -> Box<dyn Strategy> {
    let offer = attachment.offer;
    match attachment.strategy {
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

/// A socket's path is limited in length, and the daemon never leaves its working directory.
pub fn shortest_form(path: &Path) -> &Path {
    let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
    here.and_then(|here| path.strip_prefix(here).ok()).unwrap_or(path)
}
