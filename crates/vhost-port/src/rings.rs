//! Keeps a port's running queues in step with what its front end has said.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use vuswitch_core::{Fault, InterruptLine, Warning, WarningKind};
use vuswitch_virtio_net::{Features, QueueSetup, SourceHook};
use vuswitch_virtqueue::{RingBase, RingLayout};

use crate::call::{self, CallFd};
use crate::config_space::{CONTROL_QUEUE, serve_control_queue};
use crate::device::VirtioDevice;
use crate::error::MessageError;
use crate::eventfd_thread::EventfdThread;
use crate::memory::{LogFile, MemoryTable, ReserveClass};
use crate::negotiated::{Negotiated, RingState};
use crate::saved::SavedRings;
use crate::sharing;
use vuswitch_port_runtime::{FdExporter, InheritedFds, MAX_QUEUE_PAIRS};

#[derive(Default)]
pub(crate) struct RingHandles {
    pub kick: Option<Arc<OwnedFd>>,
    call: Option<CallFd>,
    /// In place of the core, for the control queue.
    server: Option<EventfdThread>,
}

pub(crate) struct Rings<D> {
    /// First, so that the queues stop before anything that they use is closed on this thread.
    pub device: D,
    pub state: Negotiated,
    pub memory: MemoryTable,
    pub log: Option<LogFile>,
    /// We send nothing on it, but User-Mode Linux removes its NIC when it closes.
    pub backend_channel: Option<OwnedFd>,
    handles: Vec<RingHandles>,
    call_relay: Option<EventfdThread>,
}

impl<D: VirtioDevice> Rings<D> {
    pub fn new(device: D) -> Self {
        Self {
            device,
            state: Negotiated::default(),
            memory: MemoryTable::default(),
            log: None,
            backend_channel: None,
            handles: Vec::new(),
            call_relay: None,
        }
    }

    pub fn save(&self, exporter: &mut FdExporter) -> SavedRings {
        let mut state = self.state.clone();
        for (number, (ring, handles)) in (0..).zip(state.rings.iter_mut().zip(&self.handles)) {
            // The control queue runs on while the workers are on hold, so only its ring will know its position.
            let base = if handles.server.is_some() { RingBase::Claimed } else { RingBase::Known };
            ring.base = self.device.position(number).map(base).or(ring.base);
        }
        let eventfds = self.handles.iter().map(|it| {
            [it.kick.as_ref(), it.call.as_ref().map(|call| &call.descriptor)].map(|fd| Some(exporter.keep(fd?)))
        });
        SavedRings {
            state: state.into(),
            eventfds: eventfds.collect(),
            backend_channel: self.backend_channel.as_ref().map(|fd| exporter.keep(fd)),
            mtu: self.device.core().announced_mtu(),
            memory: self.memory.files().map(|(spec, file)| (spec.into(), exporter.keep(file))).collect(),
            log: self.log.as_ref().map(|it| (exporter.keep(&it.file), it.offset, it.size)),
        }
    }

    /// Call on new rings.
    pub fn restore(&mut self, saved: SavedRings, inherited: &mut InheritedFds) -> Result<(), MessageError> {
        self.memory.reserve_class = ReserveClass::Inherited;
        for (spec, file) in saved.memory {
            self.memory.add(spec.into(), inherited.claim(file)?)?;
        }
        if let Some((file, offset, size)) = saved.log {
            self.log = Some(self.memory.map_log(inherited.claim(file)?, offset, size)?);
        }
        self.memory.reserve_class = ReserveClass::HasRun;
        self.device.core_mut().identify_guest(self.memory.guest_id());
        for eventfds in saved.eventfds {
            let [kick, call] = eventfds.map(|fd| fd.map(|fd| inherited.claim(fd)).transpose());
            let call = call?.map(CallFd::new).transpose()?;
            self.handles.push(RingHandles { kick: kick?.map(Arc::new), call, ..RingHandles::default() });
        }
        self.restart_call_relay()?;
        self.backend_channel = saved.backend_channel.map(|fd| inherited.claim(fd)).transpose()?;
        self.state = saved.state.into();
        self.state.rings.resize_with(self.handles.len(), RingState::default);
        self.device.core_mut().set_announced_mtu(saved.mtu);
        self.refresh();
        Ok(())
    }

    pub fn descriptor_count(&self) -> usize {
        let of_call = |call: &CallFd| 1 + usize::from(call.needs_relay());
        let of_ring = |it: &RingHandles| usize::from(it.kick.is_some()) + it.call.as_ref().map_or(0, of_call);
        let others = usize::from(self.log.is_some()) + usize::from(self.backend_channel.is_some());
        self.memory.files().len() + self.handles.iter().map(of_ring).sum::<usize>() + others
    }

    /// Checks a front end's ring number.
    pub fn index(&mut self, number: u32) -> Result<usize, MessageError> {
        let index = number as usize;
        if index >= 2 * MAX_QUEUE_PAIRS {
            return Err(MessageError::QueueOutOfRange(number));
        }
        if index >= self.handles.len() {
            self.handles.resize_with(index + 1, RingHandles::default);
            self.state.rings.resize_with(index + 1, RingState::default);
        }
        Ok(index)
    }

    pub fn set_call(&mut self, index: usize, call: Option<CallFd>) -> Result<(), MessageError> {
        let affects_relay = call.iter().chain(&self.handles[index].call).any(CallFd::needs_relay);
        self.change(index, |_, handles| handles.call = call);
        if affects_relay { self.restart_call_relay() } else { Ok(()) }
    }

