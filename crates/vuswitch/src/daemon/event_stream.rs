//! Streams the switch's events to a client, from a thread of its own.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::api::{Event, EventKind, Events};
use crate::control::{EventLine, result_line, to_line};

pub const MOST_STREAMS: usize = 32;
const HANG_UP_CHECK: Duration = Duration::from_millis(250);

pub fn stream(events: &Events, mut client: &UnixStream) -> Result<()> {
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

fn line_of(Event { port, kind, time }: Event) -> EventLine {
    let (event, state, message) = match kind {
        EventKind::Added => ("added", None, None),
        EventKind::Changed => ("changed", None, None),
        EventKind::Removed => ("removed", None, None),
        EventKind::State { state, fault } => ("state", Some(state.to_owned()), fault),
        EventKind::Warning(text) => ("warning", None, Some(text)),
    };
    EventLine { port: Some(port), state, message, ..EventLine::at(time, event) }
}
