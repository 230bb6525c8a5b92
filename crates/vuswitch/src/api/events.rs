//! What happens to a switch's ports, for programs that want to hear of it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use vuswitch_core::PortEvent;
use vuswitch_port_runtime::lock;

use super::rows::describe_state;

const MOST_WAITING: usize = 1024;

/// Something that happened to a port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The port's name.
    pub port: String,
    /// What happened.
    pub kind: EventKind,
    /// When it happened.
    pub time: SystemTime,
}

/// What an [`Event`] says of its port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// It was added.
    Added,
    /// Its keys have changed.
    Changed,
    /// It was removed.
    Removed,
    /// It is in another state.
    #[non_exhaustive]
    State {
        /// As in [`PortRow::state`](crate::PortRow::state).
        state: &'static str,
        /// The cause, if the state is `faulted`.
        fault: Option<String>,
    },
    /// A warning about it went to the log.
    Warning(String),
}

/// The events since [`Switch::events`](crate::Switch::events). Up to 1,024 wait to be read, and later ones are lost.
#[derive(Debug)]
pub struct Events {
    waiting: Receiver<Event>,
    lost: Arc<AtomicU64>,
}

impl Events {
    /// Waits for the next event.
    ///
    /// # Errors
    /// If none came in time, or the switch has ended.
    pub fn receive(&self, timeout: Duration) -> Result<Event, RecvTimeoutError> {
        self.waiting.recv_timeout(timeout)
    }

    /// How many events were lost, because the earlier ones were not read in time.
    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }
}

struct Subscriber {
    events: SyncSender<Event>,
    lost: Arc<AtomicU64>,
}

#[derive(Clone, Default)]
pub struct Subscribers(Arc<Mutex<Vec<Subscriber>>>);

impl Subscribers {
    pub fn subscribe(&self) -> Events {
        let (events, waiting) = mpsc::sync_channel(MOST_WAITING);
        let lost = Arc::<AtomicU64>::default();
        lock(&self.0).push(Subscriber { events, lost: lost.clone() });
        Events { waiting, lost }
    }

    /// It never waits for a reader, so workers may call it.
    pub fn publish(&self, port: &str, kind: &EventKind) {
        let event = || Event { port: port.to_owned(), kind: kind.clone(), time: SystemTime::now() };
        lock(&self.0).retain(|it| match it.events.try_send(event()) {
            Ok(()) => true,
            Err(TrySendError::Full(_)) => {
                it.lost.fetch_add(1, Relaxed);
                true
            }
            Err(TrySendError::Disconnected(_)) => false,
        });
    }

    pub fn forward(&self, port: &str, event: PortEvent) {
        let kind = match event {
            PortEvent::Warning(text) => EventKind::Warning(text),
            PortEvent::State(state) => {
                let (state, fault) = describe_state(state);
                EventKind::State { state, fault }
            }
        };
        self.publish(port, &kind);
    }
}
