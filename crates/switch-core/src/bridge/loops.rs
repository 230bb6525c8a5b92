//! Finds loops, by what they do to source addresses, and breaks them.
//!
//! There are four signs:
//!
//! - Two ports send the same frame from an address that neither may use.
//! - One frame goes back and forth between two ports, from a third's address.
//! - An address flaps between ports.
//! - A port floods one frame over and over, and another port has sent a copy of it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::table::AddressKey;
use crate::hash::{ODD, mix};
use crate::{Frame, FrameGroup, MAX_PORTS, PortId, Tick};

const WINDOW: Duration = Duration::from_secs(2);
/// How long a frame may take to come back.
const ECHO_TIME: Duration = Duration::from_millis(250);
/// In one window. A failover and a failback are two.
const MOST_MOVES: u32 = 16;
/// In one window. A bond repeats its probes on each of its ports, though far less often.
const MOST_REPEATS: u32 = 128;
/// Of one frame, between two ports that did not have its address. Two backup routers may well send one each.
const MOST_ECHOES: u32 = 4;
const RECENT_FLOODS: usize = 4096;
const FIRST_BLOCK: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 8;
/// After this long without a block, the next is a first one again.
const PROBATION: Duration = Duration::from_secs(600);
const MOST_HISTORIES: usize = 16 << 10;

/// What a flood needs to know of each port, without a lock.
pub(super) struct FloodControl {
    ports: Box<[PortControl]>,
    /// By digest: its upper half, and below it the time in milliseconds.
    recent: Box<[AtomicU64]>,
}

#[derive(Default)]
struct PortControl {
    blocked_until: AtomicU64,
    is_watched: AtomicBool,
}

impl Default for FloodControl {
    fn default() -> Self {
        Self {
            ports: std::iter::repeat_with(PortControl::default).take(MAX_PORTS).collect(),
            recent: std::iter::repeat_with(AtomicU64::default).take(RECENT_FLOODS).collect(),
        }
    }
}

impl FloodControl {
    /// Takes note of the flooded frames that go to a group address.
    pub fn remember(&self, frames: FrameGroup<'_>, now: Tick) {
        for digest in frames.into_iter().filter(|frame| frame.start().is_for_a_group()).map(digest) {
            self.recent[digest as usize % RECENT_FLOODS].store(digest >> 32 << 32 | u64::from(millis(now)), Relaxed);
        }
    }

    /// Whether the switch has just flooded this very frame.
    pub fn is_echo(&self, frame: Frame<'_>, now: Tick) -> bool {
        let digest = digest(frame);
        let entry = self.recent[digest as usize % RECENT_FLOODS].load(Relaxed);
        // Another worker's clock may be a little ahead.
        let age = (millis(now).wrapping_sub(entry as u32) as i32).unsigned_abs();
        entry >> 32 == digest >> 32 && u128::from(age) <= ECHO_TIME.as_millis()
    }

    /// Whether floods neither leave nor reach the port.
    #[inline]
    pub fn is_blocked(&self, port: PortId, now: Tick) -> bool {
        now.0 < self.ports[port.index()].blocked_until.load(Relaxed)
    }

    /// Whether its floods must be shown to [`LoopDetector::flooded`].
    #[inline]
    pub fn is_watched(&self, port: PortId) -> bool {
        self.ports[port.index()].is_watched.load(Relaxed)
    }
}

/// A frame from an address that is at another port, or is another's own.
pub(super) struct Intrusion<'a> {
    pub key: AddressKey,
    pub frame: Frame<'a>,
    pub port: PortId,
    pub place: PortId,
    pub outcome: MoveOutcome,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MoveOutcome {
    Refused,
    Moved,
    /// It moves, as it may often do without a loop.
    Shared,
}

pub(super) enum LoopSign {
    /// The first port has sent a frame that it may not, and so has the second if it is mutual.
    Copy {
        ports: [PortId; 2],
        is_mutual: bool,
    },
    /// One frame goes back and forth between the two.
    Echoes([PortId; 2]),
    Flapping([PortId; 2]),
}

/// What has happened to an address within a window of time.
struct MoveHistory {
    start: Tick,
    /// Where it was at the start.
    home: PortId,
    moves: u32,
    repeats: u32,
    sample: IntrusionSample,
}

/// A recent intrusion, and how often its frame has come since from ports other than the home.
#[derive(Clone, Copy)]
struct IntrusionSample {
    port: PortId,
    digest: u64,
    at: Tick,
    is_refused: bool,
    echoes: u32,
}

/// A frame that a port was refused for, while its address's owner is watched for the same.
struct EchoWatch {
    key: AddressKey,
    intruder: PortId,
    digest: u64,
    until: Tick,
    repeats: u32,
}

#[derive(Default)]
pub(super) struct LoopDetector {
    pub control: Arc<FloodControl>,
    histories: HashMap<AddressKey, MoveHistory>,
    watches: HashMap<PortId, EchoWatch>,
    /// How often in a row each port was blocked.
    offences: HashMap<PortId, u32>,
}

