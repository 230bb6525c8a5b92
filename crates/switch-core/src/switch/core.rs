//! A whole switch.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity};

use super::state::SwitchState;
use super::{PortHandle, SwitchError};
use crate::policy::{Network, Policy, VlanSet};
use crate::port::BacklogOwner;
use crate::sync::lock;
use crate::worker::WorkerHandle;
use crate::{
    DropReason, Forwarder, PolledWorker, Polling, PortEvent, PortId, PortSettings, RemoteHalf, Stages, Tick, WorkerId,
    WorkerReport,
};

/// All that can change about a port while it runs.
#[derive(Default)]
pub struct PortConfig {
    pub settings: PortSettings,
    pub policy: Policy,
    pub stages: Stages,
}

/// The remote halves that have yet to confirm a change.
pub struct Unconfirmed(Vec<Arc<dyn RemoteHalf>>, Instant);

impl Unconfirmed {
    /// Returns once all have confirmed it, or have had their chance.
    pub fn wait(self) {
        self.0.iter().for_each(|half| half.await_answers(self.1));
    }
}

/// A set of ports, and the workers that move frames between them. Clones are the same switch.
#[derive(Clone)]
pub struct SwitchCore(Arc<Mutex<SwitchState>>);

impl SwitchCore {
    /// A switch with no ports and no workers yet.
    pub fn new(forwarder: impl Forwarder + 'static) -> Self {
        Self(Arc::new(Mutex::new(SwitchState::new(Box::new(forwarder)))))
    }

