//! A setter, as the rest of the switch sees it. Nothing that it reports counts for any port but its own.

use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use vuswitch_core::{DropReason, Drops, PortReport, PortSettings, PortState, Priority, RemoteHalf, Traffic};

use super::saved::SavedBooks;
use super::tenancy::Member;
use crate::channel::{Channel, Way};
use crate::lock;
use crate::protocol::{Report, ToSetter, plain, send};

/// How long a command waits for a setter. One that has not answered is not waited for again until it has.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Session {
    socket: Arc<UnixStream>,
    pub member: Option<Arc<Member>>,
    /// The port has high priority.
    pub is_urgent: AtomicBool,
    /// The port's counters when the session began.
    before: Before,
    ledger: Mutex<Ledger>,
    has_news: Condvar,
}

struct Before {
    received: Traffic,
    sent: Traffic,
}

/// The setter's last word.
#[derive(Default)]
pub(super) struct Ledger {
    asked: u64,
    answered: u64,
    is_slow: bool,
    is_over: bool,
    state: Option<PortState>,
    pub is_leaving: bool,
    received: Traffic,
    sent: Traffic,
    /// Frames that the switch did not read before their sender stopped.
    pub abandoned: Drops,
    backlog_frames: usize,
    interrupts: u64,
    times_full: u64,
    is_out_of_buffers: bool,
}

impl Ledger {
    pub fn is_answered(&self) -> bool {
        self.answered == self.asked
    }
}

impl Session {
    pub fn new(socket: Arc<UnixStream>, member: Option<Arc<Member>>, before: PortReport) -> Self {
        let before = Before { received: before.ingress, sent: before.egress };
        Self { socket, member, is_urgent: false.into(), before, ledger: Mutex::default(), has_news: Condvar::new() }
    }

    pub fn save(&self) -> SavedBooks {
        let ledger = self.ledger();
        SavedBooks {
            before: [self.before.received, self.before.sent].map(Into::into),
            reported: [ledger.received, ledger.sent].map(Into::into),
            abandoned: Traffic { drops: ledger.abandoned, ..Traffic::default() }.into(),
            unanswered: ledger.asked - ledger.answered,
        }
    }

    pub fn resume(socket: Arc<UnixStream>, member: Option<Arc<Member>>, books: &SavedBooks) -> Self {
        let [received, sent] = books.before.each_ref().map(Traffic::from);
        let before = Before { received, sent };
        let ([received, sent], abandoned) =
            (books.reported.each_ref().map(Traffic::from), Traffic::from(&books.abandoned).drops);
        let ledger = Ledger { asked: books.unanswered, received, sent, abandoned, ..Ledger::default() };
        Self { socket, member, is_urgent: false.into(), before, ledger: ledger.into(), has_news: Condvar::new() }
    }

    /// Puts the switch's part of the settings in force.
    pub fn apply(&self, settings: &PortSettings) {
        self.is_urgent.store(settings.priority == Priority::High, Relaxed);
        self.member.iter().for_each(|member| member.is_limited.store(settings.send_rate.is_some(), Relaxed));
    }

    pub fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    /// Sends a message that is answered with a report.
    pub fn ask(&self, question: &ToSetter) {
        let mut ledger = self.ledger();
        // A failure hangs up, which ends the session.
        ledger.asked += u64::from(send(&self.socket, question, &[]).is_ok());
    }

    pub fn record(&self, report: &Report) {
        let mut ledger = self.ledger();
        ledger.answered = ledger.asked.min(ledger.answered + 1);
        ledger.is_slow &= !ledger.is_answered();
        ledger.state = Some(match report.state.clone().into() {
            PortState::Faulted(cause) => PortState::Faulted(plain(&cause)),
            state => state,
        });
        (ledger.received, ledger.sent) = ((&report.received).into(), (&report.sent).into());
        (ledger.is_leaving, ledger.backlog_frames) = (report.is_leaving, report.backlog_frames as usize);
        (ledger.interrupts, ledger.times_full) = (report.interrupts, report.times_full);
        ledger.is_out_of_buffers = report.is_out_of_buffers;
        self.has_news.notify_all();
    }

