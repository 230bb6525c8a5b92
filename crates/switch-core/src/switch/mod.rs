//! The control side of a switch: its ports and workers, and which worker reads which queue.

mod carry;
mod control;
mod port;
mod queues;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::worker::Handle;
use crate::{Forwarder, PolledWorker, PortId, PortSettings, Tick, WorkerId, lock};
use control::Control;
pub use port::{PortHandle, PortReport, PortState};
pub use queues::{MtuTooLarge, PortQueues};

pub const MAX_PORTS: usize = 4096;
const MAX_WORKERS: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum SwitchError {
    #[error("a switch has at most {MAX_PORTS} ports; remove one first")]
    TooManyPorts,
    #[error("a switch has at most {MAX_WORKERS} workers")]
    TooManyWorkers,
    #[error("there is no worker {0}; add one first, or name another")]
    NoSuchWorker(WorkerId),
    #[error("worker {0} is the last one; add another first")]
    LastWorker(WorkerId),
    #[error("port {port} is pinned to worker {worker}; set worker=auto on it first")]
    Pinned { port: String, worker: WorkerId },
    #[error("CPU {0} is not among those that the switch may use; choose another, or widen its affinity")]
    ForeignCpu(usize),
    #[error("cannot start a worker: {0}")]
    Worker(#[from] io::Error),
}

/// How a worker has spent its life.
#[derive(Clone, Copy, Debug)]
pub struct WorkerReport {
    pub id: WorkerId,
    /// Where it ran last.
    pub cpu: usize,
    /// Whether it may run nowhere else.
    pub is_bound: bool,
    pub busy: Duration,
    /// Polling queues that were empty.
    pub polling: Duration,
    pub asleep: Duration,
}

/// A set of ports, and the workers that move frames between them. Clones are the same switch.
#[derive(Clone)]
pub struct SwitchCore(Arc<Mutex<Control>>);

impl SwitchCore {
    /// A switch with no ports and no workers yet.
    pub fn new(forward: impl Forwarder + 'static) -> Self {
        Self(Arc::new(Mutex::new(Control::new(Box::new(forward)))))
    }

    fn control(&self) -> MutexGuard<'_, Control> {
        lock(&self.0)
    }

    /// Needs a worker. The port lasts until it and its `PortQueues` are dropped.
    pub fn add_port(&self, name: &str, settings: PortSettings) -> Result<PortHandle, SwitchError> {
        let shared = self.control().add_port(name, settings)?;
        Ok(PortHandle::new(self.clone(), shared))
    }

    /// Starts a worker thread, bound to `cpu` or else free to use any that this thread may.
    pub fn add_worker(&self, cpu: Option<usize>) -> Result<WorkerId, SwitchError> {
        self.add_worker_as(0, cpu)
    }

    /// Like `add_worker`, with the first free number from `id` on.
    pub fn add_worker_as(&self, id: WorkerId, cpu: Option<usize>) -> Result<WorkerId, SwitchError> {
        let allowed = sched_getaffinity(None).map_err(io::Error::from)?;
        if let Some(cpu) = cpu.filter(|&cpu| cpu >= CpuSet::MAX_CPU || !allowed.is_set(cpu)) {
            return Err(SwitchError::ForeignCpu(cpu));
        }
        let mut control = self.control();
        let preparation = control.preparation;
        control.add_worker(id, |id, forward, ports| {
            let handle = Handle::spawn(id, cpu, forward, ports)?;
            preparation.map_or(Ok(()), |prepare| handle.call(move |_| prepare()))?;
            Ok((handle, id))
        })
    }

    /// Has each worker thread that starts from now on call `prepare` before it gets a queue.
    pub fn prepare_workers(&self, prepare: fn() -> io::Result<()>) {
        self.control().preparation = Some(prepare);
    }

    /// Returns once every batch that was under way has ended, and every cached route with it. Call it
    /// after any change to where frames go, other than `PortHandle::configure`.
    pub fn settle(&self) {
        let control = self.control();
        control.wait_for_workers();
        control.revoke_routes();
    }

    /// Adds a worker that runs only when the caller steps it.
    pub fn add_polled_worker(&self) -> Result<PolledWorker, SwitchError> {
        self.control().add_worker(0, Handle::stepped)
    }

    /// Hands the worker's queues to the others, and ends it.
    pub fn remove_worker(&self, id: WorkerId) -> Result<(), SwitchError> {
        let handle = self.control().remove_worker(id)?;
        drop(handle);
        Ok(())
    }

    /// Has another worker read a source, unless its port is pinned. No frame is lost or overtaken.
    pub fn move_source(&self, port: PortId, queue: u16, to: WorkerId) {
        let mut control = self.control();
        if control.workers.contains_key(&to) && control.ports.get(&port).is_some_and(|it| it.settings.worker.is_none())
        {
            control.move_source((port, queue), to);
        }
    }

    /// Has every worker move no frame until it is called again with `false`. Queues can still start and stop.
    pub fn hold(&self, is_held: bool) {
        self.control().workers.values().for_each(|worker| worker.call(move |worker| worker.hold(is_held)));
    }

    pub fn workers(&self) -> Vec<WorkerReport> {
        let report = |(&id, handle): (&WorkerId, &Handle)| {
            // A message makes it note its CPU.
            handle.send(|_| {});
            let [busy, polling] =
                [&handle.counters.busy, &handle.counters.polling].map(|it| Duration::from_nanos(it.get()));
            let asleep = (Tick::now() - handle.started).saturating_sub(busy + polling);
            WorkerReport {
                id,
                cpu: handle.counters.cpu.get() as usize,
                is_bound: handle.is_bound,
                busy,
                polling,
                asleep,
            }
        };
        self.control().workers.iter().map(report).collect()
    }
}
