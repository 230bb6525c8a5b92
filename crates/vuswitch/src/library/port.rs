//! The NIC of a guest in this process.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use vuswitch_core::PortState;
use vuswitch_port_runtime::MAX_QUEUE_PAIRS;
use vuswitch_strategy_copy::Copier;
use vuswitch_vhost_port::FeatureOffer;
use vuswitch_virtio_net::{Features, NicQueues, QueueSetup, SourceHook};
use vuswitch_virtqueue::{DirtyLog, RingBase};

use super::invalid;
use crate::{Memory, Queue};

/// The virtio feature bits that the switch implements, for a VMM to offer: the ring layouts and their options,
/// mergeable buffers and the offloads. Later releases may add to them, so mask them where guests migrate.
///
/// The control queue, multiqueue, the MAC address and the status are the VMM's own to add. One that keeps its
/// queues in `virtio-queue` must leave out `VIRTIO_F_RING_PACKED`.
pub fn features() -> u64 {
    use Features as F;
    let vmms_own =
        F::all_of(&[F::STATUS, F::CTRL_VQ, F::GUEST_ANNOUNCE, F::MQ, F::MTU, F::LOG_ALL, F::PROTOCOL_FEATURES]);
    (FeatureOffer::default().features() & !vmms_own).0
}

/// The NIC of one guest. Queue `2n` receives, and queue `2n + 1` transmits.
///
/// Every method returns once its change is in force. Dropping the port removes it from its switch, and returns
/// once no worker touches the guest's memory.
#[must_use = "dropping a port removes it"]
pub struct Port {
    queues: NicQueues<Copier>,
    memory: Memory,
    log: Option<Arc<DirtyLog>>,
    started: BTreeMap<u16, (Queue, Features)>,
    is_paused: bool,
    /// Keeps the port in its switch. It is dropped after the queues.
    _lease: Box<dyn Send + Sync>,
}

/// A port's counters since it was added. They reflect every finished batch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Frames taken from the guest.
    pub rx_frames: u64,
    /// Frames delivered to the guest.
    pub tx_frames: u64,
    /// Frames dropped, under the reasons that `vuswitch ports` names.
    pub drops: BTreeMap<&'static str, u64>,
    /// What the guest did wrong, if that has stopped the port. A reset clears it.
    pub fault: Option<String>,
}

impl Report {
    pub(crate) fn of(port: &vuswitch_core::PortHandle) -> Self {
        let report = port.report();
        let drops = report.drops();
        let of_core = vuswitch_core::DropReason::ALL.map(|reason| reason.name());
        let reasons = of_core.into_iter().chain(vuswitch_stages::drop_advice().map(|it| it.reason));
        Self {
            rx_frames: report.ingress.frames,
            tx_frames: report.egress.frames,
            drops: reasons.filter_map(|reason| Some((reason, *drops.get(reason)?))).collect(),
            fault: if let PortState::Faulted(cause) = report.state { Some(cause) } else { None },
        }
    }
}

impl Port {
    pub(crate) fn new(port: &vuswitch_core::PortHandle, memory: Memory, lease: Box<dyn Send + Sync>) -> Self {
        let mut port = Self {
            queues: NicQueues::new(port.connect(), Copier),
            memory,
            log: None,
            started: BTreeMap::new(),
            is_paused: false,
            _lease: lease,
        };
        port.identify_guest();
        port
    }

    /// Ports with the same memory are one guest's, and share their addresses. No file has this device number.
    fn identify_guest(&mut self) {
        self.queues.core.identify_guest(self.memory.0.host_address().map(|address| [u64::MAX, 0, address as u64]));
    }

    /// Starts a queue, in place of any that has its index. `features` are those that the driver accepted.
    ///
    /// With several pairs, start those that the driver has enabled, and stop the others.
    ///
    /// # Errors
    /// If the index is beyond 64 pairs, or the ring is not valid, which is the guest's fault and stops its port.
    pub fn start_queue(&mut self, index: u16, features: u64, queue: Queue) -> io::Result<()> {
        if usize::from(index) >= 2 * MAX_QUEUE_PAIRS {
            return Err(invalid(format!("there is no queue {index}; a port has at most {MAX_QUEUE_PAIRS} pairs")));
        }
        self.queues.pause(index);
        self.started.insert(index, (queue, Features(features)));
        if self.is_paused { Ok(()) } else { self.run(index) }
    }

