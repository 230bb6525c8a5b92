//! Streams the switch's events to a client, from a thread of its own.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::api::{Event, EventKind, Events};
use crate::control::{EventLine, RefusalCode, result_line, to_line};

const MOST_STREAMS: usize = 32;
const HANG_UP_CHECK: Duration = Duration::from_millis(250);

/// Each running stream has a clone of the counter.
#[derive(Default)]
pub struct EventStreams(Arc<()>);

impl EventStreams {
    pub fn start(&self, events: Events, client: UnixStream) -> Result<()> {
        ensure!(
            Arc::strong_count(&self.0) <= MOST_STREAMS,
            RefusalCode::Limit
                .because(format_args!("at most {MOST_STREAMS} clients can follow events at once; end one"))
        );
        client.set_nonblocking(false)?;
        let counted = self.0.clone();
        std::thread::Builder::new().name("events".to_owned()).spawn(move || {
            // An error means that the client has left.
            let _ = stream(&events, &client);
            drop(counted);
        })?;
        Ok(())
    }
}

fn stream(events: &Events, mut client: &UnixStream) -> io::Result<()> {
    client.write_all(result_line(()).as_bytes())?;
    let mut lost = 0;
    loop {
        let is_behind = events.lost() > lost;
        let line = match events.receive(if is_behind { Duration::ZERO } else { HANG_UP_CHECK }) {
            Ok(event) => line_of(event),
            // Those that were lost came after all that waited.
            Err(RecvTimeoutError::Timeout) if is_behind => {
                let before = std::mem::replace(&mut lost, events.lost());
                EventLine::lost(&format!("{} events were not read in time", lost - before))
            }
            Err(RecvTimeoutError::Timeout) if !has_hung_up(client) => continue,
            Err(_) => return Ok(()),
        };
        client.write_all(to_line(&line).as_bytes())?;
    }
}

fn has_hung_up(client: &UnixStream) -> bool {
    poll(&mut [PollFd::new(client, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

fn line_of(Event { port, kind }: Event) -> EventLine {
    let (event, state, message) = match kind {
        EventKind::Added => ("added", None, None),
        EventKind::Changed => ("changed", None, None),
        EventKind::Removed => ("removed", None, None),
        EventKind::State { state, fault } => ("state", Some(state.to_owned()), fault),
        EventKind::Warning(text) => ("warning", None, Some(text)),
    };
    EventLine { port: Some(port), state, message, ..EventLine::now(event) }
}
