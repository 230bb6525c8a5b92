//! QEMU's machine protocol, QMP.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use super::GUEST_PATIENCE;
use crate::within;

/// Runs one command, which must succeed, on a connection of its own.
#[track_caller]
pub fn execute(socket: &Path, command: &str, arguments: Value) -> Value {
    let stream = within(GUEST_PATIENCE, "QEMU's monitor listens", || UnixStream::connect(socket).ok());
    stream.set_read_timeout(Some(GUEST_PATIENCE)).expect("the timeout is not zero");
    let mut messages = BufReader::new(&stream).lines().map(|line| {
        let line = line.unwrap_or_else(|error| panic!("QEMU did not answer {command}: {error}"));
        serde_json::from_str::<Value>(&line).expect("QMP is JSON")
    });
    messages.find(|message| message.get("QMP").is_some()).expect("QEMU greets");

    let mut ask = |request: Value| {
        (&stream).write_all(request.to_string().as_bytes()).expect("QEMU is running");
        let mut answer = messages.find(|message| message.get("event").is_none()).expect("QEMU is running");
        assert!(answer.get("error").is_none(), "QEMU refused {request}: {answer}");
        answer["return"].take()
    };
    ask(json!({ "execute": "qmp_capabilities" }));
    ask(json!({ "execute": command, "arguments": arguments }))
}
