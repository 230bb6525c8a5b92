//! `vuswitch exec`: runs a command in namespaces of its own, on a port of the running switch.
//!
//! This process stays outside, where it can reach the switch and outlives the command.

mod inside;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use rustix::io::{FdFlags, fcntl_setfd};
use vuswitch_core::MacAddr;
use vuswitch_host_ports::TapRequest;
use vuswitch_port_runtime::receive_descriptor;

use crate::control::{self, AttachedPort, Request};
use crate::keys::{PortSpec, SpecContext, split_settings};

pub const EXAMPLES: &str = "\
Examples:
  vuswitch exec -- curl http://web.internal/
  vuswitch exec network=lab name=admin -- ssh web.internal";

/// As `env` and `timeout` have it, for a failure that is not the command's.
const OWN_FAILURE: u8 = 125;
const PASSED_ON: [Signal; 7] = [
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];
const START_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct ExecOptions {
    /// Keys of the port
    #[arg(value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// The socket to the process outside
    #[arg(long, hide = true)]
    child: Option<i32>,
}

/// An error comes with the status that it is to give.
pub fn run(control: Option<&Path>, options: ExecOptions) -> Result<ExitCode, (anyhow::Error, u8)> {
    match options.child {
        Some(socket) => Err(inside::run(socket, &options.command).unwrap_or_else(|error| (error, OWN_FAILURE))),
        None => run_outside(control, &options).map_err(|error| (error, OWN_FAILURE)),
    }
}

fn run_outside(control: Option<&Path>, options: &ExecOptions) -> Result<ExitCode> {
    let context = SpecContext::default();
    let mut settings = split_settings(&options.settings);
    let spec = PortSpec::of_exec(&context).with(&settings)?;
    if !spec.given.0.contains_key("name") {
        settings.push(format!("name=exec-{}", std::process::id()));
    }
    let mut request = spec.tap_request().context("the port is not in a namespace")?;
    let mac = *request.mac.get_or_insert_with(|| {
        let mac = random_mac();
        settings.push(format!("mac={}", MacAddr(mac)));
        mac
    });
    let (ours, theirs) = UnixStream::pair()?;
    fcntl_setfd(&theirs, FdFlags::empty())?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("vuswitch").args(["exec", "--child", &theirs.as_raw_fd().to_string(), "--"]).args(&options.command);
    let mut child = command.spawn().context("cannot start the command's process; see that /proc is mounted")?;
    drop(theirs);

    let signals = SigSet::from_iter(PASSED_ON) | Signal::SIGCHLD;
    signals.thread_block()?;
    let signals = SignalFd::new(&signals)?;
    let port = attach(control, &ours, &request, settings);
    // Without an answer, the child ends.
    drop(ours);
    let status = wait(&mut child, &signals)?;
    if let Some(name) = port? {
        // It may have gone with its namespace already, or with its switch.
        let _ = control::ask(control, &Request::PortDetach { name, mac });
    }
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(OWN_FAILURE.into()) as u8))
}

fn random_mac() -> [u8; 6] {
    let mut mac = [2; 6];
    rustix::rand::getrandom(&mut mac[1..], rustix::rand::GetRandomFlags::empty())
        .expect("the kernel gives a few random bytes to anybody");
    mac
}

/// Returns the port's name. `None`: the child has failed, and has said why.
fn attach(
    control: Option<&Path>,
    mut child: &UnixStream,
    request: &TapRequest,
    settings: Vec<String>,
) -> Result<Option<String>> {
    writeln!(child, "{}", serde_json::to_string(request)?)?;
    let Ok(device) = receive_descriptor(child, START_PATIENCE) else { return Ok(None) };
    let AttachedPort { name, has_gateway } =
        control::hand_over(control, &Request::PortAttach { settings }, device.as_fd())?;
    // It may have been killed meanwhile.
    let _ = child.write_all(&[has_gateway.into()]);
    Ok(Some(name))
}

/// Passes on the signals that were sent to this process alone. Those of a terminal reach the command by themselves.
fn wait(child: &mut Child, signals: &SignalFd) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let sent = signals.read_signal().ok().flatten().filter(|it| it.ssi_code != libc::SI_KERNEL);
        if let Some(signal) =
            sent.and_then(|it| Signal::try_from(it.ssi_signo as i32).ok()).filter(|&it| it != Signal::SIGCHLD)
        {
            kill(Pid::from_raw(child.id() as i32), signal)?;
        }
    }
}
