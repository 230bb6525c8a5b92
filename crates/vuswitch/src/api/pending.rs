//! The part of a change that others can delay.

use std::sync::Arc;
use std::time::Instant;

use vuswitch_core::{PortLog, Unconfirmed};
use vuswitch_gateway::Gateway;
use vuswitch_port_runtime::PortServer;

use super::error::Error;
use super::recent::RecentDrops;
use super::running::{PATIENCE, ReportLock, RunningPort};

/// A change that is in force in this process, while setters and front ends may not have followed it yet.
#[derive(Default)]
#[must_use = "it has the ports that could not start"]
pub struct PendingChange {
    pub(super) failures: Vec<Error>,
    pub(super) added: Vec<String>,
    pub(super) changed: Vec<String>,
    pub(super) unconfirmed: Vec<Unconfirmed>,
    pub(super) gateways: Vec<Gateway>,
    pub(super) disconnecting: Vec<(PortLog, PortServer)>,
    /// The ports whose earlier drops are no longer news.
    pub(super) reconfigured: Vec<Arc<RunningPort>>,
    pub(super) report_lock: ReportLock,
}

impl PendingChange {
    /// Why ports could not start. The switch does not have those.
    pub fn failures(&self) -> &[Error] {
        &self.failures
    }

    /// The same, for a caller that need not wait.
    pub fn into_failures(self) -> Vec<Error> {
        self.failures
    }

    /// The names of the ports that are new.
    pub fn added(&self) -> &[String] {
        &self.added
    }

    /// The names of the ports whose keys have changed.
    pub fn changed(&self) -> &[String] {
        &self.changed
    }

    /// Waits, for a few seconds at most, until setters and gateways have confirmed the change and stopped ports have let go of
    /// their guests. It holds up no other call on the switch.
    pub fn wait(self) {
        for unconfirmed in self.unconfirmed {
            unconfirmed.wait();
        }
        let start = Instant::now();
        for gateway in self.gateways {
            gateway.await_confirmation(PATIENCE.saturating_sub(start.elapsed()));
        }
        for (log, server) in self.disconnecting {
            if !server.stop(PATIENCE.saturating_sub(start.elapsed())) {
                log.warn(format_args!("its front end delays the disconnection, which goes on in the background"));
            }
        }
        self.report_lock.mark_drops(&self.reconfigured, RecentDrops::start_over);
    }
}

crate::library::opaque_debug!(PendingChange);
