//! `vuswitch wait`.

use std::collections::HashMap;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use serde::Deserialize;

use crate::control::{self, Request};
use crate::keys::quoted;

const INTERVAL: Duration = Duration::from_millis(20);
/// How long the last question may take, after the timeout.
const GRACE: Duration = Duration::from_secs(1);
const MOST_NAMED: usize = 10;

pub const EXAMPLES: &str = "\
Examples:
  vuswitch run --port a.sock & vuswitch wait
  vuswitch wait a b --timeout 120";

#[derive(Args)]
pub struct WaitFlags {
    /// The ports to wait for; without any, it waits for the switch, and for every port if --state is given
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The state to wait for; a port that is up also counts as connected [default: up]
    #[arg(long, ignore_case = true, value_parser = ["up", "connected", "waiting", "faulted"])]
    state: Option<String>,
    /// Fail after this many seconds, or a time such as 500ms or 5m
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = timeout)]
    timeout: Duration,
}

fn timeout(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| humantime::parse_duration(text).ok()).context("use seconds, or a time such as 500ms or 5m")
}

pub fn run(control: Option<&Path>, flags: WaitFlags) -> Result<()> {
    let (control, timeout, start) = (control.map(Path::to_owned), flags.timeout, Instant::now());
    let (sender, outcome) = mpsc::channel();
    // On a thread, because a switch that is stopped never answers.
    std::thread::Builder::new().spawn(move || {
        loop {
            let asked = Instant::now();
            match check(control.as_deref(), &flags) {
                // The pause grows with the answer's cost, which a large switch would otherwise pay all the time.
                Err(_) if start.elapsed() < timeout => {
                    std::thread::sleep((10 * asked.elapsed()).clamp(INTERVAL, GRACE / 2))
                }
                last => return sender.send(last),
            }
        }
    })?;
    let outcome = outcome.recv_timeout(timeout.saturating_add(GRACE));
    let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the switch does not answer; see whether it is stopped")));
    outcome.with_context(|| format!("gave up after {}", humantime::format_duration(timeout)))
}

fn check(control: Option<&Path>, WaitFlags { names, state, .. }: &WaitFlags) -> Result<()> {
    #[derive(Deserialize)]
    struct NamedState {
        name: String,
        state: String,
    }
    let (ports, _): (Vec<NamedState>, _) = control::open(control, &Request::Ports)?;
    let states: HashMap<_, _> = ports.iter().map(|port| (&port.name, port.state.as_str())).collect();
    let all = ports.iter().map(|port| &port.name).filter(|_| names.is_empty() && state.is_some());
    let wanted = state.as_deref().unwrap_or("up").to_ascii_lowercase();
    let mut late = names.iter().chain(all).filter_map(|name| match states.get(name) {
        Some(&state) if state == wanted || (state, &*wanted) == ("up", "connected") => None,
        Some(state) => Some(format!("port {} is {state}, not {wanted}", quoted(name))),
        None => Some(format!("there is no port {}", quoted(name))),
    });
    let mut causes = Vec::from_iter(late.by_ref().take(MOST_NAMED));
    causes.extend(Some(late.count()).filter(|&others| others > 0).map(|others| format!("and {others} more")));
    ensure!(causes.is_empty(), "{}; see `vuswitch status`", causes.join("; "));
    Ok(())
}
