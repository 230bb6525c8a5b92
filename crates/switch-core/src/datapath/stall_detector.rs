//! Notices when a page fault has put the worker to sleep, and finds the port whose memory it was.
//!
//! A delivery touches two ports' memory, so a stall in one only makes both suspects. A suspect's frames are then
//! copied in two steps, each timed alone.

use std::time::Duration;

use crate::Tick;
use crate::port::{MemoryAccess, SharedPort};

const STALL: Duration = Duration::from_millis(30);
/// How old the counts may be that a first stall is judged by.
const SAMPLE_PERIOD: Duration = Duration::from_millis(100);

/// This thread's page faults, and the times that it has slept.
#[derive(Clone, Copy, Default)]
struct ThreadUsage {
    faults: i64,
    sleeps: i64,
}

impl ThreadUsage {
    fn now() -> Self {
        // SAFETY: all zeroes are a valid `rusage`, and the kernel writes no more than one.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
            usage
        };
        Self { faults: usage.ru_minflt + usage.ru_majflt, sleeps: usage.ru_nvcsw }
    }
}

pub(crate) struct StallDetector {
    is_on: bool,
    started: Tick,
    counts: ThreadUsage,
    sampled: Tick,
}

impl StallDetector {
    pub fn new(is_on: bool) -> Self {
        Self {
            is_on,
            started: Tick(0),
            counts: ThreadUsage::default(),
            sampled: if is_on { Tick(0) } else { Tick::NEVER },
        }
    }

    /// Call before the worker sleeps for want of work, which must not count.
    pub fn expect_sleep(&mut self, now: Tick) {
        if self.is_on {
            self.sample(now);
            self.counts.sleeps += 1;
        }
    }

    #[cold]
    fn sample(&mut self, now: Tick) {
        self.counts = ThreadUsage::now();
        self.sampled = now;
    }

    /// Call before `port`'s memory is touched. The last lap's end will do for a port that is no suspect.
    #[inline(always)]
    pub fn start(&mut self, port: &SharedPort, now: Tick) {
        self.started = self.started.max(now);
        if now.nanos_since(self.sampled) > SAMPLE_PERIOD.as_nanos() as u64 || port.stalls.is_suspect(now) {
            self.restart(now);
        }
    }

    #[cold]
    pub fn restart(&mut self, now: Tick) {
        if self.is_on {
            self.sample(now);
            self.started = Tick::coarse();
        }
    }

    /// Ends a span of time in which `port`'s memory was touched, and perhaps `other`'s, and starts the next.
    #[inline(always)]
    pub fn lap(&mut self, port: &SharedPort, access: MemoryAccess, other: Option<&SharedPort>, now: Tick) {
        if self.is_on {
            let before = std::mem::replace(&mut self.started, Tick::coarse());
            if self.started.nanos_since(before) > STALL.as_nanos() as u64 {
                self.blame(self.started - before, port, access, other, now);
            }
        }
    }

    #[cold]
    fn blame(
        &mut self,
        stall: Duration,
        port: &SharedPort,
        access: MemoryAccess,
        other: Option<&SharedPort>,
        now: Tick,
    ) {
        let before = self.counts;
        self.sample(now);
        // Otherwise the worker merely lost its core.
        if self.counts.faults <= before.faults || self.counts.sleeps <= before.sleeps {
            return;
        }
        // Only a suspect's counts are exact. With older ones, the fault and the sleep may have had other causes.
        if other.is_none() && port.stalls.is_suspect(now) {
            let pause = port.stalls.convict(access, stall, now + stall);
            let what = if access == MemoryAccess::Reading { "sending" } else { "receiving" };
            return port.log.alert(format_args!(
                "its memory made a worker wait for {stall:.0?}, so it is kept from {what} for {pause:.0?}; \
                 keep the guest's memory in RAM"
            ));
        }
        [port].into_iter().chain(other).for_each(|port| port.stalls.suspect(now));
        let or_other = other.map(|other| format!(", or that of port {},", other.log.name())).unwrap_or_default();
        port.log.alert(format_args!("its memory{or_other} made a worker wait for {stall:.0?}, and is watched now"));
    }
}