impl LoopDetector {
    pub fn intruded(&mut self, intrusion: &Intrusion<'_>, now: Tick) -> Option<LoopSign> {
        let Intrusion { key, frame, port, place, outcome } = *intrusion;
        let digest = digest(frame);
        if outcome == MoveOutcome::Refused {
            let watch = EchoWatch { key, intruder: port, digest, until: now + WINDOW, repeats: 0 };
            if self.watches.get(&place).is_none_or(|known| known.until <= now) {
                self.watches.insert(place, watch);
                self.control.ports[place.index()].is_watched.store(true, Relaxed);
            }
        }
        if self.histories.len() >= MOST_HISTORIES {
            self.histories.clear();
        }
        let is_refused = outcome == MoveOutcome::Refused;
        let sample = IntrusionSample { port, digest, at: now, is_refused, echoes: 0 };
        let fresh = || MoveHistory { start: now, home: place, moves: 0, repeats: 0, sample };
        let history = self.histories.entry(key).or_insert_with(fresh);
        if now - history.start >= WINDOW {
            *history = fresh();
        } else if now - history.sample.at > ECHO_TIME {
            history.sample = sample;
        }
        let (is_repeat, sample) = (digest == history.sample.digest, &mut history.sample);
        if is_refused {
            let is_mutual = is_repeat && sample.is_refused && sample.port != port;
            return is_mutual.then_some(LoopSign::Copy { ports: [port, sample.port], is_mutual });
        }
        history.moves += u32::from(outcome == MoveOutcome::Moved);
        history.repeats += u32::from(is_repeat);
        let is_echo = is_repeat && ![port, place].contains(&history.home);
        sample.echoes += u32::from(is_echo);
        if is_echo && sample.echoes >= MOST_ECHOES || is_repeat && history.repeats >= MOST_REPEATS {
            return Some(LoopSign::Echoes([port, place]));
        }
        (history.moves >= MOST_MOVES).then_some(LoopSign::Flapping([port, place]))
    }

    /// For the floods of a port that is watched.
    pub fn flooded(&mut self, port: PortId, frames: FrameGroup<'_>, now: Tick) -> Option<(AddressKey, LoopSign)> {
        let watch = self.watches.get_mut(&port)?;
        if now >= watch.until && watch.repeats > 0 {
            // The frame may be circling slowly, and speed up when the host is less busy.
            watch.until = watch.until + WINDOW;
            watch.repeats = 0;
        }
        watch.repeats += frames.select(|frame| digest(frame) == watch.digest).len() as u32;
        if now < watch.until && watch.repeats < MOST_REPEATS {
            return None;
        }
        let sign = (now < watch.until)
            .then_some((watch.key, LoopSign::Copy { ports: [watch.intruder, port], is_mutual: false }));
        self.watches.remove(&port);
        self.control.ports[port.index()].is_watched.store(false, Relaxed);
        sign
    }

    /// Returns for how long, unless the port is blocked already.
    pub fn block(&mut self, port: PortId, now: Tick) -> Option<Duration> {
        let until = &self.control.ports[port.index()].blocked_until;
        let last_end = Some(Tick(until.load(Relaxed))).filter(|&end| end <= now)?;
        let offences = self.offences.entry(port).or_default();
        let doublings = if now - last_end < PROBATION { MOST_DOUBLINGS.min(*offences) } else { 0 };
        *offences = doublings + 1;
        let time = FIRST_BLOCK * (1 << doublings);
        until.store((now + time).0, Relaxed);
        Some(time)
    }

    /// The addresses that have moved lately, and were not at this port before.
    pub fn foreign_to(&self, port: PortId, now: Tick) -> impl Iterator<Item = AddressKey> {
        self.histories.keys().copied().filter(move |&key| self.is_foreign_to(key, port, now))
    }

    pub fn is_foreign_to(&self, key: AddressKey, port: PortId, now: Tick) -> bool {
        self.histories.get(&key).is_some_and(|history| history.home != port && now - history.start < WINDOW)
    }

    /// For a port that has another guest, or other keys.
    pub fn pardon(&mut self, port: PortId) {
        self.offences.remove(&port);
        self.control.ports[port.index()].blocked_until.store(0, Relaxed);
        for (watched, _) in self.watches.extract_if(|_, watch| watch.intruder == port) {
            self.control.ports[watched.index()].is_watched.store(false, Relaxed);
        }
        self.histories.retain(|_, history| history.sample.port != port);
    }
}

fn millis(time: Tick) -> u32 {
    (time.0 / 1_000_000) as u32
}

fn digest(frame: Frame<'_>) -> u64 {
    let (words, rest) = frame.head().as_chunks();
    let words = words.iter().map(|word| u64::from_le_bytes(*word)).chain(rest.iter().map(|&byte| byte.into()));
    words.fold(frame.len() as u64, |hash, word| mix(hash ^ word ^ ODD, ODD))
}