    /// Closes the books: each frame that was on its way to the guest counts as delivered or as dropped.
    pub fn close(&self, local: &PortReport, channel: &Channel) {
        let (mut ledger, counters) = (self.ledger(), channel.counters());
        let total = |drops: &Drops| drops.iter().map(|(_, frames)| frames).fold(0, u64::saturating_add);
        let mut offered = local.egress.since(&self.before.sent).frames;
        if counters.are_kept.load(Relaxed) != 0 {
            offered = offered.saturating_add(counters.routed_to_guest.get().frames);
            raise(&mut ledger.sent, &counters.delivered.get());
            let mut taken = local.ingress.since(&self.before.received);
            taken.add(&counters.routed_from_guest.get());
            taken.frames = taken.frames.saturating_add(total(&ledger.abandoned));
            raise(&mut ledger.received, &taken);
        }
        // A frame that the setter cut into segments counts once as offered, and so may hide others that are missing.
        let missing = offered.saturating_sub(ledger.sent.frames).saturating_sub(total(&ledger.sent.drops));
        ledger.sent.drops.add(DropReason::ReceiverStopped, missing.max(channel.ring(Way::Down).waiting() as u64));
        (ledger.is_over, ledger.backlog_frames) = (true, 0);
        self.has_news.notify_all();
    }
}

/// Brings reported frames and bytes up to a later count.
fn raise(reported: &mut Traffic, later: &Traffic) {
    reported.frames = reported.frames.max(later.frames);
    reported.bytes = reported.bytes.max(later.bytes);
}

impl RemoteHalf for Session {
    fn query(&self) {
        if !self.ledger().is_slow {
            self.ask(&ToSetter::Query);
        }
    }

    fn await_answers(&self, asked: Instant) {
        let (ledger, time_left) = (self.ledger(), PATIENCE.saturating_sub(asked.elapsed()));
        let number = ledger.asked;
        let is_open = |ledger: &mut Ledger| ledger.answered < number && !ledger.is_over && !ledger.is_slow;
        if let Ok((mut ledger, wait)) = self.has_news.wait_timeout_while(ledger, time_left, is_open) {
            ledger.is_slow |= wait.timed_out();
        }
    }

    fn amend(&self, report: &mut PortReport) {
        let ledger = self.ledger();
        // The setter cannot have taken less from its guest than it gave the switch.
        let seen = report.ingress.since(&self.before.received);
        report.ingress.add(&Traffic {
            frames: ledger.received.frames.saturating_sub(seen.frames),
            bytes: ledger.received.bytes.saturating_sub(seen.bytes),
            drops: ledger.received.drops,
        });
        report.ingress.add(&Traffic { drops: ledger.abandoned, ..Traffic::default() });
        (report.egress.frames, report.egress.bytes) = (self.before.sent.frames, self.before.sent.bytes);
        report.egress.add(&ledger.sent);
        report.backlog_frames += ledger.backlog_frames;
        (report.is_stalled, report.is_out_of_buffers) = (ledger.is_slow, ledger.is_out_of_buffers);
        // Users ask about the guest's rings, not the channel's.
        report.sources.iter_mut().for_each(|(.., source)| source.interrupts = 0);
        for (_, sink) in &mut report.sinks {
            (sink.interrupts, sink.times_full) = (ledger.interrupts, ledger.times_full);
        }
        // A port is up only once the switch runs its queues too.
        report.state = match (&report.state, &ledger.state) {
            (PortState::Faulted(_), _) | (_, None | Some(PortState::Up)) => return,
            (_, Some(state)) => state.clone(),
        };
    }

    fn configure(&self, settings: PortSettings) {
        self.apply(&settings);
        self.ask(&ToSetter::Configure { settings: (&settings).into() });
    }
}
