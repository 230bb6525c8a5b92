//! Finds loops, by what they do to source addresses, and breaks them.
//!
//! Blame never falls on the port that had an address first, so no guest can have another blocked by using its
//! addresses. There are three signs:
//!
//! - Two ports send the same frame from a third's address.
//! - An address flaps between ports.
//! - A port floods one frame over and over, and another port has sent a copy of it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::table::{AGEING_SECONDS, Key, mix};
use crate::{Frame, Group, MAX_PORTS, PortId, Tick};

const WINDOW: Duration = Duration::from_secs(2);
/// How far apart the two ends of a loop may send one frame.
const ECHO_TIME: Duration = Duration::from_millis(200);
/// In one window. A failover and a failback are two.
const MOST_MOVES: u32 = 16;
/// In one window. A bond repeats its probes on each of its ports, though far less often.
const MOST_REPEATS: u32 = 128;
const FIRST_BLOCK: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 8;
/// After this long without a block, the next is a first one again.
const PROBATION: Duration = Duration::from_secs(600);
const MOST_HISTORIES: usize = 16 << 10;

/// What a flood needs to know of each port, without a lock.
pub(super) struct FloodControl(Box<[PortControl]>);

#[derive(Default)]
struct PortControl {
    blocked_until: AtomicU64,
    is_watched: AtomicBool,
}

impl Default for FloodControl {
    fn default() -> Self {
        Self(std::iter::repeat_with(PortControl::default).take(MAX_PORTS).collect())
    }
}

impl FloodControl {
    /// Whether floods neither leave nor reach the port.
    #[inline]
    pub fn is_blocked(&self, port: PortId, now: Tick) -> bool {
        now.0 < self.0[port.index()].blocked_until.load(Relaxed)
    }

    /// Whether its floods must be shown to [`Loops::flooded`].
    #[inline]
    pub fn is_watched(&self, port: PortId) -> bool {
        self.0[port.index()].is_watched.load(Relaxed)
    }
}

/// A frame from an address that is at another port, or is another's own.
pub(super) struct Intrusion<'a> {
    pub key: Key,
    pub frame: Frame<'a>,
    pub port: PortId,
    pub place: PortId,
    /// The address has just sent from its place.
    pub is_active: bool,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Refused,
    Moved,
    /// It moves between ports that share it.
    Shared,
}

pub(super) enum Sign {
    /// The first port has repeated a frame of the second's, and perhaps the other way round.
    Echo { ports: [PortId; 2], is_mutual: bool },
    /// The first port keeps taking an address from the second.
    Flapping([PortId; 2]),
}

struct History {
    /// Where the address was before it first moved.
    origin: PortId,
    window: Window,
}

struct Window {
    start: Tick,
    /// Where the address was at the start, and whether it was in use there.
    home: (PortId, bool),
    /// A recent intruder, the digest of its frame, and when that came.
    sample: (PortId, u64, Tick),
    moves: u32,
    repeats: u32,
}

/// A frame that a port was refused for, while its address's owner is watched for the same.
struct Watch {
    key: Key,
    intruder: PortId,
    digest: u64,
    until: Tick,
    repeats: u32,
}

#[derive(Default)]
pub(super) struct Loops {
    pub control: Arc<FloodControl>,
    histories: HashMap<Key, History>,
    watches: HashMap<PortId, Watch>,
    /// How often in a row each port was blocked.
    offences: HashMap<PortId, u32>,
}

