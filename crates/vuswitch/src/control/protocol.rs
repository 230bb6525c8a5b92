//! Requests and answers. Other programs rely on every name here.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::api::Finding;

pub const VERSION: u64 = 1;
pub const LONGEST_REQUEST: usize = 4 << 20;

/// On the wire, a request also has `"version"`.
#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Ports,
    Fdb,
    FdbFlush {
        #[serde(alias = "name")]
        port: Option<String>,
    },
    Status,
    /// After the answer, the connection carries an `EventLine` for each event.
    Events,
    Leases,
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
    /// For `vuswitch exec`. After a first answer the client sends one byte with a TAP device, and gets an `AttachedPort`.
    PortAttach {
        settings: Vec<String>,
    },
    /// Removes such a port, if it is still there.
    PortDetach {
        name: String,
        mac: [u8; 6],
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
        worker: u16,
    },
}

#[derive(Serialize, Deserialize)]
pub struct AttachedPort {
    pub name: String,
    pub has_gateway: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SwitchStatus {
    pub version: String,
    pub pid: u32,
    /// An upgrade does not reset it.
    pub uptime_seconds: u64,
    pub workers: usize,
    pub networks: Vec<NetworkSummary>,
    /// The ports whose VMs are off, which is not among the problems.
    pub waiting_for_vm: usize,
    pub problems: Vec<Finding>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct NetworkSummary {
    /// `None` for the default one.
    pub name: Option<String>,
    pub ports: usize,
    pub ports_up: usize,
    /// The names of its `nat` ports.
    pub gateways: Vec<String>,
    pub dropped_frames: u64,
}

#[derive(Serialize, Deserialize)]
pub struct EventLine {
    /// As RFC 3339 has it.
    pub time: String,
    pub event: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl EventLine {
    pub fn at(time: SystemTime, event: &str) -> Self {
        let time = humantime::format_rfc3339_millis(time).to_string();
        Self { time, event: event.to_owned(), port: None, state: None, message: None }
    }

    /// Events may have been missed.
    pub fn lost(cause: &str) -> Self {
        Self { message: Some(cause.to_owned()), ..Self::at(SystemTime::now(), "lost") }
    }
}

/// The other answer is a `RequestRefusal`.
#[derive(Serialize, Deserialize)]
pub struct Answer<T> {
    pub result: T,
}

pub fn to_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_else(|_| "{}".to_owned()) + "\n"
}

pub fn result_line(result: impl Serialize) -> String {
    to_line(&Answer { result })
}
