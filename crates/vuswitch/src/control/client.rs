//! Asks a running switch.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;
use vuswitch_port_runtime::send_message;

use super::paths::places_to_look;
use super::protocol::{Answer, Request, VERSION};
use super::refusal::RequestRefusal;

const PATIENCE: Duration = Duration::from_secs(30);

pub fn ask(control: Option<&Path>, request: &Request) -> Result<Value> {
    open(control, request).map(|(result, _)| result)
}

/// Returns the result, and the connection with whatever follows it.
pub fn open<T: DeserializeOwned>(control: Option<&Path>, request: &Request) -> Result<(T, BufReader<UnixStream>)> {
    let mut socket = BufReader::new(connect(control)?.0);
    let mut request = serde_json::to_value(request)?;
    request["version"] = VERSION.into();
    Ok((answer_to(&mut socket, &format!("{request}\n"))?, socket))
}

/// For a request whose first answer asks for a descriptor.
pub fn hand_over<T: DeserializeOwned>(
    control: Option<&Path>,
    request: &Request,
    descriptor: BorrowedFd<'_>,
) -> Result<T> {
    let ((), mut socket) = open(control, request)?;
    send_message(socket.get_ref(), [&[0], &[]], &[descriptor])?;
    answer_to(&mut socket, "")
}

fn answer_to<T: DeserializeOwned>(socket: &mut BufReader<UnixStream>, request: &str) -> Result<T> {
    let line = exchange(socket, request)
        .map_err(|error| anyhow!("the switch did not answer ({error}); see its log, and whether it is stopped"))?;
    if let Ok(refusal) = serde_json::from_str::<RequestRefusal>(&line) {
        return Err(refusal.into());
    }
    match serde_json::from_str(&line) {
        Ok(Answer { result }) => Ok(result),
        Err(error) if error.is_data() => bail!("the switch's answer is not understood ({error}); try --json"),
        Err(_) => bail!("no switch answered; see its log, and that --control names the control socket and not a port"),
    }
}

fn exchange(socket: &mut BufReader<UnixStream>, request: &str) -> io::Result<String> {
    socket.get_ref().set_read_timeout(Some(PATIENCE))?;
    socket.get_ref().set_write_timeout(Some(PATIENCE))?;
    socket.get_mut().write_all(request.as_bytes())?;
    let mut line = String::new();
    socket.read_line(&mut line)?;
    socket.get_ref().set_read_timeout(None)?;
    Ok(line)
}

/// The control socket that commands reach without `--control`.
pub fn default_switch() -> Option<PathBuf> {
    connect(None).ok().map(|(_, path)| path)
}

fn connect(control: Option<&Path>) -> Result<(UnixStream, PathBuf)> {
    let places = control.map_or_else(places_to_look, |path| vec![path.to_owned()]);
    // The service turns other users away, who may have a switch of their own further on.
    let mut refusal = None;
    for path in &places {
        match UnixStream::connect(path) {
            Ok(socket) => return Ok((socket, path.clone())),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {}
            Err(error) => refusal = refusal.or(Some((path, error))),
        }
    }
    if let Some((path, error)) = refusal {
        let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
        let remedy = if is_denied { "only the user who runs it may connect" } else { "check that path" };
        bail!("cannot reach the switch at {path:?}: {error}; {remedy}");
    }
    let places: Vec<_> = places.iter().map(|path| format!("{path:?}")).collect();
    bail!(
        "no switch is running at {}; start one with `vuswitch run`, or name its control socket with --control",
        places.join(" or ")
    )
}
