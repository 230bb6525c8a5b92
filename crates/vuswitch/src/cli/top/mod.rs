//! `vuswitch top`: live rates, drops and worker load.

mod history;
#[cfg(test)]
mod tests;
mod view;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use crate::control::{self, Request};
use history::{RateHistory, SwitchSample};

const INTERVAL: Duration = Duration::from_secs(1);
/// How soon a new sample or a signal is noticed.
const TICK: Duration = Duration::from_millis(100);
const SILENCE: Duration = Duration::from_secs(3);

pub const EXAMPLES: &str = "\
Keys: q quits; the arrows, Page Up and Page Down scroll the ports.

Example:
  vuswitch top --control /run/vuswitch/control.sock";

pub fn run(control: Option<&Path>) -> Result<()> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "top needs a terminal; in a script, use `vuswitch ports --json` and `vuswitch workers --json`"
    );
    let mut history = RateHistory::new(sample(control)?);
    let ended = Arc::new(AtomicBool::new(false));
    let signalled = ended.clone();
    crate::signals::on_stop_signal(move || signalled.store(true, Ordering::Relaxed))?;
    // Another thread asks, so that the keys still work while the switch is slow to answer.
    let (sender, samples) = mpsc::sync_channel(1);
    let control = control.map(Path::to_owned);
    thread::Builder::new().spawn(move || {
        thread::sleep(INTERVAL);
        while sender.send(sample(control.as_deref())).is_ok() {
            thread::sleep(INTERVAL);
        }
    })?;

    let terminal = ratatui::try_init().context("cannot take over the terminal");
    let outcome = terminal.and_then(|terminal| watch(terminal, &mut history, &samples, &ended));
    ratatui::restore();
    outcome
}

fn sample(control: Option<&Path>) -> Result<SwitchSample> {
    Ok(SwitchSample {
        ports: serde_json::from_value(control::ask(control, &Request::Ports)?)?,
        workers: serde_json::from_value(control::ask(control, &Request::Workers)?)?,
        taken: Instant::now(),
    })
}

fn watch(
    mut terminal: DefaultTerminal,
    history: &mut RateHistory,
    samples: &mpsc::Receiver<Result<SwitchSample>>,
    ended: &AtomicBool,
) -> Result<()> {
    let mut first_port = 0;
    while !ended.load(Ordering::Relaxed) {
        if let Ok(sample) = samples.try_recv() {
            history.add(sample.context("the switch went away")?);
        }
        let is_stale = history.latest.taken.elapsed() > SILENCE;
        let screen = terminal.draw(|frame| view::draw(frame, history, &mut first_port, is_stale))?.area;
        let page = usize::from(screen.height / 2);
        if event::poll(TICK)?
            && let Event::Key(key) = event::read()?
        {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Down => first_port += 1,
                KeyCode::Up => first_port = first_port.saturating_sub(1),
                KeyCode::PageDown => first_port += page,
                KeyCode::PageUp => first_port = first_port.saturating_sub(page),
                _ => {}
            }
        }
    }
    Ok(())
}