    /// Stops a queue, and returns its position if it had been started.
    pub fn stop_queue(&mut self, index: u16) -> Option<u16> {
        let position = self.queues.stop(index).or(self.position(index));
        self.started.remove(&index);
        position
    }

    /// Stops every queue, for a reset of the device. The port forgets its addresses and its fault.
    pub fn reset(&mut self) {
        while let Some(&index) = self.started.keys().next() {
            self.stop_queue(index);
        }
    }

    /// Leaves the guest's memory alone until [`resume`](Self::resume). Frames for the guest wait for up to 100 ms.
    pub fn pause(&mut self) {
        self.is_paused = true;
        for (&index, (queue, _)) in &mut self.started {
            queue.position = self.queues.pause(index).or(queue.position);
        }
    }

    /// Carries on after [`pause`](Self::pause).
    ///
    /// # Errors
    /// If a ring is not valid in the port's present memory. That stops the port.
    pub fn resume(&mut self) -> io::Result<()> {
        self.is_paused = false;
        let waiting: Vec<_> = self.started.keys().copied().filter(|&it| self.queues.position(it).is_none()).collect();
        waiting.into_iter().try_for_each(|index| self.run(index))
    }

    /// Where a started queue stands. No buffer is in flight in a paused port, so this is both its next available
    /// and its next used index. A packed ring's has the wrap counter in bit 15.
    pub fn position(&self, index: u16) -> Option<u16> {
        let (queue, features) = self.started.get(&index)?;
        Some(self.queues.position(index).or(queue.position).unwrap_or(features.fresh_position()))
    }

    /// Replaces the guest's memory, and lets go of the old one. No frame is lost.
    ///
    /// # Errors
    /// As for [`resume`](Self::resume).
    pub fn set_memory(&mut self, memory: Memory) -> io::Result<()> {
        self.while_paused(|port| {
            port.memory = memory;
            port.identify_guest();
        })
    }

    /// Calls `mark` with the guest address and the length of every range that the switch writes, after the write.
    /// It may be told of more. The rules for [`Queue::interrupt_by_callback`] hold for it too.
    ///
    /// # Errors
    /// As for [`resume`](Self::resume).
    pub fn track_dirty_pages(&mut self, mark: impl Fn(u64, u64) + Send + Sync + 'static) -> io::Result<()> {
        self.while_paused(|port| port.log = Some(Arc::new(DirtyLog::calling(mark))))
    }

    /// Ends [`track_dirty_pages`](Self::track_dirty_pages), which slows delivery.
    ///
    /// # Errors
    /// As for [`resume`](Self::resume).
    pub fn stop_tracking_dirty_pages(&mut self) -> io::Result<()> {
        self.while_paused(|port| port.log = None)
    }

    /// The port's name in its switch.
    pub fn name(&self) -> &str {
        self.queues.core.log().name()
    }

    /// The port's counters and fault.
    pub fn report(&self) -> Report {
        Report::of(self.queues.core.port())
    }

    fn while_paused(&mut self, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        let was_paused = self.is_paused;
        self.pause();
        change(self);
        if was_paused { Ok(()) } else { self.resume() }
    }

    fn run(&mut self, index: u16) -> io::Result<()> {
        let (queue, features) = &self.started[&index];
        let setup = QueueSetup {
            number: index,
            features: *features,
            memory: self.memory.0.clone(),
            layout: queue.layout,
            base: RingBase::Known(queue.position.unwrap_or(features.fresh_position())),
            kick: queue.kick.clone(),
            call: queue.call.clone(),
            log: self.log.clone().map(|log| (log, queue.layout.device)),
        };
        let outcome = self.queues.start::<dyn SourceHook>(setup, std::iter::empty(), None);
        outcome.map_err(|error| invalid(self.queues.fail(index, error.into())))
    }
}

super::opaque_debug!(Port);
