//! The state behind a switch's control lock. Workers never take that lock.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::{MAX_PORTS, MAX_WORKERS, SwitchError};
use crate::counters::SourceCounters;
use crate::port::{Pool, SharedPort};
use crate::worker::{Handle, Inlet, Ports, QueueKey, Remainder};
use crate::{Forwarder, PortId, PortSettings, Presence, RemoteHalf, Sink, Source, Traffic, WorkerId};

pub(super) struct Control {
    pub forward: Box<dyn Forwarder>,
    pub workers: BTreeMap<WorkerId, Handle>,
    pub ports: BTreeMap<PortId, PortRecord>,
    pub preparation: Option<Preparation>,
    published: Arc<Ports>,
    pub pool: Arc<Pool>,
}

/// Runs on a worker's thread.
pub(super) type Preparation = fn() -> io::Result<()>;

pub(super) struct PortRecord {
    pub shared: Arc<SharedPort>,
    pub settings: PortSettings,
    /// The MTU that the front end named.
    pub announced_mtu: Option<u16>,
    pub is_connected: bool,
    pub presence: Presence,
    pub delegate: Option<Arc<dyn RemoteHalf>>,
    /// What former delegates added to the frames received and sent.
    pub delegated: [Traffic; 2],
    /// The frames received and sent before the present connection.
    pub before_connection: [Traffic; 2],
    /// Every source that the port ever had, for their counters.
    pub sources: BTreeMap<u16, SourceRecord>,
}

#[derive(Default)]
pub(super) struct SourceRecord {
    pub counters: Arc<SourceCounters>,
    /// `None` while it is stopped. A paused source keeps its worker.
    pub worker: Option<WorkerId>,
    /// What a paused source has yet to deliver.
    pub rest: Option<Box<Remainder>>,
}

impl SourceRecord {
    pub fn stop(&mut self) {
        self.worker = None;
        self.rest.take().into_iter().for_each(|rest| rest.discard());
    }
}

impl Control {
    pub fn new(forward: Box<dyn Forwarder>) -> Self {
        let (workers, ports, published, pool) = Default::default();
        Self { forward, workers, ports, preparation: None, published, pool }
    }

    pub fn port(&mut self, id: PortId) -> &mut PortRecord {
        self.ports.get_mut(&id).expect("a port's record lasts as long as its handles")
    }

    pub fn add_port(&mut self, name: &str, settings: PortSettings) -> Result<Arc<SharedPort>, SwitchError> {
        self.check_pin(&settings)?;
        let lowest_free = self.ports.keys().zip(0..).take_while(|(id, number)| id.0 == *number).count();
        let id = (lowest_free < MAX_PORTS).then_some(PortId(lowest_free as u16)).ok_or(SwitchError::TooManyPorts)?;
        let shared = Arc::new(SharedPort::new(id, name, self.pool.share_of(0)));
        shared.apply(&settings, None);
        self.forward.add_port(id, &shared.log);
        let (announced_mtu, is_connected, delegate, delegated, sources) = Default::default();
        let presence = Presence::Absent;
        self.ports.insert(
            id,
            PortRecord {
                shared: shared.clone(),
                settings,
                announced_mtu,
                is_connected,
                presence,
                delegate,
                delegated,
                before_connection: Default::default(),
                sources,
            },
        );
        self.publish(id, Some(shared.clone()));
        Ok(shared)
    }

    pub fn remove_port(&mut self, id: PortId) {
        self.ports.remove(&id);
        self.forward.remove_port(id);
        // No batch that was routed to this port may reach the next one with its number.
        self.wait_for_workers();
        self.publish(id, None);
    }

    fn publish(&self, id: PortId, port: Option<Arc<SharedPort>>) {
        let mut ports = Vec::clone(&self.published.load());
        ports.resize(ports.len().max(id.index() + 1), None);
        ports[id.index()] = port;
        self.published.store(Arc::new(ports));
    }

    pub fn check_pin(&self, settings: &PortSettings) -> Result<(), SwitchError> {
        match settings.worker {
            Some(pin) if !self.workers.contains_key(&pin) => Err(SwitchError::NoSuchWorker(pin)),
            None if self.workers.is_empty() => Err(SwitchError::NoSuchWorker(0)),
            _ => Ok(()),
        }
    }

    pub fn revoke_routes(&self) {
        self.ports.values().filter_map(|port| port.delegate.as_ref()).for_each(|delegate| delegate.revoke_routes());
    }

    /// Returns once every batch that was under way has ended.
    pub fn wait_for_workers(&self) {
        self.workers.values().for_each(|worker| worker.call(|_| {}));
    }

