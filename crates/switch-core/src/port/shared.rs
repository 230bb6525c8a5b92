//! A port's settings, state and stages, and the lock on its receiving side.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arc_swap::ArcSwap;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::delay_line::DelayLine;
use super::further_receivers::CopiedPortCount;
use super::pipeline::{Pipeline, StageHook};
use super::pool::BacklogShare;
use super::rate::RateLimiter;
use super::receiver::PortReceiver;
use super::stalls::{MemoryAccess, StallRecord};
use crate::id::PortMap;
use crate::stats::PortStats;
use crate::sync::lock;
use crate::{
    DEFAULT_MTU, DropReason, Fault, Forwarder, FrameGroup, FrameSet, MessageCount, Needs, PortEvent, PortId, PortLog,
    PortSettings, PortState, Presence, Priority, Routes, StageContext, Tick, Traffic,
};

/// Every port of a switch.
pub(crate) type PortTable = ArcSwap<PortMap<SharedPort>>;

pub(crate) struct SharedPort {
    pub id: PortId,
    pub log: PortLog,
    pub limiter: RateLimiter,
    pub stalls: StallRecord,
    pub stages: Pipeline,
    pub stats: PortStats,
    /// The messages and the bytes that its tasks have given its guest.
    given: [AtomicU64; 2],
    mtu: AtomicU16,
    priority: AtomicU8,
    cuts_through: AtomicBool,
    is_faulted: AtomicBool,
    /// It may have pacers, or frames in its delay line. Written under the line's lock.
    is_paced: AtomicBool,
    delay_line: Box<Mutex<DelayLine>>,
    /// Also held while the port's presence changes, so that a fault and a restart cannot cross.
    state: Mutex<PortState>,
    receiver: CacheAligned<SpinMutex<PortReceiver>>,
}

/// Keeps what senders' workers write off the cache line that the port's own worker reads.
#[repr(align(128))]
struct CacheAligned<T>(T);

impl SharedPort {
    pub fn new(
        id: PortId,
        log: PortLog,
        share: Arc<BacklogShare>,
        delay_share: Arc<BacklogShare>,
        copied_ports: CopiedPortCount,
    ) -> Self {
        Self {
            id,
            log,
            limiter: RateLimiter::default(),
            stalls: StallRecord::default(),
            stages: Pipeline::new(copied_ports),
            stats: PortStats::default(),
            given: Default::default(),
            mtu: DEFAULT_MTU.into(),
            priority: (Priority::Normal as u8).into(),
            cuts_through: false.into(),
            is_faulted: false.into(),
            is_paced: false.into(),
            delay_line: Box::new(Mutex::new(DelayLine::new(delay_share))),
            state: Mutex::default(),
            receiver: CacheAligned(SpinMutex::new(PortReceiver::new(id, share))),
        }
    }