impl Loops {
    pub fn intruded(&mut self, intrusion: &Intrusion<'_>, now: Tick) -> Option<Sign> {
        let Intrusion { key, frame, port, place, is_active, outcome } = *intrusion;
        let digest = digest(frame);
        if outcome == Outcome::Refused {
            let watch = Watch { key, intruder: port, digest, until: now + WINDOW, repeats: 0 };
            if self.watches.get(&place).is_none_or(|known| known.until <= now) {
                self.watches.insert(place, watch);
                self.control.0[place.index()].is_watched.store(true, Relaxed);
            }
        }
        if self.histories.len() >= MOST_HISTORIES {
            self.histories.clear();
        }
        let fresh =
            || Window { start: now, home: (place, is_active), sample: (port, digest, now), moves: 0, repeats: 0 };
        let History { origin, window } =
            self.histories.entry(key).or_insert_with(|| History { origin: place, window: fresh() });
        match now - window.start {
            age if age.as_secs() >= AGEING_SECONDS.into() => (*origin, *window) = (place, fresh()),
            age if age >= WINDOW => *window = fresh(),
            _ => {}
        }
        if now - window.sample.2 > ECHO_TIME {
            window.sample = (port, digest, now);
        }
        let ((home, was_active), (first, first_digest, _)) = (window.home, window.sample);
        let is_repeat = digest == first_digest;
        match outcome {
            Outcome::Moved => window.moves += 1,
            Outcome::Shared => window.repeats += u32::from(is_repeat),
            Outcome::Refused => {}
        }
        let is_innocent = port == *origin || port == home && place != *origin;
        let are_intruders = port != first && [port, first].iter().all(|it| ![home, *origin].contains(it));
        if is_repeat && was_active && are_intruders {
            Some(Sign::Echo { ports: [port, first], is_mutual: true })
        } else if is_innocent {
            None
        } else if window.repeats >= MOST_REPEATS {
            Some(Sign::Echo { ports: [port, place], is_mutual: false })
        } else {
            (window.moves >= MOST_MOVES).then_some(Sign::Flapping([port, place]))
        }
    }

    /// For the floods of a port that is watched.
    pub fn flooded(&mut self, port: PortId, frames: Group<'_>, now: Tick) -> Option<(Key, Sign)> {
        let watch = self.watches.get_mut(&port).filter(|watch| now < watch.until);
        let sign = match watch {
            Some(watch) => {
                watch.repeats += frames.select(|frame| digest(frame) == watch.digest).len() as u32;
                if watch.repeats < MOST_REPEATS {
                    return None;
                }
                Some((watch.key, Sign::Echo { ports: [watch.intruder, port], is_mutual: false }))
            }
            None => None,
        };
        self.watches.remove(&port);
        self.control.0[port.index()].is_watched.store(false, Relaxed);
        sign
    }

    /// Returns for how long, unless the port is blocked already.
    pub fn block(&mut self, port: PortId, now: Tick) -> Option<Duration> {
        let until = &self.control.0[port.index()].blocked_until;
        let last_end = Some(Tick(until.load(Relaxed))).filter(|&end| end <= now)?;
        let offences = self.offences.entry(port).or_default();
        let doublings = if now - last_end < PROBATION { MOST_DOUBLINGS.min(*offences) } else { 0 };
        *offences = doublings + 1;
        let time = FIRST_BLOCK * (1 << doublings);
        until.store((now + time).0, Relaxed);
        Some(time)
    }

    /// The addresses that have moved lately, and were not at this port before.
    pub fn foreign_to(&self, port: PortId) -> impl Iterator<Item = Key> {
        self.histories.iter().filter(move |(_, history)| history.origin != port).map(|(&key, _)| key)
    }

    pub fn is_foreign_to(&self, key: Key, port: PortId) -> bool {
        self.histories.get(&key).is_some_and(|history| history.origin != port)
    }

    /// For a port that has another guest, or other keys.
    pub fn pardon(&mut self, port: PortId) {
        self.offences.remove(&port);
        self.control.0[port.index()].blocked_until.store(0, Relaxed);
        self.watches.retain(|_, watch| watch.intruder != port);
        self.histories.retain(|_, it| ![it.origin, it.window.home.0, it.window.sample.0].contains(&port));
    }
}

fn digest(frame: Frame<'_>) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let (words, rest) = frame.head().as_chunks();
    let words = words.iter().map(|word| u64::from_le_bytes(*word)).chain(rest.iter().map(|&byte| byte.into()));
    words.fold(frame.len() as u64, |hash, word| mix(hash ^ word ^ ODD, ODD))
}
