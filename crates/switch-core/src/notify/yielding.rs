//! Shares a core with the processes at the other end of a worker's queues, batch by batch.
//!
//! A worker that has such peers yields whenever it has done a round or has nothing to do, so a peer
//! that is awake needs no signal. Where that would only feed a stranger, it sleeps instead.

use std::time::Duration;

use crate::{Priority, Tick};

/// The longest that a worker keeps the core from its peers.
const ROUND: Duration = Duration::from_micros(50);
/// How long after its last frame to or from a peer a worker still gives way. Longer than it polls.
const MEMORY: Duration = Duration::from_millis(1);
/// A yield that takes longer went to a process that keeps the core for its whole time slice.
const LONG_YIELD: Duration = Duration::from_micros(1500);
/// A long yield adds this much suspicion, and a short one takes 1 away.
const SUSPICION: u32 = 48;
const ENOUGH_SUSPICION: u32 = 4 * SUSPICION;
const ABSTENTION: Duration = Duration::from_millis(250);

/// What the queues of a step say of the processes at their other ends.
#[derive(Default)]
pub struct CoreSharing {
    /// A peer may need this worker's core, and this is the worker's own class among them.
    pub class: Option<Priority>,
    /// Until then, a peer of high priority wants the core too.
    pub gives_way_until: Tick,
    /// A peer should run now.
    pub is_urgent: bool,
}

#[derive(Default)]
pub(crate) struct Yielding {
    has_peers_until: Tick,
    last_yield: Tick,
    suspicion: u32,
    abstains_until: Tick,
    slice: Duration,
    is_real_time: bool,
}

impl Yielding {
    /// Whether the worker has peers.
    #[inline]
    pub fn is_engaged(&self, sharing: &CoreSharing, now: Tick) -> bool {
        sharing.class.is_some() || now < self.has_peers_until
    }

    /// Whether an empty queue should wait for its kick at once, because polling it would starve a peer.
    pub fn is_hasty(&self, now: Tick) -> bool {
        self.is_real_time || now < self.abstains_until
    }

    /// Whether it is time to `give_way`, after a step.
    pub fn is_due(&mut self, sharing: &mut CoreSharing, has_moved: bool, now: Tick) -> bool {
        if let Some(class) = sharing.class.take() {
            self.has_peers_until = now + MEMORY;
            let slice = time_slice(class, now < sharing.gives_way_until);
            if std::mem::replace(&mut self.slice, slice) != slice {
                self.is_real_time = !request_time_slice(slice);
            }
        }
        std::mem::take(&mut sharing.is_urgent) || !has_moved || now - self.last_yield >= ROUND
    }

    /// Returns the time afterwards.
    pub fn give_way(&mut self, now: Tick) -> Tick {
        if now < self.abstains_until {
            self.last_yield = now;
            return now;
        }
        std::thread::yield_now();
        self.last_yield = Tick::now();
        self.suspicion = match self.last_yield - now > LONG_YIELD {
            true => self.suspicion + SUSPICION,
            false => self.suspicion.saturating_sub(1),
        };
        if self.suspicion >= ENOUGH_SUSPICION {
            self.suspicion = ENOUGH_SUSPICION / 2;
            self.abstains_until = self.last_yield + ABSTENTION;
        }
        self.has_peers_until = self.has_peers_until + (self.last_yield - now);
        self.last_yield
    }

    /// Starts a round, after a sleep.
    pub fn woke(&mut self, now: Tick) {
        self.last_yield = now;
    }
}

/// A yield forfeits a slice, so a thread with a long one gets its turn seldom. That leaves the core idling among
/// the others, which is worth it only while one of them is urgent.
fn time_slice(class: Priority, gives_way: bool) -> Duration {
    Duration::from_micros(match (class, gives_way) {
        (Priority::High, _) | (Priority::Normal, false) => 100,
        (Priority::Low, false) => 200,
        (Priority::Normal, true) => 6_000,
        (Priority::Low, true) => 12_000,
    })
}

/// From Linux 6.12 on, a thread with a shorter slice runs sooner after it wakes or yields, and needs no
/// privilege for that. Older kernels ignore the request. `false`: the thread has a real-time policy.
fn request_time_slice(slice: Duration) -> bool {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: all zeroes are a valid `sched_attr`, and the kernel touches at most `size` bytes of it.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) != 0 {
            return true;
        }
        if [libc::SCHED_FIFO, libc::SCHED_RR].contains(&(attributes.sched_policy as i32)) {
            return false;
        }
        attributes.sched_runtime = slice.as_nanos() as u64;
        libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
    }
    true
}
