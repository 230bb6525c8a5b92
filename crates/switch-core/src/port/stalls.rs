//! The record of a port whose memory has made a worker wait, as a disk file or a hole being punched does.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Tick;
use crate::sync::lock;

/// The first pause is this many times its stall.
const PAUSE_FACTOR: u32 = 10;
const FIRST_SUSPICION: Duration = Duration::from_secs(60);
/// Pauses and suspicions grow by this factor, this many times.
const GROWTH: (u32, u32) = (4, 4);
/// They start over after this long without a suspicion.
const PROBATION: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MemoryAccess {
    Reading,
    Writing,
}

#[derive(Default)]
pub(crate) struct StallRecord {
    suspect_until: AtomicU64,
    /// By `MemoryAccess`.
    paused_until: [AtomicU64; 2],
    record: Mutex<StallHistory>,
}

#[derive(Default)]
struct StallHistory {
    suspicions: u32,
    pauses: u32,
    /// The last stall that was surely this port's, and until when that is news.
    last: Option<(Duration, Tick)>,
}

fn grown(first: Duration, count: &mut u32) -> Duration {
    *count = count.saturating_add(1);
    first * GROWTH.0.pow(GROWTH.1.min(*count - 1))
}

impl StallRecord {
    /// Whether its frames must go by way of private memory, so that the next stall has one cause.
    #[inline(always)]
    pub fn is_suspect(&self, now: Tick) -> bool {
        now.0 < self.suspect_until.load(Relaxed)
    }

    /// Until when workers keep off its memory, if they do.
    #[inline(always)]
    pub fn pause(&self, access: MemoryAccess, now: Tick) -> Option<Tick> {
        Some(Tick(self.paused_until[access as usize].load(Relaxed))).filter(|&until| now < until)
    }

    pub fn suspect(&self, now: Tick) {
        let mut record = lock(&self.record);
        if now - Tick(self.suspect_until.load(Relaxed)) > PROBATION {
            *record = StallHistory::default();
        }
        self.suspect_until.fetch_max((now + grown(FIRST_SUSPICION, &mut record.suspicions)).0, Relaxed);
    }

    /// Returns the length of the pause.
    pub fn convict(&self, access: MemoryAccess, stall: Duration, now: Tick) -> Duration {
        self.suspect(now);
        let mut record = lock(&self.record);
        let pause = grown(stall * PAUSE_FACTOR, &mut record.pauses);
        record.last = Some((stall, now + pause + FIRST_SUSPICION));
        self.paused_until[access as usize].store((now + pause).0, Relaxed);
        self.suspect_until.fetch_max((now + pause + FIRST_SUSPICION).0, Relaxed);
        pause
    }

    pub fn forget(&self) {
        *lock(&self.record) = StallHistory::default();
        self.paused_until.iter().chain([&self.suspect_until]).for_each(|until| until.store(0, Relaxed));
    }

    pub fn recent(&self, now: Tick) -> Option<Duration> {
        lock(&self.record).last.filter(|&(_, until)| now < until).map(|(stall, _)| stall)
    }
}
