//! `vuswitch-guest run`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use vuswitch_guest_abi::local::{ProgramRequest, SPIN_VARIABLE};

use crate::local_socket::LocalSocket;

const LIBRARY: &str = "libvuswitch_preload.so";

/// It returns only if the program does not start, with a status as a shell has it.
pub fn run(spin: Duration, program: &[OsString]) -> (Error, u8) {
    let mut preload = match library() {
        Ok(library) => library,
        Err(error) => return (error, 125),
    };
    if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        preload.extend([":".into(), others]);
    }
    // The library does not say so if it is never loaded.
    let note = ProgramRequest::Note {
        what: format!("run {}", program[0].display()),
        path: "-".into(),
        reason: "if nothing else is listed for it, it has made no connection, or is static, set-user-ID or in Go"
            .into(),
    };
    if let Err(error) = LocalSocket::to_agent().and_then(|agent| agent.send(&note, &[])) {
        eprintln!("vuswitch-guest: no agent answers ({error}), so all stays on the NIC; start `vuswitch-guest agent`");
    }
    let mut command = Command::new(&program[0]);
    let error =
        command.args(&program[1..]).env("LD_PRELOAD", preload).env(SPIN_VARIABLE, spin.as_nanos().to_string()).exec();
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    (Error::new(error).context(format!("cannot run {:?}", program[0])), status)
}

/// It lies beside this program where cargo has built both, and in `lib` where they are installed.
fn library() -> Result<OsString> {
    let program = std::env::current_exe().context("cannot find this program's file")?;
    let places = [program.with_file_name(LIBRARY), program.with_file_name("../lib/vuswitch-guest").join(LIBRARY)];
    let library = places.iter().find(|place| place.exists());
    let library = library.with_context(|| format!("{LIBRARY} is missing; put it at {:?}", places[0]))?.as_os_str();
    ensure!(
        !library.as_bytes().iter().any(|byte| b" :".contains(byte)),
        "{library:?} cannot be preloaded, because its path has a space or a colon; move it"
    );
    Ok(library.to_owned())
}