    fn lock(&self) -> MutexGuard<'_, SwitchState> {
        lock(&self.0)
    }

    /// Needs a worker. The port lasts until it and its `PortQueues` are dropped.
    pub fn add_port(&self, name: &str, settings: PortSettings) -> Result<PortHandle, SwitchError> {
        let shared = self.lock().add_port(name, settings)?;
        Ok(PortHandle::new(self.0.clone(), shared))
    }

    pub fn network(&self, name: Option<&str>) -> Network {
        name.map_or(Network::UNNAMED, |name| self.lock().networks.get(name))
    }

    /// Changes all of the ports or none, and returns once that is in force in this process.
    pub fn configure(&self, changes: Vec<(PortHandle, PortConfig)>) -> Result<Unconfirmed, SwitchError> {
        // Bound before the lock is taken, and so dropped after it: the last handle of a port removes it.
        let (ports, configs): (Vec<_>, Vec<_>) = changes.into_iter().unzip();
        let mut state = self.lock();
        for PortConfig { settings, policy, .. } in &configs {
            state.check_pin(settings)?;
            if policy.network == Network::EXCESS {
                return Err(SwitchError::TooManyNetworks);
            }
        }
        let mut policies = Vec::new();
        let mut halves = Vec::new();
        let mut moved = Vec::new();
        for (port, PortConfig { settings, policy, stages }) in ports.iter().zip(configs) {
            let owner =
                policy.wire.map_or(BacklogOwner::Network(policy.network.id), |_| BacklogOwner::WireEnd(port.id()));
            port.shared().receiver().set_share(state.pool.share_of(owner));
            port.shared().delay_line().set_share(state.delay_pool.share_of(owner));
            port.replace_stages(stages);
            port.shared().review_pacing();
            state.assign_line_drainer(port.shared());
            if !std::mem::replace(&mut state.port(port.id()).policy, policy.clone()).admits_the_same(&policy) {
                moved.push((port, if policy.is_down { DropReason::LinkDown } else { DropReason::NoDestination }));
            }
            state.apply_settings(port.id(), settings);
            if let Some(half) = state.port(port.id()).remote_half.clone() {
                half.configure(settings);
                halves.push(half);
            }
            policies.push((port.id(), policy));
        }
        state.forwarder.set_policies(policies, &|| state.settle());
        for (port, reason) in moved {
            port.shared().discard_delayed(reason);
        }
        for port in &ports {
            state.tell_stages(port.id());
        }
        Ok(Unconfirmed(halves, Instant::now()))
    }

    /// Keeps ports without VLAN keys out of these VLANs, which ports name that do not run. It replaces the last call's.
    pub fn reserve_vlans(&self, vlans: Vec<(Network, VlanSet)>) {
        let state = self.lock();
        state.forwarder.reserve_vlans(vlans, &|| state.settle());
    }

    /// It gets each event with its port's name. Workers call it, so it must not wait. Only the first call counts.
    pub fn set_event_listener(&self, listener: impl Fn(&str, PortEvent) + Send + Sync + 'static) {
        self.lock().listener.get_or_init(|| Box::new(listener));
    }

    /// Starts a worker thread, bound to `cpu` or else free to use any that this thread may.
    pub fn add_worker(&self, cpu: Option<usize>) -> Result<WorkerId, SwitchError> {
        self.add_worker_as(0, cpu)
    }

    /// Like `add_worker`, with the first free number from `id` on.
    pub fn add_worker_as(&self, id: WorkerId, cpu: Option<usize>) -> Result<WorkerId, SwitchError> {
        let allowed = sched_getaffinity(None).map_err(io::Error::from)?;
        if let Some(cpu) = cpu.filter(|&cpu| cpu >= CpuSet::MAX_CPU || !allowed.is_set(cpu)) {
            return Err(SwitchError::ForeignCpu(cpu));
        }
        let mut state = self.lock();
        let preparation = state.preparation;
        state.add_worker(id, |id, forwarder, ports| {
            let handle = WorkerHandle::spawn(id, cpu, forwarder, ports)?;
            preparation.map_or(Ok(()), |prepare| handle.call(move |_| prepare()))?;
            Ok((handle, id))
        })
    }

    /// Has each worker thread that starts from now on call `prepare` before it gets a queue.
    pub fn prepare_workers(&self, prepare: fn() -> io::Result<()>) {
        self.lock().preparation = Some(prepare);
    }

    /// For the workers that start from now on.
    pub fn set_polling(&self, polling: Polling) {
        self.lock().polling = polling;
    }

    /// Adds a worker that runs only when the caller steps it.
    pub fn add_polled_worker(&self) -> Result<PolledWorker, SwitchError> {
        self.lock().add_worker(0, WorkerHandle::polled)
    }

    /// Hands the worker's queues to the others, and ends it.
    pub fn remove_worker(&self, id: WorkerId) -> Result<(), SwitchError> {
        let handle = self.lock().remove_worker(id)?;
        drop(handle);
        Ok(())
    }

    /// Has another worker read a source, unless its port is pinned. No frame is lost or overtaken.
    pub fn move_source(&self, port: PortId, queue: u16, to: WorkerId) {
        let mut state = self.lock();
        if state.workers.contains_key(&to) && state.ports.get(&port).is_some_and(|it| it.settings.worker.is_none()) {
            state.move_source((port, queue), to);
        }
    }

    /// Ends every suspicion of slow memory, and every pause for it.
    pub fn forget_stalls(&self) {
        let state = self.lock();
        // A worker's present batch may still blame a port.
        state.workers.values().for_each(|worker| worker.call(|_| {}));
        state.ports.values().for_each(|port| port.shared.stalls.forget());
        state.workers.values().for_each(|worker| worker.call(|worker| worker.forget_stalls()));
    }

    /// Has every worker move no frame until it is called again with `false`. Queues can still start and stop.
    pub fn hold(&self, is_held: bool) {
        self.lock().workers.values().for_each(|worker| worker.call(move |worker| worker.hold(is_held)));
    }

    pub fn workers(&self) -> Vec<WorkerReport> {
        let report = |(&id, handle): (&WorkerId, &WorkerHandle)| {
            // A message makes it note its CPU.
            handle.send(|_| {});
            let [busy, polling] =
                [&handle.counters.busy, &handle.counters.polling].map(|it| Duration::from_nanos(it.get()));
            let asleep = (Tick::now() - handle.started).saturating_sub(busy + polling);
            WorkerReport {
                id,
                cpu: handle.counters.cpu.get() as usize,
                is_bound: handle.is_bound,
                busy,
                polling,
                asleep,
            }
        };
        self.lock().workers.iter().map(report).collect()
    }
}
