//! Setters that run as children of the switch.
//!
//! A child starts with its first guest and ends with its last, so one that was broken into never sees
//! a later guest of the port. One that died is replaced when a front end connects again.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use vuswitch_port_runtime::{ChildProcess, FdExporter, InheritedFds, Reaping, lock};

use super::saved::SavedSlot;
use super::tenancy::Tenancy;
use crate::protocol::{Serve, send};

/// Starts setters, and knows each tenant's. Clones are the same.
#[derive(Clone)]
pub struct SetterLauncher {
    command: Arc<dyn Fn(bool) -> Command + Send + Sync>,
    tenants: Arc<Mutex<HashMap<String, Weak<SetterProcess>>>>,
}

/// A guest's place in a child.
pub(super) struct ChildSlot {
    pub process: Arc<SetterProcess>,
    pub number: u32,
}

pub(super) struct SetterProcess {
    pub child: ChildProcess,
    next_number: AtomicU32,
    pub tenancy: Option<Arc<Tenancy>>,
}

impl SetterLauncher {
    /// `command` must run [`crate::setter::run_child`], with the argument that it is given.
    pub fn new(command: impl Fn(bool) -> Command + Send + Sync + 'static) -> Self {
        Self { command: Arc::new(command), tenants: Arc::default() }
    }

    /// Gives a connection away unread, and returns the socket of its session.
    pub(super) fn serve(
        &self,
        connection: UnixStream,
        tenant: Option<&str>,
        is_real_time: bool,
    ) -> io::Result<(UnixStream, ChildSlot)> {
        let (ours, theirs) = UnixStream::pair()?;
        let slot = |process: Arc<SetterProcess>| {
            let number = process.next_number.fetch_add(1, Relaxed);
            send(&process.child.lifeline, &Serve { number }, &[theirs.as_fd(), connection.as_fd()])?;
            Ok::<_, io::Error>(ChildSlot { process, number })
        };
        let Some(tenant) = tenant else { return Ok((ours, slot(self.start(None, is_real_time)?)?)) };
        let mut tenants = lock(&self.tenants);
        tenants.retain(|_, process| process.strong_count() > 0);
        let slot = match tenants.get(tenant).and_then(Weak::upgrade).map(slot) {
            Some(Ok(slot)) => slot,
            _ => slot(self.start(Some(Arc::default()), is_real_time)?)?,
        };
        tenants.insert(tenant.to_owned(), Arc::downgrade(&slot.process));
        Ok((ours, slot))
    }

    /// Finds a guest's place again after an upgrade. The ports of a tenant name the same process.
    pub(super) fn resume(
        &self,
        saved: SavedSlot,
        tenant: Option<&str>,
        inherited: &mut InheritedFds,
    ) -> io::Result<ChildSlot> {
        let mut tenants = lock(&self.tenants);
        let process =
            match tenant.and_then(|tenant| tenants.get(tenant)?.upgrade()).filter(|it| it.child.pid() == saved.pid) {
                Some(process) => process,
                None => Arc::new(SetterProcess {
                    child: ChildProcess::resume(saved.pid, saved.socket, inherited, Reaping::InBackground)?,
                    next_number: saved.next_number.into(),
                    tenancy: saved.epoch.map(|epoch| Arc::new(Tenancy::after(epoch))),
                }),
            };
        tenants.extend(tenant.map(|tenant| (tenant.to_owned(), Arc::downgrade(&process))));
        Ok(ChildSlot { process, number: saved.number })
    }

    fn start(&self, tenancy: Option<Arc<Tenancy>>, is_real_time: bool) -> io::Result<Arc<SetterProcess>> {
        let mut command = (self.command)(is_real_time);
        // It gets no way to write to the switch's log.
        command.stderr(Stdio::null());
        let child = ChildProcess::spawn(command, "VUSWITCH_IO_URING", Reaping::InBackground).map_err(|error| {
            io::Error::other(format!("cannot start its setter: {error}; check `ulimit -u`, and that /proc is mounted"))
        })?;
        Ok(Arc::new(SetterProcess { child, next_number: AtomicU32::new(0), tenancy }))
    }
}

impl ChildSlot {
    pub fn save(&self, exporter: &mut FdExporter) -> SavedSlot {
        let SetterProcess { child, next_number, tenancy } = &*self.process;
        let (pid, socket) = child.save(exporter);
        let epoch = tenancy.as_ref().map(|tenancy| tenancy.epoch());
        SavedSlot { pid, socket, number: self.number, next_number: next_number.load(Relaxed), epoch }
    }
}
