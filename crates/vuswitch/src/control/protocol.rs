//! Requests and answers. Other programs rely on every name here.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::WorkerId;

pub const VERSION: u64 = 1;
pub const LONGEST_REQUEST: usize = 4 << 20;

/// On the wire, a request also has `"version"`.
#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Ports,
    Fdb,
    Workers,
    Doctor,
    Reload,
    /// After the answer, the connection carries pcapng. The client ends it by shutting down its own side.
    Capture {
        name: String,
        count: Option<u64>,
    },
    /// Answered by the new binary, which then closes the connection.
    Upgrade {
        binary: Option<PathBuf>,
    },
    PortAdd {
        spec: String,
        /// Where a relative path starts.
        directory: Option<PathBuf>,
    },
    PortRemove {
        name: String,
    },
    PortSet {
        name: String,
        settings: Vec<String>,
    },
    WorkersAdd {
        cpu: Option<usize>,
    },
    WorkersRemove {
        worker: WorkerId,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Result(Value),
    Error(String),
}

impl Answer {
    pub fn to_line(&self) -> String {
        serde_json::to_string(self).unwrap_or_else(|_| "{}".to_owned()) + "\n"
    }
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub port: String,
    /// For programs.
    pub problem: String,
    /// For people: the cause and the remedy.
    pub message: String,
}

#[derive(Serialize, Deserialize)]
pub struct PortRow {
    pub name: String,
    pub socket: String,
    /// The keys that were given.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
    pub state: String,
    pub fault: Option<String>,
    #[serde(default)]
    pub link: String,
    /// `None` for the default one.
    pub network: Option<String>,
    /// For a host port, its kind.
    pub strategy: String,
    /// Of an xdp port: `zero-copy` or `copy`.
    pub mode: Option<String>,
    pub workers: Vec<WorkerId>,
    pub rx_frames: u64,
    pub rx_bytes: u64,
    pub tx_frames: u64,
    pub tx_bytes: u64,
    /// Of `rx_frames`, those that direct receive has moved since the device came up.
    #[serde(default)]
    pub direct_frames: u64,
    pub backlog_frames: usize,
    pub drops: BTreeMap<String, u64>,
    /// Frames that remap delivered to the port by a swap, by path.
    pub swapped: BTreeMap<String, u64>,
    /// Frames that remap had to copy to the port, by reason.
    pub copied: BTreeMap<String, u64>,
}

#[derive(Serialize, Deserialize)]
pub struct AddressRow {
    pub mac: String,
    pub network: Option<String>,
    pub vlan: u16,
    pub port: String,
    pub age: u32,
}

#[derive(Serialize, Deserialize)]
pub struct WorkerRow {
    pub worker: WorkerId,
    pub cpu: usize,
    pub busy_seconds: f64,
    pub polling_seconds: f64,
    pub asleep_seconds: f64,
    pub queues: Vec<QueueRow>,
}

/// A queue pair: the transmit queue that a worker reads, and the receive queue beside it.
#[derive(Serialize, Deserialize)]
pub struct QueueRow {
    pub port: String,
    pub queue: u16,
    pub mode: String,
    pub frames: u64,
    pub bytes: u64,
    pub batch_size: f64,
    pub kicks: u64,
    pub interrupts: u64,
    pub turns_cut_short: u64,
    pub times_full: u64,
}
