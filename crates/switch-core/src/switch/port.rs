//! The owner's handle on a port.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::state::SwitchState;
use crate::port::SharedPort;
use crate::sync::lock;
use crate::{
    ConnectionReport, PortId, PortLog, PortReport, PortSettings, RemoteHalf, Stage, Stages, StatCounter, Tick,
};

/// A port of a switch. Clones are the same port, which is removed with the last of them.
#[derive(Clone)]
pub struct PortHandle(Arc<PortLease>);

struct PortLease {
    switch: Arc<Mutex<SwitchState>>,
    shared: Arc<SharedPort>,
}

impl Drop for PortLease {
    fn drop(&mut self) {
        lock(&self.switch).remove_port(self.shared.id);
    }
}

impl PortHandle {
    pub(super) fn new(switch: Arc<Mutex<SwitchState>>, shared: Arc<SharedPort>) -> Self {
        Self(Arc::new(PortLease { switch, shared }))
    }

    pub(super) fn switch(&self) -> MutexGuard<'_, SwitchState> {
        lock(&self.0.switch)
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

    pub fn settings(&self) -> PortSettings {
        self.switch().port(self.id()).settings
    }

    /// The port's counter of that name and those labels, which lasts as long as the port.
    pub fn counter(&self, name: &str, labels: &[(&str, &str)]) -> StatCounter {
        self.shared().stats.counter(name, labels)
    }

    /// How long its memory has lately made a worker wait, if it has.
    pub fn recent_stall(&self) -> Option<Duration> {
        self.shared().stalls.recent(Tick::now())
    }

    pub(super) fn replace_stages(&self, new: Stages) {
        self.shared().stages.change(|stages| {
            let mut previous: HashMap<_, _> = std::mem::replace(stages, new).into_iter().collect();
            for (name, stage) in stages {
                if let Some(Err(cause)) = previous.remove(name).map(|previous| stage.inherit(previous)) {
                    self.log().alert(format_args!("{name} starts afresh: {cause}"));
                }
            }
        });
    }

    /// Changes the port's stage of that type, if it has one, and returns once that is in force.
    pub fn change_stage<S: Stage, R>(&self, change: impl FnOnce(&mut S) -> R) -> Option<R> {
        let result = self.shared().stages.change(|stages| {
            stages.iter_mut().find_map(|(_, stage)| (&mut **stage as &mut dyn Any).downcast_mut()).map(change)
        });
        self.shared().review_pacing();
        self.switch().settle();
        result
    }

    /// For reports of a connection that another process began.
    pub fn backdate(&self, age: Duration) {
        if let Some((start, _)) = &mut self.switch().port(self.id()).connection {
            *start = start.checked_sub(age).unwrap_or(*start);
        }
    }

    fn remote_half(&self) -> Option<Arc<dyn RemoteHalf>> {
        self.switch().port(self.id()).remote_half.clone()
    }

    /// Names who does part of the port's work from now on. What the last one counted stays counted.
    pub fn set_remote_half(&self, half: Option<Arc<dyn RemoteHalf>>) {
        let local = self.local_report();
        let mut switch = self.switch();
        let record = switch.port(self.id());
        if let Some(former) = std::mem::replace(&mut record.remote_half, half) {
            let mut whole = local.clone();
            former.amend(&mut whole);
            record.carried[0].add(&whole.ingress.since(&local.ingress));
            record.carried[1].add(&whole.egress.since(&local.egress));
        }
    }

    /// It may wait for the port's remote half, and wake it.
    pub fn report(&self) -> PortReport {
        Self::reports([self].into_iter()).swap_remove(0)
    }

    /// Each port's `report`, with one wait for all their remote halves, during which it holds no lock.
    pub fn reports<'p>(ports: impl Iterator<Item = &'p Self> + Clone) -> Vec<PortReport> {
        let halves: Vec<_> = ports.clone().filter_map(Self::remote_half).collect();
        halves.iter().for_each(|half| half.query());
        let asked = Instant::now();
        halves.iter().for_each(|half| half.await_answers(asked));
        ports.map(|port| port.report_with(|half, report| half.amend(report))).collect()
    }

    /// Like `report`, but without the word of the port's present remote half.
    pub fn local_report(&self) -> PortReport {
        self.report_with(|_, _| {})
    }

    fn report_with(&self, amend: impl FnOnce(&dyn RemoteHalf, &mut PortReport)) -> PortReport {
        let shared = self.shared();
        let mut report = PortReport { state: shared.state(), stats: shared.stats.read(), ..PortReport::default() };
        let line = shared.delay_line();
        report.delayed_frames = line.len();
        shared.receiver().describe(&mut report);
        drop(line);
        let mut switch = self.switch();
        let record = switch.port(self.id());
        (report.frames_before_connection, report.drops_before_connection) = record.before_connection.clone();
        report.ingress = record.carried[0];
        report.egress.add(&record.carried[1]);
        report.egress.add(&shared.given());
        for (&queue, source) in &record.sources {
            let counted = source.counters.report();
            report.ingress.add(&counted.traffic);
            report.sources.extend(source.worker.map(|worker| (queue, worker, counted)));
        }
        report.mtu = shared.mtu();
        let queue_pairs = report.sources.len();
        report.connection =
            record.connection.map(|(start, features)| ConnectionReport { age: start.elapsed(), features, queue_pairs });
        if let Some(half) = &record.remote_half {
            amend(&**half, &mut report);
        }
        report
    }
}
