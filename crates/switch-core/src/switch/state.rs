//! The state behind a switch's control lock. Workers never take that lock.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::error::{MAX_WORKERS, SwitchError};
use crate::counters::SourceCounters;
use crate::datapath::{InputQueue, Remainder, SendingQueue};
use crate::id::{PortMap, QueueKey};
use crate::log::EventListener;
use crate::policy::{NetworkRegistry, Policy};
use crate::port::{BacklogOwner, BacklogPool, CopiedPortCount, PortTable, SharedPort};
use crate::worker::WorkerHandle;
use crate::{
    Forwarder, MAX_PORTS, Polling, PortId, PortLog, PortSettings, Presence, RemoteHalf, RouteCache, Sink, Source, Tick,
    Traffic, WorkerId,
};

pub(super) struct SwitchState {
    pub forwarder: Box<dyn Forwarder>,
    pub workers: BTreeMap<WorkerId, WorkerHandle>,
    pub ports: BTreeMap<PortId, PortRecord>,
    pub preparation: Option<WorkerPreparation>,
    pub polling: Polling,
    published: Arc<PortTable>,
    /// The numbers of removed ports.
    free_ids: BTreeSet<PortId>,
    /// How many sources each worker has, paused ones included.
    crowding: [u32; MAX_WORKERS],
    pub route_caches: BTreeMap<PortId, Arc<dyn RouteCache>>,
    pub pool: Arc<BacklogPool>,
    copied_ports: CopiedPortCount,
    pub delay_pool: Arc<BacklogPool>,
    pub networks: NetworkRegistry,
    pub listener: EventListener,
}

/// Runs on a worker's thread.
pub(super) type WorkerPreparation = fn() -> io::Result<()>;

pub(super) struct PortRecord {
    pub shared: Arc<SharedPort>,
    pub settings: PortSettings,
    pub policy: Policy,
    /// The MTU that the front end named.
    pub announced_mtu: Option<u16>,
    /// While it has a connection: when that began, and its features.
    pub connection: Option<(Instant, u64)>,
    pub presence: Presence,
    pub remote_half: Option<Arc<dyn RemoteHalf>>,
    /// The ingress and egress that no present queue or remote half accounts for.
    pub carried: [Traffic; 2],
    /// The frames taken and the drops before the present connection.
    pub before_connection: (u64, BTreeMap<String, u64>),
    /// Every source that the port ever had, for their counters.
    pub sources: BTreeMap<u16, SourceRecord>,
}

#[derive(Default)]
pub(super) struct SourceRecord {
    pub counters: Arc<SourceCounters>,
    /// `None` while it is stopped. A paused source keeps its worker.
    pub worker: Option<WorkerId>,
    /// What a paused source has yet to deliver.
    pub remainder: Option<Box<Remainder>>,
}

impl SwitchState {
    pub fn new(forwarder: Box<dyn Forwarder>) -> Self {
        Self {
            pool: BacklogPool::for_backlogs(forwarder.moves_flows_between_ports()),
            forwarder,
            workers: BTreeMap::new(),
            ports: BTreeMap::new(),
            preparation: None,
            polling: Polling::default(),
            published: Arc::default(),
            free_ids: BTreeSet::new(),
            crowding: [0; MAX_WORKERS],
            route_caches: BTreeMap::new(),
            delay_pool: BacklogPool::for_delay_lines(),
            copied_ports: CopiedPortCount::default(),
            networks: NetworkRegistry::default(),
            listener: EventListener::default(),
        }
    }

    pub fn port(&mut self, id: PortId) -> &mut PortRecord {
        self.ports.get_mut(&id).expect("a port's record lasts as long as its handles")
    }

    pub fn add_port(&mut self, name: &str, settings: PortSettings) -> Result<Arc<SharedPort>, SwitchError> {
        self.check_pin(&settings)?;
        if self.ports.len() == MAX_PORTS {
            return Err(SwitchError::TooManyPorts);
        }
        let id = self.free_ids.pop_first().unwrap_or(PortId(self.ports.len() as u16));
        let log = PortLog::new(name, self.listener.clone());
        let share = self.pool.share_of(BacklogOwner::Network(0));
        let delay_share = self.delay_pool.share_of(BacklogOwner::Network(0));
        let shared = Arc::new(SharedPort::new(id, log, share, delay_share, self.copied_ports.clone()));
        shared.apply(&settings, None);
        self.forwarder.add_port(id, &shared.log);
        let record = PortRecord {
            shared: shared.clone(),
            settings,
            policy: Policy::default(),
            announced_mtu: None,
            connection: None,
            presence: Presence::Absent,
            remote_half: None,
            carried: Default::default(),
            before_connection: Default::default(),
            sources: BTreeMap::new(),
        };
        self.ports.insert(id, record);
        self.publish(id, Some(shared.clone()));
        Ok(shared)
    }

