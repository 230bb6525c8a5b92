//! Answers clients. A slow or garbled one costs only its own connection.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinHandle;

use super::protocol::{Answer, LONGEST_REQUEST, Request, VERSION};

/// One more client ends the oldest connection, so idle ones can neither pile up nor lock others out.
const MOST_CLIENTS: usize = 128;

/// Runs until it is dropped. `handle` may block.
pub async fn serve(
    listener: std::os::unix::net::UnixListener,
    handle: impl Fn(Request) -> Result<Value> + Send + Sync + 'static,
) -> io::Result<()> {
    let (listener, handle) = (UnixListener::from_std(listener)?, Arc::new(handle));
    let mut clients: VecDeque<JoinHandle<io::Result<()>>> = VecDeque::new();
    loop {
        let accepted = listener.accept().await;
        clients.retain(|client| !client.is_finished());
        if clients.len() >= MOST_CLIENTS || accepted.is_err() {
            clients.pop_front().inspect(|oldest| oldest.abort());
        }
        match accepted {
            Ok((socket, _)) => clients.push_back(tokio::spawn(converse(socket, handle.clone()))),
            // Most likely out of descriptors, which may pass.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn converse(socket: UnixStream, handle: Arc<impl Fn(Request) -> Result<Value>>) -> io::Result<()> {
    let mut socket = BufReader::new(socket);
    loop {
        let mut line = Vec::new();
        if (&mut socket).take(LONGEST_REQUEST as u64 + 1).read_until(b'\n', &mut line).await? == 0 {
            return Ok(());
        }
        let answer =
            parse(&line).and_then(&*handle).map_or_else(|error| Answer::Error(format!("{error:#}")), Answer::Result);
        let mut answer = serde_json::to_vec(&answer)?;
        answer.push(b'\n');
        socket.write_all(&answer).await?;
        if line.len() > LONGEST_REQUEST {
            return Ok(());
        }
        tokio::task::yield_now().await;
    }
}

fn parse(line: &[u8]) -> Result<Request> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    ensure!(line.len() <= LONGEST_REQUEST, "a request has at most {} MiB", LONGEST_REQUEST >> 20);
    let form = r#"a request is one line of JSON, such as {"version":1,"command":"ports"}"#;
    let Versioned { version } = serde_json::from_slice(line).context(form)?;
    ensure!(version == VERSION, "this switch speaks version {VERSION} of the control protocol, not {version}");
    serde_json::from_slice(line).context(form)
}
