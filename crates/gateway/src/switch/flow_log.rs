//! Writes the flow log.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use serde_json::json;

use crate::protocol::FlowRecord;

/// Each batch opens it anew, so it can be rotated by renaming it.
pub fn open(path: &Path) -> io::Result<File> {
    // A pipe that nobody reads must not hold the port up.
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .map_err(|error| explain(path, &error))
}

pub fn append(path: &Path, records: &[FlowRecord]) -> io::Result<()> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let line = |flow: &FlowRecord| {
        let fields = json!({
            "time": time,
            "port": flow.port,
            "protocol": flow.protocol,
            "direction": if flow.is_forwarded { "in" } else { "out" },
            "guest": flow.guest,
            "name": flow.name,
            "address": flow.address,
            "bytes": flow.bytes_sent.saturating_add(flow.bytes_received),
            "bytes_sent": flow.bytes_sent,
            "bytes_received": flow.bytes_received,
            "seconds": flow.seconds,
            "outcome": flow.outcome,
            "reason": flow.reason,
        });
        format!("{fields}\n")
    };
    open(path)?
        .write_all(records.iter().map(line).collect::<String>().as_bytes())
        .map_err(|error| explain(path, &error))
}

fn explain(path: &Path, error: &io::Error) -> io::Error {
    io::Error::other(format!(
        "cannot write the flow log {path:?}: {error}; name a file in a folder that the switch may write to"
    ))
}