    pub fn remove_port(&mut self, id: PortId) {
        self.ports.remove(&id);
        self.forwarder.remove_port(id);
        // No batch that was routed to this port may reach the next one with its number.
        self.wait_for_workers();
        self.publish(id, None);
        self.free_ids.insert(id);
    }

    fn publish(&self, id: PortId, port: Option<Arc<SharedPort>>) {
        let mut ports = PortMap::clone(&self.published.load());
        ports.set(id, port);
        self.published.store(Arc::new(ports));
    }

    /// For settings whose pin has been checked.
    pub fn apply_settings(&mut self, id: PortId, settings: PortSettings) {
        let record = self.port(id);
        record.settings = settings;
        record.shared.apply(&settings, record.announced_mtu);
        if let Some(pin) = settings.worker {
            let queues: Vec<_> = record.sources.keys().copied().collect();
            queues.into_iter().for_each(|queue| self.move_source((id, queue), pin));
        }
    }

    pub fn check_pin(&self, settings: &PortSettings) -> Result<(), SwitchError> {
        match settings.worker {
            Some(pin) if !self.workers.contains_key(&pin) => Err(SwitchError::NoSuchWorker(pin)),
            None if self.workers.is_empty() => Err(SwitchError::NoSuchWorker(0)),
            _ => Ok(()),
        }
    }

    /// Returns once every batch that was under way has ended, and every cached route with it.
    pub fn settle(&self) {
        self.wait_for_workers();
        self.route_caches.values().for_each(|cache| cache.revoke());
    }

    fn wait_for_workers(&self) {
        self.workers.values().for_each(|worker| worker.call(|_| {}));
    }

    pub fn add_worker<R>(
        &mut self,
        from: WorkerId,
        start: impl FnOnce(WorkerId, Box<dyn Forwarder>, Arc<PortTable>) -> io::Result<(WorkerHandle, R)>,
    ) -> Result<R, SwitchError> {
        let id = (from..MAX_WORKERS as WorkerId).find(|id| !self.workers.contains_key(id));
        let id = id.ok_or(SwitchError::TooManyWorkers)?;
        let (handle, result) = start(id, self.forwarder.fork(), self.published.clone())?;
        let polling = self.polling;
        handle.send(move |worker| worker.set_polling(polling));
        self.workers.insert(id, handle);
        Ok(result)
    }

    pub fn remove_worker(&mut self, id: WorkerId) -> Result<WorkerHandle, SwitchError> {
        if let Some(pinned) = self.ports.values().find(|port| port.settings.worker == Some(id)) {
            return Err(SwitchError::Pinned { port: pinned.shared.log.name().to_owned(), worker: id });
        }
        if self.workers.keys().eq([&id]) {
            return Err(SwitchError::LastWorker(id));
        }
        let handle = self.workers.remove(&id).ok_or(SwitchError::NoSuchWorker(id))?;
        let keys: Vec<_> = self.sources_of(id).collect();
        for key in keys {
            let input = handle.call(move |worker| worker.remove_source(key));
            self.place(key, input, self.least_crowded());
        }
        self.ports.values().for_each(|port| self.assign_drainers(&port.shared));
        Ok(handle)
    }

    /// Paused ones included.
    fn sources_of(&self, worker: WorkerId) -> impl Iterator<Item = QueueKey> {
        let sources = self.ports.iter().flat_map(|(&id, port)| port.sources.iter().map(move |source| (id, source)));
        sources.filter(move |(_, (_, source))| source.worker == Some(worker)).map(|(id, (&queue, _))| (id, queue))
    }

    fn least_crowded(&self) -> WorkerId {
        self.workers.keys().copied().min_by_key(|&id| self.crowding[usize::from(id)]).unwrap_or_default()
    }

