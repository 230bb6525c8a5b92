//! A setter, as the rest of the switch sees it. Nothing that it reports counts for any port but its own.

use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use vuswitch_core::{DropReason, Drops, PortReport, PortSettings, PortState, Priority, RemoteHalf, Traffic};
use vuswitch_port_runtime::lock;

use super::saved::SavedCounters;
use super::tenancy::TenancyMember;
use crate::channel::{Channel, RingId};
use crate::protocol::{GuestReport, ToSetter, plain, send};

/// How long a command waits for a setter. One that has not answered is not waited for again until it has.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct RemoteSetter {
    socket: Arc<UnixStream>,
    pub member: Option<Arc<TenancyMember>>,
    /// The port has high priority.
    pub is_high_priority: AtomicBool,
    /// The port's counters when the session began.
    before: TrafficBefore,
    counters: Mutex<SetterCounters>,
    has_answer: Condvar,
}

struct TrafficBefore {
    ingress: Traffic,
    egress: Traffic,
}

/// What the setter last reported, and which questions it has answered.
#[derive(Default)]
pub(super) struct SetterCounters {
    asked: u64,
    answered: u64,
    is_slow: bool,
    is_over: bool,
    state: Option<PortState>,
    pub is_leaving: bool,
    ingress: Traffic,
    egress: Traffic,
    /// Frames that the switch did not read before their sender stopped.
    pub abandoned: Drops,
    backlog_frames: usize,
    interrupts: u64,
    times_full: u64,
    is_out_of_buffers: bool,
    connection: Option<vuswitch_core::ConnectionReport>,
}

impl SetterCounters {
    pub fn is_answered(&self) -> bool {
        self.answered == self.asked
    }
}

impl RemoteSetter {
    pub fn new(socket: Arc<UnixStream>, member: Option<Arc<TenancyMember>>, before: PortReport) -> Self {
        let before = TrafficBefore { ingress: before.ingress, egress: before.egress };
        Self {
            socket,
            member,
            is_high_priority: false.into(),
            before,
            counters: Mutex::default(),
            has_answer: Condvar::new(),
        }
    }

    pub fn save(&self) -> SavedCounters {
        let counters = self.counters();
        SavedCounters {
            before: [self.before.ingress, self.before.egress].map(Into::into),
            reported: [counters.ingress, counters.egress].map(Into::into),
            abandoned: Traffic { drops: counters.abandoned, ..Traffic::default() }.into(),
            unanswered: counters.asked - counters.answered,
        }
    }

    pub fn resume(socket: Arc<UnixStream>, member: Option<Arc<TenancyMember>>, counters: &SavedCounters) -> Self {
        let [ingress, egress] = counters.before.each_ref().map(Traffic::from);
        let before = TrafficBefore { ingress, egress };
        let [ingress, egress] = counters.reported.each_ref().map(Traffic::from);
        let abandoned = Traffic::from(&counters.abandoned).drops;
        let counters =
            SetterCounters { asked: counters.unanswered, ingress, egress, abandoned, ..SetterCounters::default() };
        Self {
            socket,
            member,
            is_high_priority: false.into(),
            before,
            counters: counters.into(),
            has_answer: Condvar::new(),
        }
    }

    /// Puts the switch's part of the settings in force.
    pub fn apply(&self, settings: &PortSettings) {
        self.is_high_priority.store(settings.priority == Priority::High, Relaxed);
        if let Some(member) = &self.member {
            member.is_limited.store(settings.send_rate.is_some(), Relaxed);
        }
    }

