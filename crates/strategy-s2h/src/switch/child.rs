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

use vuswitch_port_runtime::{ChildProcess, FdExporter, InheritedFds, Reaping};

use super::saved::SavedSeat;
use super::tenancy::Tenancy;
use crate::lock;
use crate::protocol::{Serve, send};

/// Starts setters, and knows each tenant's. Clones are the same.
#[derive(Clone)]
pub struct SetterLauncher {
    command: fn(bool) -> Command,
    tenants: Arc<Mutex<HashMap<String, Weak<Process>>>>,
}

/// A guest's place in a child.
pub(super) struct Seat {
    pub process: Arc<Process>,
    pub number: u32,
}

pub(super) struct Process {
    pub child: ChildProcess,
    next_number: AtomicU32,
    pub tenancy: Option<Arc<Tenancy>>,
}

impl SetterLauncher {
    /// `command` must run [`crate::setter::run_child`], with the argument that it is given.
    pub fn new(command: fn(bool) -> Command) -> Self {
        Self { command, tenants: Arc::default() }
    }

    /// Gives a connection away unread, and returns the socket of its session.
    pub(super) fn serve(
        &self,
        connection: UnixStream,
        tenant: Option<&str>,
        is_real_time: bool,
    ) -> io::Result<(UnixStream, Seat)> {
        let (ours, theirs) = UnixStream::pair()?;
        let seat = |process: Arc<Process>| {
            let number = process.next_number.fetch_add(1, Relaxed);
            send(&process.child.lifeline, &Serve { number }, &[theirs.as_fd(), connection.as_fd()])?;
            Ok::<_, io::Error>(Seat { process, number })
        };
        let Some(tenant) = tenant else { return Ok((ours, seat(self.start(None, is_real_time)?)?)) };
        let mut tenants = lock(&self.tenants);
        tenants.retain(|_, process| process.strong_count() > 0);
        let seat = match tenants.get(tenant).and_then(Weak::upgrade).map(seat) {
            Some(Ok(seat)) => seat,
            _ => seat(self.start(Some(Arc::default()), is_real_time)?)?,
        };
        tenants.insert(tenant.to_owned(), Arc::downgrade(&seat.process));
        Ok((ours, seat))
    }

    /// Finds a guest's place again after an upgrade. The ports of a tenant name the same process.
    pub(super) fn resume(
        &self,
        saved: SavedSeat,
        tenant: Option<&str>,
        inherited: &mut InheritedFds,
    ) -> io::Result<Seat> {
        let mut tenants = lock(&self.tenants);
        let process =
            match tenant.and_then(|tenant| tenants.get(tenant)?.upgrade()).filter(|it| it.child.pid() == saved.pid) {
                Some(process) => process,
                None => Arc::new(Process {
                    child: ChildProcess::resume(saved.pid, saved.socket, inherited, Reaping::InBackground)?,
                    next_number: saved.next_number.into(),
                    tenancy: saved.epoch.map(|epoch| Arc::new(Tenancy::after(epoch))),
                }),
            };
        tenants.extend(tenant.map(|tenant| (tenant.to_owned(), Arc::downgrade(&process))));
        Ok(Seat { process, number: saved.number })
    }

    fn start(&self, tenancy: Option<Arc<Tenancy>>, is_real_time: bool) -> io::Result<Arc<Process>> {
        let mut command = (self.command)(is_real_time);
        // It gets no way to write to the switch's log.
        command.stderr(Stdio::null());
        let child = ChildProcess::spawn(command, "VUSWITCH_IO_URING", Reaping::InBackground).map_err(|error| {
            io::Error::other(format!("cannot start its setter: {error}; check `ulimit -u`, and that /proc is mounted"))
        })?;
        Ok(Arc::new(Process { child, next_number: AtomicU32::new(0), tenancy }))
    }
}

impl Seat {
    pub fn save(&self, exporter: &mut FdExporter) -> SavedSeat {
        let Process { child, next_number, tenancy } = &*self.process;
        let (pid, socket) = child.save(exporter);
        let epoch = tenancy.as_ref().map(|tenancy| tenancy.epoch());
        SavedSeat { pid, socket, number: self.number, next_number: next_number.load(Relaxed), epoch }
    }
}
