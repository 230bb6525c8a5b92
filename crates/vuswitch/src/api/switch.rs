//! A switch in this process.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::Path;
use std::time::Duration;

use vuswitch_core::bridge::{Bridge, DEFAULT_ADDRESSES_PER_PORT};
use vuswitch_core::{PolledWorker, PortSettings};
use vuswitch_port_runtime::{Endpoint, PortServer};
use vuswitch_vhost_port::{FeatureOffer, VhostUser};

use crate::{Memory, Port, Report};

/// A learning switch that copies each frame once, from guest to guest.
///
/// Clones are the same switch. Its threads end when it and all its ports have been dropped.
#[derive(Clone)]
pub struct Switch(vuswitch_core::SwitchCore);

impl Switch {
    /// A switch with one worker thread, which sleeps while no frames flow.
    ///
    /// # Errors
    /// If the process is out of threads or descriptors.
    pub fn new() -> io::Result<Self> {
        let switch = Self::without_workers();
        switch.add_worker(None)?;
        Ok(switch)
    }

    /// A switch with no thread. It moves frames when the caller steps the poller.
    ///
    /// # Errors
    /// If the process is out of descriptors.
    pub fn polled() -> io::Result<(Self, Poller)> {
        let switch = Self::without_workers();
        let stepper = switch.0.add_polled_worker().map_err(io::Error::other)?;
        Ok((switch, Poller(stepper)))
    }

    fn without_workers() -> Self {
        Self(vuswitch_core::SwitchCore::new(Bridge::new(DEFAULT_ADDRESSES_PER_PORT)))
    }

    /// Starts another worker thread, bound to `cpu` if there is one. Each queue that starts from now on goes to the
    /// worker that has the fewest.
    ///
    /// # Errors
    /// If the calling thread may not use that CPU, or the process is out of threads or descriptors.
    pub fn add_worker(&self, cpu: Option<usize>) -> io::Result<()> {
        self.0.add_worker(cpu).map(drop).map_err(io::Error::other)
    }

    /// Adds a port for a guest of this process. The name is for the log.
    ///
    /// # Errors
    /// If the switch has 4,096 ports.
    pub fn add_port(&self, name: &str, memory: Memory) -> io::Result<Port> {
        Ok(Port::new(&self.bare_port(name)?, memory))
    }

    /// Adds a port for a guest of another process, such as QEMU, and listens for it at `path`. Each such port has a
    /// thread. See [`survive_shrinking_memory`](crate::survive_shrinking_memory).
    ///
    /// # Errors
    /// If the switch has 4,096 ports, or the socket cannot be made.
    pub fn add_socket_port(&self, name: &str, path: impl AsRef<Path>) -> io::Result<SocketPort> {
        let port = self.bare_port(name)?;
        let protocol = VhostUser { offer: FeatureOffer::default(), mapper: vuswitch_strategy_copy::strategy() };
        let endpoint = Endpoint::listen(path.as_ref(), None).map_err(io::Error::other)?;
        Ok(SocketPort { _server: PortServer::start(port.clone(), endpoint, Box::new(protocol))?, port })
    }

    fn bare_port(&self, name: &str) -> io::Result<vuswitch_core::PortHandle> {
        self.0.add_port(name, PortSettings::default()).map_err(io::Error::other)
    }
}

/// A port with a vhost-user socket, which only this user may connect to. Dropping it removes both.
#[must_use = "dropping a port removes it"]
pub struct SocketPort {
    _server: PortServer,
    port: vuswitch_core::PortHandle,
}

impl SocketPort {
    /// The port's counters and fault.
    pub fn report(&self) -> Report {
        Report::of(&self.port)
    }
}

/// The worker of a [`Switch::polled`]. Its descriptor, for `poll` or `epoll`, becomes readable when it has new work.
///
/// The switch and its ports may be changed between steps, or from other threads.
#[must_use = "nothing moves unless the poller is stepped"]
pub struct Poller(PolledWorker);

impl Poller {
    /// Moves a bounded number of frames, and never waits.
    ///
    /// Call it again once the descriptor is readable, or after the time that it returns. That is zero while frames
    /// flow, and `None` while there is nothing to wait for but the descriptor.
    pub fn step(&mut self) -> Option<Duration> {
        self.0.step_before_waiting()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

crate::library::opaque_debug!(Switch, SocketPort, Poller);