    /// Locks the port's receiving side. Unlike a futex lock, this one is released by a plain store,
    /// so a batch's writes to the guest drain in the background while the worker goes on.
    #[inline]
    pub fn receiver(&self) -> SpinMutexGuard<'_, PortReceiver> {
        self.receiver.0.try_lock().unwrap_or_else(|| self.wait_for_receiver())
    }

    #[cold]
    fn wait_for_receiver(&self) -> SpinMutexGuard<'_, PortReceiver> {
        let mut tries = 0u32;
        loop {
            if let Some(guard) = (!self.receiver.0.is_locked()).then(|| self.receiver.0.try_lock()).flatten() {
                return guard;
            }
            tries = tries.saturating_add(1);
            match tries {
                ..500 => std::hint::spin_loop(),
                // The holder has lost its core, perhaps to this thread.
                500..520 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(20)),
            }
        }
    }

    #[inline(always)]
    pub fn is_paced(&self) -> bool {
        self.is_paced.load(Relaxed)
    }

    pub fn set_paced(&self, is_paced: bool) {
        self.is_paced.store(is_paced, Relaxed);
    }

    /// Whether no frame to or from the port may follow a cached route, or cut through.
    #[inline]
    pub fn needs_every_frame(&self) -> bool {
        self.stages.needs(Needs::EveryFrame) || self.is_paced()
    }

    /// Never call it with the stages or the receiver locked.
    pub fn delay_line(&self) -> MutexGuard<'_, DelayLine> {
        lock(&self.delay_line)
    }

    /// Call when the stages have changed. No frame then waits for longer than the new pacers could make it.
    pub fn review_pacing(&self) {
        let mut line = self.delay_line();
        self.stages.with_pacers(|pacers| {
            let longest = pacers.iter().fold(Duration::ZERO, |wait, pacer| pacer.longest_wait(wait));
            line.hasten(Tick::now() + longest);
            self.set_paced(!pacers.is_empty() || !line.is_empty());
        });
    }

    pub fn count_given(&self, MessageCount { messages, bytes }: MessageCount) {
        self.given[0].fetch_add(messages as u64, Relaxed);
        self.given[1].fetch_add(bytes as u64, Relaxed);
    }

    pub fn given(&self) -> Traffic {
        Traffic { frames: self.given[0].load(Relaxed), bytes: self.given[1].load(Relaxed), ..Traffic::default() }
    }

    pub fn discard_delayed(&self, reason: DropReason) {
        let count = self.delay_line().clear();
        self.receiver().refuse(count, reason);
    }

    #[inline]
    pub fn mtu(&self) -> usize {
        self.mtu.load(Relaxed).into()
    }

    #[inline]
    pub fn priority(&self) -> Priority {
        [Priority::High, Priority::Normal, Priority::Low][usize::from(self.priority.load(Relaxed))]
    }

    pub fn apply(&self, settings: &PortSettings, announced_mtu: Option<u16>) {
        self.mtu.store(settings.mtu.into_iter().chain(announced_mtu).min().unwrap_or(DEFAULT_MTU), Relaxed);
        self.priority.store(settings.priority as u8, Relaxed);
        self.cuts_through.store(settings.cuts_through, Relaxed);
        self.limiter.set(settings.send_rate);
    }

    #[inline]
    pub fn cuts_through(&self) -> bool {
        self.cuts_through.load(Relaxed)
    }

    #[inline]
    pub fn is_faulted(&self) -> bool {
        self.is_faulted.load(Relaxed)
    }

    #[inline]
    pub fn may_receive(&self, now: Tick) -> bool {
        !self.is_faulted() && self.stalls.pause(MemoryAccess::Writing, now).is_none()
    }

    /// Runs the stages on the valid frames that the port has sent, and returns those that go on.
    #[inline(always)]
    pub fn ingress<'a>(&self, valid: FrameGroup<'a>, cost: &mut u64, now: Tick) -> FrameGroup<'a> {
        if !self.stages.needs(Needs::RoutedFrames) {
            return valid;
        }
        let all = valid.batch().group(valid.batch().all());
        valid.only(self.run_stages(StageHook::Ingress, all, valid.set(), cost, now))
    }

    /// Shows the stages where the port's frames go, and withdraws those that they drop.
    #[inline(always)]
    pub fn routed(&self, frames: FrameGroup<'_>, routes: &mut Routes, now: Tick) {
        if self.stages.needs(Needs::RoutedFrames) {
            let mut cost = routes.cost;
            let kept = self.run_stages(StageHook::Routed(routes), frames, frames.set(), &mut cost, now);
            routes.withdraw(frames.set() - kept);
            routes.cost = cost;
        }
    }

    /// Runs the stages on what the port is sent, and returns the frames that it gets.
    #[inline(always)]
    pub fn egress<'a>(&self, frames: FrameGroup<'a>, cost: &mut u64, now: Tick) -> FrameGroup<'a> {
        if !self.stages.needs(Needs::RoutedFrames) {
            return frames;
        }
        frames.only(self.run_stages(StageHook::Egress, frames, frames.set(), cost, now))
    }

    /// The first half of `egress`.
    pub fn before_pacing<'a>(&self, frames: FrameGroup<'a>, cost: &mut u64, now: Tick) -> FrameGroup<'a> {
        frames.only(self.run_stages(StageHook::BeforePacing, frames, frames.set(), cost, now))
    }

    /// The second half.
    pub fn after_pacing<'a>(&self, frames: FrameGroup<'a>, cost: &mut u64, now: Tick) -> FrameGroup<'a> {
        frames.only(self.run_stages(StageHook::AfterPacing, frames, frames.set(), cost, now))
    }

    #[inline(never)]
    fn run_stages(
        &self,
        hook: StageHook<'_>,
        all: FrameGroup<'_>,
        kept: FrameSet,
        cost: &mut u64,
        now: Tick,
    ) -> FrameSet {
        let mut context =
            StageContext { now, log: &self.log, all_frames: all, stats: &self.stats, kept, cost: 0, sent: Vec::new() };
        self.stages.run(hook, &mut context);
        if !context.sent.is_empty() {
            self.receiver().hold_stage_frames(self.id, &context.sent, now);
        }
        *cost += context.cost;
        context.kept
    }

    pub fn state(&self) -> PortState {
        lock(&self.state).clone()
    }

    fn enter(&self, state: &mut PortState, new: PortState) {
        if *state != new {
            self.is_faulted.store(matches!(new, PortState::Faulted(_)), Relaxed);
            self.log.announce(PortEvent::State(new.clone()));
            *state = new;
        }
    }

    /// For a port without queues.
    pub fn set_connected(&self, is_connected: bool) {
        self.enter(&mut lock(&self.state), if is_connected { PortState::Connected } else { PortState::Waiting });
    }

    /// Stops the port. Only the first cause is logged.
    #[cold]
    pub fn fail(&self, cause: &Fault, forwarder: &dyn Forwarder) {
        let mut state = lock(&self.state);
        if !self.is_faulted() {
            self.log.warn_of(crate::WarningKind::of(cause), format_args!("stopped: {cause}"));
            self.enter(&mut state, PortState::Faulted(cause.to_string()));
            forwarder.set_presence(self.id, Presence::Absent);
        }
    }

    /// A port with no queues left is over its fault.
    pub fn set_presence(&self, presence: Presence, forwarder: &dyn Forwarder) {
        let mut state = lock(&self.state);
        if presence == Presence::Absent || !self.is_faulted() {
            forwarder.set_presence(self.id, presence);
            self.enter(&mut state, if presence == Presence::Absent { PortState::Connected } else { PortState::Up });
        }
    }
}
