//! The device as its VMM starts and stops it.
//!
//! A VMM stops the queues in the same way for a pause and for a reset. Only where they start again tells the two apart.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rustix::event::epoll;
use serde::{Deserialize, Serialize};
use vuswitch_core::{Fault, PortQueues, Warning, WarningKind};
use vuswitch_port_runtime::lock;
use vuswitch_vhost_port::{VhostUserProtocolFeatures, VirtioDevice};
use vuswitch_virtio_net::{Features, QueueSetup, SourceHook};
use vuswitch_virtqueue::{Backing, RingBase, RingLayout};

use crate::device::{ANYTHING, FROM_GUEST, GUEST_KICK, VsockDevice};
use crate::queue;
use crate::task::VsockTask;

const STREAMS: Features = Features(1 << 0);
const SEQPACKETS: Features = Features(1 << 1);
/// It has no `LOG_ALL`: no connection could follow its guest to another host.
const OFFER: Features = Features::all_of(&[
    STREAMS,
    SEQPACKETS,
    Features::ANY_LAYOUT,
    Features::INDIRECT_DESC,
    Features::EVENT_IDX,
    Features::PROTOCOL_FEATURES,
    Features::VERSION_1,
    Features::RING_PACKED,
]);

/// What is known of each queue that has stopped. This is a stored form.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct QueueHistory {
    /// Its size and addresses, and its position.
    stopped_at: [Option<([u64; 4], u16)>; 2],
    /// It has started elsewhere, and it has started where a new one would.
    has_moved: [bool; 2],
    looks_new: [bool; 2],
}

fn place_of(layout: RingLayout) -> [u64; 4] {
    [layout.size.into(), layout.descriptors, layout.driver, layout.device]
}

pub struct VsockRings {
    core: PortQueues,
    device: Arc<Mutex<VsockDevice>>,
    history: Arc<Mutex<QueueHistory>>,
    /// The queues that run, are paused or have failed to start, as bits.
    present: u128,
}

impl VsockRings {
    pub fn new(mut core: PortQueues, device: Arc<Mutex<VsockDevice>>, history: Arc<Mutex<QueueHistory>>) -> Self {
        core.start_task(VsockTask::boxed(&device));
        Self { core, device, history, present: 0 }
    }

    /// Call when both queues have started.
    fn resume(&mut self) {
        let QueueHistory { has_moved, looks_new, .. } = std::mem::take(&mut *lock(&self.history));
        let mut device = lock(&self.device);
        // In doubt the connections are lost, because the guest may have reused the pages of its lanes.
        if has_moved.contains(&true) || looks_new == [true; 2] {
            device.forget_guest();
        }
        device.carry_on();
        drop(device);
        self.core.declare_up(true);
        // A fault has put the last one to rest.
        self.core.start_task(VsockTask::boxed(&self.device));
    }
}

impl VsockDevice {
    fn carry_on(&mut self) {
        self.member.access.memory.set(self.queues[FROM_GUEST].as_ref().map(|queue| queue.setup().memory.clone()));
        self.is_running = true;
        self.may_owe_interrupts = true;
        self.table.ids().into_iter().for_each(|id| self.table.poll(id));
        self.member.needs_review.store(true, SeqCst);
        self.member.access.wake(None);
    }
}

impl VirtioDevice for VsockRings {
    fn core(&self) -> &PortQueues {
        &self.core
    }

    fn core_mut(&mut self) -> &mut PortQueues {
        &mut self.core
    }

    fn features(&self) -> Features {
        OFFER
    }

    fn front_ends_features(&self) -> Features {
        Features::empty()
    }

    /// After a crash of the switch, QEMU goes on with the protocol that it had agreed on. So this needs no agreement.
    fn protocol_features(&self, _: bool) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::CONFIG
    }

    fn config_space(&self) -> Vec<u8> {
        u64::from(lock(&self.device).options.cid).to_le_bytes().to_vec()
    }

    fn start(
        &mut self,
        setup: QueueSetup,
        _: &mut dyn Iterator<Item = Backing<'_>>,
        hook: Option<Box<dyn SourceHook>>,
    ) -> Result<(), Fault> {
        let index = usize::from(setup.number);
        let mut device = lock(&self.device);
        // The queue of events is the VMM's, and only a migration would use it.
        if index >= device.queues.len() {
            return Ok(());
        }
        let running = device.queues.iter().flatten().map(|queue| queue.setup().layout);
        RingLayout::check_apart(running.chain([setup.layout]), setup.features.of_ring())?;
        let mut history = lock(&self.history);
        if let RingBase::Claimed(position) = setup.base {
            history.has_moved[index] |= history.stopped_at[index] != Some((place_of(setup.layout), position));
            history.looks_new[index] = position == setup.features.fresh_position();
        }
        drop(history);
        let queue = queue::open(setup)?;
        device.watch(&queue.setup().kick, if index == FROM_GUEST { GUEST_KICK } else { ANYTHING })?;
        device.queues[index] = Some(queue);
        if index == FROM_GUEST {
            device.hook = hook;
        }
        let are_both_there = device.queues.iter().all(Option::is_some);
        drop(device);
        self.present |= 1 << index;
        if are_both_there && !self.core.is_faulted() {
            self.resume();
        }
        Ok(())
    }

    fn fail(&mut self, number: u16, cause: Fault) {
        self.present |= 1 << number;
        lock(&self.device).give_up();
        self.core.fail(&Warning { kind: WarningKind::of(&cause), text: format!("queue {number}: {cause}") }.into());
    }

    fn position(&self, number: u16) -> Option<u16> {
        Some(lock(&self.device).queues.get(usize::from(number))?.as_ref()?.position())
    }

    fn pause(&mut self, number: u16) -> Option<u16> {
        let mut device = lock(&self.device);
        let queue = device.queues.get_mut(usize::from(number))?.take()?;
        device.halt();
        // The VMM has the eventfd too, so closing ours would not do this.
        let _ = epoll::delete(&device.epoll, &queue.setup().kick);
        let hook = device.hook.take_if(|_| usize::from(number) == FROM_GUEST);
        // Unmapping can be slow, so it must not hold up a worker.
        drop(device);
        drop(hook);
        lock(&self.history).stopped_at[usize::from(number)] = Some((place_of(queue.setup().layout), queue.position()));
        Some(queue.position())
    }

    fn stop(&mut self, number: u16) {
        self.pause(number);
        let was_present = self.present != 0;
        self.present &= !(1 << number);
        if was_present && self.present == 0 {
            self.core.declare_up(false);
        }
    }

    fn are_all_stopped(&self) -> bool {
        self.present == 0
    }
}

impl Drop for VsockRings {
    fn drop(&mut self) {
        self.pause(0);
        self.pause(1);
        lock(&self.device).give_up();
    }
}