    pub fn add_worker<R>(
        &mut self,
        from: WorkerId,
        start: impl FnOnce(WorkerId, Box<dyn Forwarder>, Arc<Ports>) -> io::Result<(Handle, R)>,
    ) -> Result<R, SwitchError> {
        let id = (from..MAX_WORKERS as WorkerId).find(|id| !self.workers.contains_key(id));
        let id = id.ok_or(SwitchError::TooManyWorkers)?;
        let (handle, result) = start(id, self.forward.fork(), self.published.clone())?;
        self.workers.insert(id, handle);
        Ok(result)
    }

    pub fn remove_worker(&mut self, id: WorkerId) -> Result<Handle, SwitchError> {
        if let Some(pinned) = self.ports.values().find(|port| port.settings.worker == Some(id)) {
            return Err(SwitchError::Pinned { port: pinned.shared.log.name().to_owned(), worker: id });
        }
        if self.workers.keys().eq([&id]) {
            return Err(SwitchError::LastWorker(id));
        }
        let handle = self.workers.remove(&id).ok_or(SwitchError::NoSuchWorker(id))?;
        let keys: Vec<_> = self.placed().filter(|&(_, worker)| worker == id).map(|(key, _)| key).collect();
        for key in keys {
            let inlet = handle.call(move |worker| worker.remove_source(key));
            self.place(key, inlet, self.least_crowded());
        }
        self.ports.values().for_each(|port| self.assign_drainers(&port.shared));
        Ok(handle)
    }

    /// Every source that runs or is paused, with its worker.
    fn placed(&self) -> impl Iterator<Item = (QueueKey, WorkerId)> {
        let of_port = |(&id, port): (&PortId, &'_ PortRecord)| {
            port.sources
                .iter()
                .filter_map(move |(&queue, source)| Some(((id, queue), source.worker?)))
                .collect::<Vec<_>>()
        };
        self.ports.iter().flat_map(of_port)
    }

    fn least_crowded(&self) -> WorkerId {
        let mut sources = [0u32; MAX_WORKERS];
        if self.workers.len() > 1 {
            self.placed().for_each(|(_, worker)| sources[usize::from(worker)] += 1);
        }
        self.workers.keys().copied().min_by_key(|&id| sources[usize::from(id)]).unwrap_or_default()
    }

    fn place(&mut self, (port, queue): QueueKey, inlet: Option<Inlet>, worker: WorkerId) {
        self.port(port).sources.entry(queue).or_default().worker = Some(worker);
        if let Some(inlet) = inlet {
            self.workers[&worker].call(move |worker| worker.add_source(inlet));
        }
    }

    pub fn start_source(&mut self, (id, queue): QueueKey, mut source: Box<dyn Source>) {
        let direct = source.reader().map(|_| Box::default());
        let port = self.port(id);
        let record = port.sources.entry(queue).or_default();
        let (counters, watcher, rest) = (record.counters.clone(), source.route_watcher(), record.rest.take());
        let inlet =
            Inlet { port: port.shared.clone(), queue, source, counters, watcher, direct, rest, follow_ups: Vec::new() };
        let worker = port.settings.worker.or(record.worker).unwrap_or_else(|| self.least_crowded());
        self.place((id, queue), Some(inlet), worker);
    }

    pub fn worker_of(&self, (port, queue): QueueKey) -> Option<&Handle> {
        self.workers.get(&self.ports.get(&port)?.sources.get(&queue)?.worker?)
    }

    /// Takes a source from its worker, which has then finished every batch of it.
    pub fn take_source(&self, key: QueueKey) -> Option<Inlet> {
        self.worker_of(key)?.call(move |worker| worker.remove_source(key))
    }

    pub fn move_source(&mut self, key: QueueKey, to: WorkerId) {
        if self.worker_of(key).is_some_and(|from| !std::ptr::eq(from, &self.workers[&to])) {
            let inlet = self.take_source(key);
            self.place(key, inlet, to);
        }
    }

    /// Has a worker ring the sink's bell if it is owed an interrupt. Only workers can ring safely.
    pub fn notify(&self, mut sink: Box<dyn Sink>) -> Box<dyn Sink> {
        let Some(worker) = self.workers.values().next() else { return sink };
        worker.call(move |worker| {
            worker.notify(&mut *sink);
            sink
        })
    }

    /// Makes sure that some worker looks at each of the port's backlogs, after its queues changed.
    pub fn assign_drainers(&self, port: &Arc<SharedPort>) {
        let any = self.workers.keys().next().copied();
        let drainers = port.receiver().assign_drainers(|now| now.filter(|id| self.workers.contains_key(id)).or(any));
        for (queue, worker) in drainers {
            let port = port.clone();
            self.workers[&worker].send(move |worker| worker.drain(port, queue));
        }
    }
}
