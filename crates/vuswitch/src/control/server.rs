//! Answers clients. A slow or garbled one costs only its own connection.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;

use super::protocol::{LONGEST_REQUEST, Request, VERSION, result_line, to_line};
use super::refusal::{RefusalCode, RequestRefusal};

/// One more client ends the oldest connection, so idle ones can neither pile up nor lock others out.
const MOST_CLIENTS: usize = 128;

pub enum Reply {
    /// The answer, as it is sent.
    Line(Arc<String>),
    /// Someone else has a copy of the connection, and answers.
    HandedOn,
}

impl Reply {
    pub fn of(result: impl Serialize) -> Self {
        Self::Line(result_line(result).into())
    }
}

/// Runs each conversation that `accept` starts as a task of this thread, for ever.
pub async fn accept_clients<Task>(mut accept: impl AsyncFnMut() -> io::Result<Task>)
where
    Task: Future<Output = io::Result<()>> + 'static,
{
    let mut clients: VecDeque<JoinHandle<io::Result<()>>> = VecDeque::new();
    loop {
        let accepted = accept().await;
        clients.retain(|client| !client.is_finished());
        if (clients.len() >= MOST_CLIENTS || accepted.is_err())
            && let Some(oldest) = clients.pop_front()
        {
            oldest.abort();
        }
        match accepted {
            Ok(conversation) => clients.push_back(tokio::task::spawn_local(conversation)),
            // Most likely out of descriptors, which may pass.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Answers one client's requests. `handle` also gets the connection.
pub async fn converse(
    socket: UnixStream,
    handle: impl AsyncFn(Request, BorrowedFd<'_>) -> Result<Reply>,
) -> io::Result<()> {
    let mut socket = BufReader::new(socket);
    loop {
        let mut line = Vec::new();
        if (&mut socket).take(LONGEST_REQUEST as u64 + 1).read_until(b'\n', &mut line).await? == 0 {
            return Ok(());
        }
        let request = parse(&line).map_err(|error| RefusalCode::BadRequest.because(error));
        let reply = async { handle(request?, socket.get_ref().as_fd()).await };
        let answer = match reply.await {
            Ok(Reply::HandedOn) => return Ok(()),
            Ok(Reply::Line(line)) => line,
            Err(error) => to_line(&RequestRefusal::of(&error)).into(),
        };
        socket.write_all(answer.as_bytes()).await?;
        if line.len() > LONGEST_REQUEST {
            return Ok(());
        }
        tokio::task::yield_now().await;
    }
}

fn parse(line: &[u8]) -> Result<Request> {
    #[derive(Deserialize)]
    struct RequestVersion {
        version: u64,
    }
    ensure!(line.len() <= LONGEST_REQUEST, "a request has at most {} MiB", LONGEST_REQUEST >> 20);
    let form = r#"a request is one line of JSON, such as {"version":1,"command":"ports"}"#;
    let RequestVersion { version } = serde_json::from_slice(line).context(form)?;
    ensure!(version == VERSION, "this switch speaks version {VERSION} of the control protocol, not {version}");
    serde_json::from_slice(line).context(form)
}
