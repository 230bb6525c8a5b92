//! Requests and answers. Other programs rely on every name here.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub const VERSION: u64 = 1;
pub const LONGEST_REQUEST: usize = 4 << 20;

/// On the wire, a request also has `"version"`.
#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Ports,
    Fdb,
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
#[serde(rename_all = "snake_case")]
pub enum Answer<T> {
    Result(T),
    Error(String),
}

impl<T: Serialize> Answer<T> {
    pub fn to_line(&self) -> String {
        serde_json::to_string(self).unwrap_or_else(|_| "{}".to_owned()) + "\n"
    }
}
