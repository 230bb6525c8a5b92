//! Why a change to a switch is refused.

use std::io;

use crate::{MAX_PORTS, WorkerId};

pub(super) const MAX_WORKERS: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum SwitchError {
    #[error("a switch has at most {MAX_PORTS} ports; remove one first")]
    TooManyPorts,
    #[error("too many networks are named; use fewer")]
    TooManyNetworks,
    #[error("a switch has at most {MAX_WORKERS} workers")]
    TooManyWorkers,
    #[error("there is no worker {0}; name one that exists")]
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