    fn restart_call_relay(&mut self) -> Result<(), MessageError> {
        self.call_relay = None;
        let calls = self.handles.iter().filter_map(|handles| handles.call.as_ref());
        self.call_relay = call::relay(calls).map_err(MessageError::NoRelay)?;
        Ok(())
    }

    fn is_control_queue(&self, index: usize) -> bool {
        index == CONTROL_QUEUE && self.state.has_read_config && self.state.features.contains(Features::CTRL_VQ)
    }

    pub fn is_running(&self, index: usize) -> bool {
        self.device.position(index as u16).is_some()
    }

    /// Changes one ring while no worker has it, and then starts or stops it as its state demands.
    pub fn change(&mut self, index: usize, change: impl FnOnce(&mut RingState, &mut RingHandles)) {
        self.pause(index);
        change(&mut self.state.rings[index], &mut self.handles[index]);
        self.resume(index);
    }

    /// Moves every ring to the present memory, log and features.
    pub fn refresh(&mut self) {
        (0..self.handles.len()).for_each(|index| self.change(index, |_, _| {}));
    }

    /// Like `refresh`, but through a full stop, which also clears the port's fault and backlogs.
    pub fn restart(&mut self) {
        (0..self.handles.len()).for_each(|index| self.stop(index));
        self.refresh();
    }

    /// Stops every ring, but keeps its position: QEMU may ask for that after a reset.
    pub fn reset(&mut self) {
        (0..self.handles.len()).for_each(|index| self.change(index, |ring, _| ring.is_started = false));
    }

    /// Stops a ring for good, and returns its position.
    pub fn hand_over(&mut self, index: usize) -> u16 {
        self.change(index, |ring, _| ring.is_started = false);
        let base = self.state.rings[index].base;
        if let (Some(RingBase::Known(_)), Ok(setup)) = (base, self.setup(index)) {
            setup.hand_over();
        }
        // QEMU frees its log now. If the guest starts again within the migration, another log follows.
        if self.state.features.contains(Features::LOG_ALL) && !self.state.rings.iter().any(|ring| ring.is_started) {
            self.log = None;
        }
        base.map_or(0, RingBase::position)
    }

    fn pause(&mut self, index: usize) {
        self.handles[index].server = None;
        if let Some(position) = self.device.pause(index as u16) {
            self.state.rings[index].base = Some(RingBase::Known(position));
        }
    }

    fn stop(&mut self, index: usize) {
        self.pause(index);
        self.device.stop(index as u16);
    }

    fn resume(&mut self, index: usize) {
        let ring = &self.state.rings[index];
        // Without protocol features there is no message to enable a ring.
        let is_enabled = ring.is_enabled || !self.state.features.contains(Features::PROTOCOL_FEATURES);
        if !(ring.is_started && is_enabled && ring.size != 0 && ring.addresses.is_some()) {
            return self.stop(index);
        }
        // QEMU starts rings before it sends the log, and no write may go unlogged.
        if ring.log_address.is_some() && self.state.features.contains(Features::LOG_ALL) && self.log.is_none() {
            return self.device.core().log().info(format_args!("queue {index} waits for the dirty log (SET_LOG_BASE)"));
        }
        if self.device.are_all_stopped() {
            self.memory.heal();
        }
        // Addresses and sizes come from the guest, so a bad one is a fault that its reset clears.
        if let Err(cause) = self.start(index) {
            self.device.fail(index as u16, cause);
        }
    }

    fn start(&mut self, index: usize) -> Result<(), Fault> {
        let setup = self.setup(index)?;
        let log = self.device.core().log().clone();
        self.device.core().note_features(setup.features.0);
        if self.is_control_queue(index) {
            let queue = self.device.start_control(setup.clone())?;
            self.handles[index].server = Some(serve_control_queue(queue, setup, log)?);
        } else {
            let receive = if index == 1 { self.setup(0).ok() } else { None };
            let check = receive.and_then(|receive| sharing::check([receive, setup.clone()], &self.memory, &log));
            self.device.start(setup, &mut self.memory.backings(), check.map(|it| it as Box<dyn SourceHook>))?;
        }
        self.memory.reserve_class = ReserveClass::HasRun;
        Ok(())
    }

    fn layout(&self, index: usize) -> Result<RingLayout, Fault> {
        let ring = &self.state.rings[index];
        let [descriptors, driver, device] = ring.addresses.ok_or("the ring has no address")?.map(|address| {
            self.memory.guest_address(address).ok_or_else(|| {
                let text = format!(
                    "the ring at address {address:#x} is outside the guest's shared memory; all of it needs share=on"
                );
                Warning { kind: WarningKind::MemoryNotShared, text }
            })
        });
        Ok(RingLayout { size: ring.size, descriptors: descriptors?, driver: driver?, device: device? })
    }

    fn setup(&self, index: usize) -> Result<QueueSetup, Fault> {
        let ring = &self.state.rings[index];
        let handles = &self.handles[index];
        let layout = self.layout(index)?;
        let features = self.state.features;
        let log = self.log.as_ref().map(|it| it.log.clone()).filter(|_| features.contains(Features::LOG_ALL));
        Ok(QueueSetup {
            number: index as u16,
            features,
            memory: self.memory.current.clone(),
            layout,
            base: ring.base.unwrap_or(RingBase::Claimed(features.fresh_position())),
            kick: handles.kick.clone().ok_or("the ring has no kick eventfd")?,
            call: handles.call.as_ref().map(|call| InterruptLine::Eventfd(call.eventfd.clone())),
            log: log.map(|log| (log, ring.log_address.unwrap_or(layout.device))),
        })
    }
}
