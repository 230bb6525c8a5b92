//! Asks a running switch.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::Value;

use super::paths::places_to_look;
use super::protocol::{Answer, Request, VERSION};

const PATIENCE: Duration = Duration::from_secs(30);

pub fn ask(control: Option<&Path>, request: &Request) -> Result<Value> {
    let socket = connect(control)?;
    let mut request = serde_json::to_value(request)?;
    request["version"] = VERSION.into();
    let line = exchange(&socket, &format!("{request}\n"))
        .map_err(|error| anyhow!("the switch did not answer ({error}); see its log, and whether it is stopped"))?;
    match serde_json::from_str(&line) {
        Ok(Answer::Result(result)) => Ok(result),
        Ok(Answer::Error(message)) => bail!(message),
        Err(_) => bail!("the answer is not a switch's; --control must name the control socket, not a port"),
    }
}

fn exchange(mut socket: &UnixStream, request: &str) -> io::Result<String> {
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.write_all(request.as_bytes())?;
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line)?;
    Ok(line)
}

fn connect(control: Option<&Path>) -> Result<UnixStream> {
    let places = control.map_or_else(places_to_look, |path| vec![path.to_owned()]);
    for path in &places {
        match UnixStream::connect(path) {
            Ok(socket) => return Ok(socket),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {}
            Err(error) => bail!("cannot reach the switch at {path:?}: {error}; only the user who runs it may"),
        }
    }
    let places: Vec<_> = places.iter().map(|path| format!("{path:?}")).collect();
    bail!(
        "no switch is running at {}; start one with `vuswitch run`, or name its control socket with --control",
        places.join(" or ")
    )
}
