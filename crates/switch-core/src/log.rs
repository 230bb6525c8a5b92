//! A port's log lines, limited so that one guest cannot flood the log.

use std::fmt::Arguments;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crate::sync::lock;
use crate::{Fault, PortState, Tick};

const BURST: u32 = 30;
const REFILL: Duration = Duration::from_secs(2);

/// Takes a port's log lines, each with whether it is a warning. Workers call it, so it must not wait.
pub type LogOutlet = Arc<dyn Fn(bool, &str) + Send + Sync>;

/// Takes the events of all ports, each with its port's name. Workers call it, so it must not wait.
pub(crate) type EventListener = Arc<OnceLock<Box<dyn Fn(&str, PortEvent) + Send + Sync>>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortEvent {
    State(PortState),
    Warning(String),
}

/// It can also be a [`Fault`], whose kind then reaches the log.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Warning {
    pub kind: WarningKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarningKind {
    MemoryNotShared,
    WrongUser,
    Other,
}

impl WarningKind {
    pub fn of(fault: &Fault) -> Self {
        fault.downcast_ref::<Warning>().map_or(Self::Other, |warning| warning.kind)
    }
}

/// Writes lines that name their port. Notes and warnings have separate allowances.
#[derive(Clone, Default)]
pub struct PortLog(Arc<LogState>);

#[derive(Default)]
struct LogState {
    name: String,
    notes: Mutex<LogAllowance>,
    warnings: Mutex<LogAllowance>,
    outlet: OnceLock<LogOutlet>,
    listener: EventListener,
    last_warning: Mutex<Option<Warning>>,
}

#[derive(Default)]
struct LogAllowance {
    paid_until: Tick,
    left_out: u64,
}

impl LogAllowance {
    /// What to append to the line, or `None` if the line must be left out.
    fn spend(&mut self, now: Tick) -> Option<String> {
        if self.paid_until - now >= REFILL * BURST {
            self.left_out += 1;
            return None;
        }
        self.paid_until = self.paid_until.max(now) + REFILL;
        Some(match std::mem::take(&mut self.left_out) {
            0 => String::new(),
            lines => format!(" ({lines} earlier lines were left out)"),
        })
    }
}

impl PortLog {
    pub(crate) fn new(name: &str, listener: EventListener) -> Self {
        Self(Arc::new(LogState { name: name.to_owned(), listener, ..LogState::default() }))
    }

    pub(crate) fn announce(&self, event: PortEvent) {
        if let Some(listener) = self.0.listener.get() {
            listener(&self.0.name, event);
        }
    }

    /// Sends all later lines to `outlet`, without the port's name. Only the first call counts.
    pub fn divert(&self, outlet: LogOutlet) {
        self.0.outlet.get_or_init(|| outlet);
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn info(&self, message: Arguments<'_>) {
        if let Some(suffix) = lock(&self.0.notes).spend(Tick::now()) {
            match self.0.outlet.get() {
                Some(outlet) => outlet(false, &format!("{message}{suffix}")),
                None => tracing::info!("port {}: {message}{suffix}", self.0.name),
            }
        }
    }

    /// The last warning since a front end connected, whether it was logged or left out.
    pub fn last_warning(&self) -> Option<Warning> {
        lock(&self.0.last_warning).clone()
    }

    pub fn forget_warning(&self) {
        *lock(&self.0.last_warning) = None;
    }

    pub fn warn(&self, message: Arguments<'_>) {
        self.warn_of(WarningKind::Other, message);
    }

    pub fn warn_of(&self, kind: WarningKind, message: Arguments<'_>) {
        *lock(&self.0.last_warning) = Some(Warning { kind, text: message.to_string() });
        self.alert(message);
    }

    /// A warning about the port's traffic, which says nothing of its connection.
    pub fn alert(&self, message: Arguments<'_>) {
        if let Some(suffix) = lock(&self.0.warnings).spend(Tick::now()) {
            self.announce(PortEvent::Warning(message.to_string()));
            match self.0.outlet.get() {
                Some(outlet) => outlet(true, &format!("{message}{suffix}")),
                None => tracing::warn!("port {}: {message}{suffix}", self.0.name),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_is_cut_to_a_burst_and_the_next_line_counts_the_rest() {
        let mut allowance = LogAllowance::default();
        let start = Tick(1 << 40);
        assert_eq!((0..1000).filter_map(|_| allowance.spend(start)).count(), BURST as usize);
        assert_eq!(allowance.spend(start + REFILL).as_deref(), Some(" (970 earlier lines were left out)"));
    }
}
