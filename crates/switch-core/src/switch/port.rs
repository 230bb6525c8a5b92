//! The owner's handle on a port.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{PortQueues, SwitchCore, SwitchError};
use crate::port::SharedPort;
use crate::{PortId, PortLog, PortSettings, Presence, QueueReport, RemoteHalf, Tap, Tick, Traffic, WorkerId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortState {
    /// Nobody is connected.
    Waiting,
    /// Somebody is, but no queue runs.
    Connected,
    Up,
    /// Stopped for this cause, until its queues are stopped and started again.
    Faulted(String),
}

/// A port's state, and its counters since it was added. They reflect every finished batch.
#[derive(Clone, Debug)]
pub struct PortReport {
    pub state: PortState,
    /// What was taken from the port, and which of that went nowhere.
    pub received: Traffic,
    /// What was delivered to the port, and what could not be.
    pub sent: Traffic,
    /// The same two, when the present connection began.
    pub before_connection: [Traffic; 2],
    pub backlog_frames: usize,
    /// It has receive queues, and none of them has a buffer.
    pub is_out_of_buffers: bool,
    /// Its delegate does not answer.
    pub is_stalled: bool,
    /// The running sources: queue number, worker and counters.
    pub sources: Vec<(u16, WorkerId, QueueReport)>,
    pub sinks: Vec<(u16, QueueReport)>,
}

/// A port of a switch. Clones are the same port, which is removed with the last of them.
#[derive(Clone)]
pub struct PortHandle(Arc<Owner>);

struct Owner {
    switch: SwitchCore,
    shared: Arc<SharedPort>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.switch.control().remove_port(self.shared.id);
    }
}

impl PortHandle {
    pub(super) fn new(switch: SwitchCore, shared: Arc<SharedPort>) -> Self {
        Self(Arc::new(Owner { switch, shared }))
    }

    pub(super) fn switch(&self) -> &SwitchCore {
        &self.0.switch
    }

    pub(super) fn shared(&self) -> &Arc<SharedPort> {
        &self.0.shared
    }

    pub fn id(&self) -> PortId {
        self.shared().id
    }

    pub fn log(&self) -> &PortLog {
        &self.shared().log
    }

    /// The handle through which a new connection brings its queues. Drop the previous one first.
    pub fn connect(&self) -> PortQueues {
        self.log().forget_warning();
        let PortReport { received, sent, .. } = self.local_report();
        let mut control = self.switch().control();
        let record = control.port(self.id());
        (record.is_connected, record.before_connection) = (true, [received, sent]);
        drop(control);
        PortQueues::new(self.clone())
    }

    pub fn settings(&self) -> PortSettings {
        self.switch().control().port(self.id()).settings
    }

    /// Returns once the settings are in force.
    pub fn configure(&self, settings: PortSettings) -> Result<(), SwitchError> {
        let mut control = self.switch().control();
        control.check_pin(&settings)?;
        let record = control.port(self.id());
        record.settings = settings;
        record.shared.apply(&settings, record.announced_mtu);
        if let Some(pin) = settings.worker {
            let queues: Vec<_> = record.sources.keys().copied().collect();
            queues.into_iter().for_each(|queue| control.move_source((self.id(), queue), pin));
        }
        control.wait_for_workers();
        control.revoke_routes();
        drop(control);
        self.delegate().into_iter().for_each(|delegate| delegate.configure(settings));
        Ok(())
    }

    /// Ports that name the same network draw on one share of the memory for backlogs.
    pub fn share_backlog_memory(&self, network: u16) {
        let share = self.switch().control().pool.share_of(network);
        self.shared().receiver().set_share(share);
    }

    /// How long its memory has lately made a worker wait, if it has.
    pub fn recent_stall(&self) -> Option<Duration> {
        self.shared().stalls.recent(Tick::now())
    }

    /// Starts or ends a capture of the port's frames.
    pub fn set_tap(&self, tap: &Arc<Tap>, is_on: bool) {
        self.shared().set_tap(tap, is_on);
        self.switch().settle();
    }

    fn delegate(&self) -> Option<Arc<dyn RemoteHalf>> {
        self.switch().control().port(self.id()).delegate.clone()
    }

    /// Names who does part of the port's work from now on. What the last one counted stays counted.
    pub fn set_remote_half(&self, delegate: Option<Arc<dyn RemoteHalf>>) {
        let local = self.local_report();
        let mut control = self.switch().control();
        control.forward.set_remote_half(self.id(), delegate.clone());
        let record = control.port(self.id());
        if let Some(former) = std::mem::replace(&mut record.delegate, delegate) {
            let mut whole = local.clone();
            former.amend(&mut whole);
            record.delegated[0].add(&whole.received.since(&local.received));
            record.delegated[1].add(&whole.sent.since(&local.sent));
        }
    }

    /// It may wait for the port's delegate, and wake it.
    pub fn report(&self) -> PortReport {
        Self::reports([self].into_iter()).swap_remove(0)
    }

    /// Each port's `report`, with one wait for all their delegates.
    pub fn reports<'p>(ports: impl Iterator<Item = &'p Self> + Clone) -> Vec<PortReport> {
        let delegates: Vec<_> = ports.clone().filter_map(Self::delegate).inspect(|it| it.query()).collect();
        let asked = Instant::now();
        delegates.into_iter().for_each(|delegate| delegate.await_answers(asked));
        ports.map(|port| port.report_with(|delegate, report| delegate.amend(report))).collect()
    }

    /// Like `report`, but without the word of the port's present delegate.
    pub fn local_report(&self) -> PortReport {
        self.report_with(|_, _| {})
    }

    fn report_with(&self, amend: impl FnOnce(&dyn RemoteHalf, &mut PortReport)) -> PortReport {
        let (mut sent, backlog_frames, is_out_of_buffers, sinks) = {
            let receiver = self.shared().receiver();
            (receiver.total(), receiver.backlog_frames(), receiver.is_out_of_buffers(), receiver.reports())
        };
        let mut control = self.switch().control();
        let record = control.port(self.id());
        let (mut received, mut sources) = (record.delegated[0], Vec::new());
        sent.add(&record.delegated[1]);
        for (&queue, source) in &record.sources {
            let report = source.counters.report();
            received.add(&report.traffic);
            sources.extend(source.worker.map(|worker| (queue, worker, report)));
        }
        let state = match record.shared.fault() {
            Some(cause) => PortState::Faulted(cause),
            None if record.presence != Presence::Absent => PortState::Up,
            None if record.is_connected => PortState::Connected,
            None => PortState::Waiting,
        };
        let mut report = PortReport {
            state,
            received,
            sent,
            before_connection: record.before_connection,
            backlog_frames,
            is_out_of_buffers,
            is_stalled: false,
            sources,
            sinks,
        };
        if let Some(delegate) = &record.delegate {
            amend(&**delegate, &mut report);
        }
        report
    }
}
