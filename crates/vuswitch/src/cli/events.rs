//! `vuswitch events`.

use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Result};

use super::output::{OutputFormat, print};
use crate::control::{self, EventLine, Request};
use crate::text::printable;

pub fn run(control: Option<&Path>, format: &OutputFormat) -> Result<()> {
    let show = |line: &str| print(&printable(&if format.json { line.to_owned() } else { describe(line)? }));
    let ((), mut stream) = control::open(control, &Request::Events)?;
    loop {
        let mut line = String::new();
        while stream.read_line(&mut line).is_ok() && line.ends_with('\n') {
            show(std::mem::take(&mut line).trim_end())?;
        }
        // An upgrade closes every connection, and keeps the socket.
        ((), stream) = control::open(control, &Request::Events).ok().context("the switch has ended")?;
        show(&serde_json::to_string(&EventLine::lost("the switch was upgraded"))?)?;
    }
}

fn describe(line: &str) -> Result<String> {
    let EventLine { time, event, port, state, message } =
        serde_json::from_str(line).context("the switch's event is not understood; try --json")?;
    let parts = port.map(|port| format!("port {port}")).into_iter().chain([state.unwrap_or(event)]).chain(message);
    Ok(format!("{time} {}", Vec::from_iter(parts).join(": ").replace('\n', " ")))
}