    pub fn counters(&self) -> std::sync::MutexGuard<'_, SetterCounters> {
        lock(&self.counters)
    }

    /// Sends a message that is answered with a report.
    pub fn ask(&self, question: &ToSetter) {
        let mut counters = self.counters();
        // A failure hangs up, which ends the session.
        counters.asked += u64::from(send(&self.socket, question, &[]).is_ok());
    }

    pub fn record(&self, report: &GuestReport) {
        let mut counters = self.counters();
        counters.answered = counters.asked.min(counters.answered + 1);
        counters.is_slow &= !counters.is_answered();
        counters.state = Some(match report.state.clone().into() {
            PortState::Faulted(cause) => PortState::Faulted(plain(&cause)),
            state => state,
        });
        counters.ingress = (&report.received).into();
        counters.egress = (&report.sent).into();
        counters.is_leaving = report.is_leaving;
        counters.backlog_frames = report.backlog_frames as usize;
        counters.interrupts = report.interrupts;
        counters.times_full = report.times_full;
        counters.is_out_of_buffers = report.is_out_of_buffers;
        counters.connection = report.connection.map(|(seconds, features, pairs)| vuswitch_core::ConnectionReport {
            age: Duration::from_secs(seconds),
            features,
            queue_pairs: pairs.into(),
        });
        self.has_answer.notify_all();
    }

    /// Ends the session. Each frame that was on its way to the guest counts as delivered or as dropped.
    pub fn close(&self, local: &PortReport, channel: &Channel) {
        let mut counters = self.counters();
        let shared = channel.counters();
        let total = |drops: &Drops| drops.iter().map(|(_, frames)| frames).fold(0, u64::saturating_add);
        let mut offered = local.egress.since(&self.before.egress).frames;
        if shared.are_kept.load(Relaxed) != 0 {
            offered = offered.saturating_add(shared.routed_to_guest.get().frames);
            raise(&mut counters.egress, &shared.delivered.get());
            let mut taken = local.ingress.since(&self.before.ingress);
            taken.add(&shared.routed_from_guest.get());
            taken.frames = taken.frames.saturating_add(total(&counters.abandoned));
            raise(&mut counters.ingress, &taken);
        }
        // A frame that the setter cut into segments counts once as offered, and so may hide others that are missing.
        let missing = offered.saturating_sub(counters.egress.frames).saturating_sub(total(&counters.egress.drops));
        counters
            .egress
            .drops
            .add(DropReason::ReceiverStopped, missing.max(channel.ring(RingId::ToSetter).waiting() as u64));
        counters.is_over = true;
        counters.backlog_frames = 0;
        self.has_answer.notify_all();
    }
}

/// Brings reported frames and bytes up to a later count.
fn raise(reported: &mut Traffic, later: &Traffic) {
    reported.frames = reported.frames.max(later.frames);
    reported.bytes = reported.bytes.max(later.bytes);
}

impl RemoteHalf for RemoteSetter {
    fn query(&self) {
        if !self.counters().is_slow {
            self.ask(&ToSetter::Query);
        }
    }

    fn await_answers(&self, asked: Instant) {
        let counters = self.counters();
        let time_left = ANSWER_TIMEOUT.saturating_sub(asked.elapsed());
        let number = counters.asked;
        let is_open =
            |counters: &mut SetterCounters| counters.answered < number && !counters.is_over && !counters.is_slow;
        if let Ok((mut counters, wait)) = self.has_answer.wait_timeout_while(counters, time_left, is_open) {
            counters.is_slow |= wait.timed_out();
        }
    }

    fn amend(&self, report: &mut PortReport) {
        let counters = self.counters();
        // The setter cannot have taken less from its guest than it gave the switch.
        let seen = report.ingress.since(&self.before.ingress);
        report.ingress.add(&Traffic {
            frames: counters.ingress.frames.saturating_sub(seen.frames),
            bytes: counters.ingress.bytes.saturating_sub(seen.bytes),
            drops: counters.ingress.drops,
        });
        report.ingress.add(&Traffic { drops: counters.abandoned, ..Traffic::default() });
        report.egress.frames = self.before.egress.frames;
        report.egress.bytes = self.before.egress.bytes;
        report.egress.add(&counters.egress);
        report.backlog_frames += counters.backlog_frames;
        report.is_stalled = counters.is_slow;
        report.is_out_of_buffers = counters.is_out_of_buffers;
        report.connection = counters.connection.or(report.connection);
        // Users ask about the guest's rings, not the channel's.
        report.sources.iter_mut().for_each(|(.., source)| source.interrupts = 0);
        for (_, sink) in &mut report.sinks {
            sink.interrupts = counters.interrupts;
            sink.times_full = counters.times_full;
        }
        // A port is up only once the switch runs its queues too.
        report.state = match (&report.state, &counters.state) {
            (PortState::Faulted(_), _) | (_, None | Some(PortState::Up)) => return,
            (_, Some(state)) => state.clone(),
        };
    }

    fn configure(&self, settings: PortSettings) {
        self.apply(&settings);
        self.ask(&ToSetter::Configure { settings: (&settings).into() });
    }
}