    pub fn source(&mut self, (port, queue): QueueKey) -> &mut SourceRecord {
        self.port(port).sources.entry(queue).or_default()
    }

    fn place(&mut self, key: QueueKey, input: Option<InputQueue>, worker: WorkerId) {
        if let Some(former) = self.source(key).worker.replace(worker) {
            self.crowding[usize::from(former)] -= 1;
        }
        self.crowding[usize::from(worker)] += 1;
        if let Some(input) = input {
            self.workers[&worker].call(move |worker| worker.add_source(input));
        }
    }

    pub fn start_source(&mut self, key @ (id, number): QueueKey, mut source: Box<dyn Source>) {
        let sender = SendingQueue {
            port: self.port(id).shared.clone(),
            number,
            counters: self.source(key).counters.clone(),
            route_cache: self.route_caches.get(&id).cloned(),
            remainder: self.source(key).remainder.take(),
            follow_ups: Vec::new(),
        };
        let may_skip_batches = source.cut_through().is_some() || source.task().is_some();
        let input = InputQueue { may_skip_batches, source, sender };
        let worker = self.port(id).settings.worker.or(self.source(key).worker);
        self.place(key, Some(input), worker.unwrap_or_else(|| self.least_crowded()));
    }

    /// For a queue that is paused, or is no source.
    pub fn stop_source(&mut self, (port, queue): QueueKey) {
        let Some(source) = self.port(port).sources.get_mut(&queue) else { return };
        if let Some(remainder) = source.remainder.take() {
            remainder.discard();
        }
        if let Some(worker) = source.worker.take() {
            self.crowding[usize::from(worker)] -= 1;
        }
    }

    pub fn worker_of(&self, (port, queue): QueueKey) -> Option<&WorkerHandle> {
        self.workers.get(&self.ports.get(&port)?.sources.get(&queue)?.worker?)
    }

    /// Takes a source from its worker, which has then finished every batch of it.
    pub fn take_source(&self, key: QueueKey) -> Option<InputQueue> {
        self.worker_of(key)?.call(move |worker| worker.remove_source(key))
    }

    pub fn move_source(&mut self, key: QueueKey, to: WorkerId) {
        if self.worker_of(key).is_some_and(|from| !std::ptr::eq(from, &self.workers[&to])) {
            let input = self.take_source(key);
            self.place(key, input, to);
        }
    }

    /// Has a worker give the sink the interrupt that it is owed. Only workers can do that safely.
    pub fn notify(&self, mut sink: Box<dyn Sink>) -> Box<dyn Sink> {
        let Some(worker) = self.workers.values().next() else { return sink };
        worker.call(move |worker| {
            worker.notify(&mut *sink);
            sink
        })
    }

    /// Tells a port's stages whether it can be sent frames, and has it sent theirs.
    pub fn tell_stages(&self, id: PortId) {
        let PortRecord { shared, presence, policy, .. } = &self.ports[&id];
        let now = Tick::now();
        let frames = shared.stages.set_receiving(*presence == Presence::Receiving && !policy.is_down, now);
        if !frames.is_empty() {
            shared.receiver().hold_stage_frames(id, &frames, now);
            self.assign_drainers(shared);
        }
    }

    /// Makes sure that some worker looks at each of the port's backlogs, after its queues changed.
    pub fn assign_drainers(&self, port: &Arc<SharedPort>) {
        let any = self.workers.keys().next().copied();
        let drainers = port.receiver().assign_drainers(|now| now.filter(|id| self.workers.contains_key(id)).or(any));
        for (queue, worker) in drainers {
            let port = port.clone();
            self.workers[&worker].send(move |worker| worker.drain(port, queue));
        }
        self.assign_line_drainer(port);
    }

    /// The same for its delay line.
    pub fn assign_line_drainer(&self, port: &Arc<SharedPort>) {
        let mut line = port.delay_line();
        if line.is_empty() {
            line.drainer = None;
            return;
        }
        let present = line.drainer.and_then(|id| self.workers.get_key_value(&id));
        let Some((&id, worker)) = present.or(self.workers.first_key_value()) else { return };
        line.drainer = Some(id);
        drop(line);
        let port = port.clone();
        worker.send(move |worker| worker.drain_delay_line(port));
    }
}
