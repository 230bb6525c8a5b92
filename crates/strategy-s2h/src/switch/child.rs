//! Setters that run as children of the switch.
//!
//! A child starts with its first guest and ends with its last, so one that was broken into never sees
//! a later guest of the port. One that died is replaced when a front end connects again.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use rustix::process::{Pid, Signal, kill_process};
use vuswitch_port_runtime::{FdExporter, InheritedFds};
use vuswitch_sandbox::spawn_deaf_to_sighup;

use super::reaper::reap_setter;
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
    /// Not waited for until this is dropped, so the id stays its own.
    pub pid: Pid,
    socket: UnixStream,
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
            send(&process.socket, &Serve { number }, &[theirs.as_fd(), connection.as_fd()])?;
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
        let pid = Pid::from_raw(saved.pid.max(0)).ok_or(io::ErrorKind::InvalidData)?;
        let mut tenants = lock(&self.tenants);
        let process = match tenant.and_then(|tenant| tenants.get(tenant)?.upgrade()).filter(|it| it.pid == pid) {
            Some(process) => process,
            None => Arc::new(Process {
                socket: inherited.claim(saved.socket)?.into(),
                pid,
                next_number: saved.next_number.into(),
                tenancy: saved.epoch.map(|epoch| Arc::new(Tenancy::after(epoch))),
            }),
        };
        tenants.extend(tenant.map(|tenant| (tenant.to_owned(), Arc::downgrade(&process))));
        Ok(Seat { process, number: saved.number })
    }

    fn start(&self, tenancy: Option<Arc<Tenancy>>, is_real_time: bool) -> io::Result<Arc<Process>> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = (self.command)(is_real_time);
        // It gets no way to write to the switch's log, and none of the secrets that an environment may hold.
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "VUSWITCH_IO_URING"));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let child = spawn_deaf_to_sighup(&mut command).map_err(|error| {
            io::Error::other(format!("cannot start its setter: {error}; check `ulimit -u`, and that /proc is mounted"))
        })?;
        Ok(Arc::new(Process { pid: Pid::from_child(&child), socket, next_number: AtomicU32::new(0), tenancy }))
    }
}

impl Seat {
    pub fn save(&self, exporter: &mut FdExporter) -> SavedSeat {
        let Process { pid, socket, next_number, tenancy } = &*self.process;
        let (pid, next_number, epoch) =
            (pid.as_raw_pid(), next_number.load(Relaxed), tenancy.as_ref().map(|it| it.epoch()));
        SavedSeat { pid, socket: exporter.keep(socket), number: self.number, next_number, epoch }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process(self.pid, Signal::KILL);
        reap_setter(self.pid.as_raw_pid());
    }
}
