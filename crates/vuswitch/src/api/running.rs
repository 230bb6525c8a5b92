//! A port that runs, which any thread may look at.

use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use vuswitch_core::{PortHandle, PortReport};
use vuswitch_port_runtime::{PortServer, lock};

use super::recent::RecentDrops;

/// How long a command waits for a port's thread, which a hostile front end can hold up.
pub const PATIENCE: Duration = Duration::from_secs(2);

pub struct RunningPort {
    pub handle: PortHandle,
    /// `None` while it is unplugged, and for a port of this process.
    pub server: Mutex<Option<PortServer>>,
    pub recent: Mutex<RecentDrops>,
}

impl RunningPort {
    pub fn new(handle: PortHandle) -> Arc<Self> {
        Arc::new(Self { handle, server: Mutex::default(), recent: Mutex::default() })
    }
}

/// Lets any number of threads ask the ports' setters for their counters, but none while an upgrade saves the ports.
#[derive(Clone, Default)]
pub struct ReportLock(pub Arc<RwLock<()>>);

impl ReportLock {
    /// Setters that are slow to answer share one wait.
    pub fn reports<'p>(&self, ports: impl Iterator<Item = &'p Arc<RunningPort>> + Clone) -> Vec<PortReport> {
        let _shared = self.0.read();
        PortHandle::reports(ports.map(|port| &port.handle))
    }

    pub fn mark_drops(&self, ports: &[Arc<RunningPort>], mark: fn(&mut RecentDrops, &PortReport)) {
        for (port, report) in ports.iter().zip(self.reports(ports.iter())) {
            mark(&mut lock(&port.recent), &report);
        }
    }
}
