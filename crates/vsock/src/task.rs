//! The port's task: what a worker does for one guest in one turn.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::epoll;
use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};
use vuswitch_core::{Budget, Fault, InterruptLine, Interrupts, Notifications, Task, TaskProgress, Tick};
use vuswitch_guest_abi::agent::ToAgent;
use vuswitch_port_runtime::lock;
use vuswitch_rdma::Engine;
use vuswitch_virtqueue::{GuestMemory, RingError};
use zerocopy::FromBytes;

use crate::agent::adapters;
use crate::connection::{EndKind, FIRST_ID, GuestEnd, GuestPhase};
use crate::device::{FROM_GUEST, GATEWAY, GUEST_KICK, TO_GUEST, VsockDevice, VsockRefusal};
use crate::packet::{LONGEST_PAYLOAD, PacketHeader, op};
use crate::table::StreamEntry;
use crate::turn::{StreamFailure, StreamFate, StreamTurn, TurnTools};

/// With so many resets to deliver, the guest's packets stay in its ring (5.10.6.1.1).
const MOST_RESETS: usize = 256;
/// Beyond so many lanes, one that has been idle for `IDLE_LOOKS` waits for its doorbell although the worker polls on.
const ALWAYS_POLLED: usize = 16;
const IDLE_LOOKS: u32 = 64;
const LOOKS_OF_A_TURN: usize = 64;
/// A guest only frees a doorbell that comes back, so one interrupt serves for so many.
const MOST_UNSIGNALLED: usize = 16;
/// While its turns are full, a task makes the system call for its sockets' events only this often.
const BUSY_EVENT_INTERVAL: Duration = Duration::from_micros(30);
/// A request may take a look at every connection.
const REQUEST_COST: usize = 16 << 10;

pub struct VsockTask {
    device: Arc<Mutex<VsockDevice>>,
    epoll: Arc<OwnedFd>,
    /// The worker would sleep, so the next turn leaves nothing to polling.
    is_parking: bool,
    /// Before this, a turn does not ask the kernel what is new.
    events_due: Tick,
    interrupts: Vec<InterruptLine>,
}

impl VsockTask {
    pub fn boxed(device: &Arc<Mutex<VsockDevice>>) -> Box<Self> {
        let epoll = lock(device).epoll.clone();
        Box::new(Self { device: device.clone(), epoll, is_parking: false, events_due: Tick(0), interrupts: Vec::new() })
    }
}

impl Task for VsockTask {
    fn run(&mut self, budget: Budget, now: Tick) -> Result<TaskProgress, Fault> {
        let mut device = lock(&self.device);
        let mut turn = DeviceTurn {
            budget,
            now,
            is_parking: std::mem::take(&mut self.is_parking),
            events_due: self.events_due,
            done: TaskProgress::default(),
        };
        if let Err(fault) = device.run(&mut turn, &mut self.interrupts) {
            device.give_up();
            return Err(fault);
        }
        turn.done.steps = turn.done.steps.max(self.interrupts.len());
        let has_more = turn.done.room(budget) == 0;
        if !has_more {
            self.events_due = Tick(0);
        } else if now >= self.events_due {
            self.events_due = now + BUSY_EVENT_INTERVAL;
        }
        Ok(TaskProgress { has_more, ..turn.done })
    }
}

impl Notifications for VsockTask {
    fn kick(&self) -> Arc<OwnedFd> {
        self.epoll.clone()
    }

    fn arm(&mut self) -> bool {
        let is_armed = lock(&self.device).arm();
        self.is_parking = !is_armed;
        is_armed
    }

    fn disarm(&mut self) {
        lock(&self.device).disarm();
    }

    fn notify(&mut self, interrupts: &mut Interrupts) {
        self.interrupts.drain(..).for_each(|line| interrupts.add_line(&line));
    }
}

struct DeviceTurn {
    budget: Budget,
    now: Tick,
    is_parking: bool,
    events_due: Tick,
    done: TaskProgress,
}

impl DeviceTurn {
    /// Keeps part of the budget for later work, so that a stream of packets cannot starve it.
    fn share(&self, quarters: usize) -> Budget {
        Budget {
            frames: (self.budget.frames * quarters).div_ceil(4),
            bytes: (self.budget.bytes * quarters).div_ceil(4),
            ..self.budget
        }
    }
}

impl VsockDevice {
    fn run(&mut self, turn: &mut DeviceTurn, interrupts: &mut Vec<InterruptLine>) -> Result<(), Fault> {
        self.read_mail();
        if turn.now >= turn.events_due {
            self.read_events();
        }
        self.hear_gateway(turn.share(1), turn.now, &mut turn.done);
        if let Some(queue) = self.queues[FROM_GUEST].as_ref().filter(|_| self.is_running) {
            let memory = queue.setup().memory.clone();
            let outcome = self.serve_guest(&memory, turn);
            // Lost memory reads as zeroes, so it explains any other error.
            if memory.is_lost(None) {
                return Err(RingError::MemoryLost.into());
            }
            outcome?;
            self.publish(interrupts);
        } else {
            self.tend_agent(turn.now);
        }
        self.tell_gateway();
        Ok(())
    }

    fn read_mail(&mut self) {
        let Some(woken) = self.member.access.take_mail() else { return };
        let calls = std::mem::take(&mut *lock(&self.member.calls));
        for call in calls {
            self.take_call(call);
        }
        woken.into_iter().for_each(|id| self.table.poll(id));
        if self.member.needs_review.swap(false, SeqCst) {
            self.review();
        }
    }

    /// Ends what the ports' keys no longer allow.
    fn review(&mut self) {
        let place = self.directory.place_of(&self.member.access);
        self.is_down = place.is_none();
        let wanted = place.and_then(|place| place.gateway);
        if self.gateway.as_ref().map(|it| &*it.name) != wanted.as_ref().map(|it| it.name()) {
            self.close_gateway();
        }
        self.lacks_gateway = wanted.is_some() && self.gateway.is_none();
        self.next_gateway = Tick(0);
        for id in self.table.ids() {
            let Some((connection, side)) = self.table.get(id) else { continue };
            let sibling = lock(&connection).ends[1 - side].guest().map(|sibling| sibling.access.clone());
            let is_forbidden = sibling.is_some_and(|sibling| {
                let reached = self.directory.sibling(&self.member.access, sibling.cid);
                !reached.is_ok_and(|reached| Arc::ptr_eq(&reached.access, &sibling))
            });
            if self.is_down || is_forbidden {
                self.reset(id);
            }
        }
    }

    /// Says whether there were any.
    fn read_events(&mut self) -> bool {
        let mut events = [MaybeUninit::uninit(); 128];
        let Ok((events, _)) = epoll::wait(&*self.epoll, &mut events, Some(&Timespec::default())) else { return true };
        for event in &*events {
            match event.data.u64() {
                GUEST_KICK => self.hook.iter_mut().for_each(|hook| hook.kicked()),
                GATEWAY => self.gateway.iter_mut().for_each(|gateway| gateway.is_readable = true),
                id @ FIRST_ID.. => {
                    if let Some(entry) = self.table.entries.get(&id)
                        && let EndKind::Socket(socket) = &mut lock(&entry.connection).ends[1 - entry.side].kind
                    {
                        socket.note(event.flags);
                    }
                    self.table.poll(id);
                }
                _ => {}
            }
        }
        !events.is_empty()
    }

    fn serve_guest(&mut self, memory: &GuestMemory, turn: &mut DeviceTurn) -> Result<(), Fault> {
        // First, so that the end of an agent is known before any page of its is touched.
        self.read_packets(memory, turn)?;
        if let Some(agent) = &self.agent {
            self.end_if_shut(agent.connection);
        }
        self.send_resets(turn)?;
        if self.table.has_starved() && self.queues[TO_GUEST].as_ref().is_some_and(|queue| queue.has_buffer()) {
            self.table.feed();
        }
        let budget = turn.share(if self.table.polled() > 0 { 3 } else { 4 });
        if let Some(engine) = &mut self.engine {
            engine.run(&adapters(&self.directory, &self.member), turn.is_parking, budget, turn.now, &mut turn.done);
        }
        self.tend_agent(turn.now);
        // One long packet must not use up the turn in which its bytes could go on.
        let budget = Budget { bytes: turn.budget.bytes.max(turn.done.work + turn.budget.bytes / 2), ..turn.budget };
        for _ in 0..self.table.polled().min(LOOKS_OF_A_TURN) {
            let Some(id) = (turn.done.room(budget) > 0).then(|| self.table.next_polled()).flatten() else { break };
            self.serve_connection(id, memory, budget, turn)?;
        }
        self.send_resets(turn)
    }

    fn end_if_shut(&mut self, id: u64) {
        let is_shut = |entry: &StreamEntry| {
            lock(&entry.connection).ends[entry.side].guest().is_some_and(|guest| guest.vsock.shutdown != 0)
        };
        if self.table.entries.get(&id).is_some_and(is_shut) {
            self.reset(id);
        }
    }

    fn read_packets(&mut self, memory: &GuestMemory, turn: &mut DeviceTurn) -> Result<(), Fault> {
        let mut scratch = std::mem::take(&mut self.scratch);
        let room = &mut scratch[..size_of::<PacketHeader>() + LONGEST_PAYLOAD];
        let outcome = loop {
            let may_read = self.resets.len() < MOST_RESETS && turn.done.room(turn.share(2)) > 0;
            let Some(queue) = self.queues[FROM_GUEST].as_mut().filter(|_| may_read) else { break Ok(()) };
            let mut descriptors = 0;
            let len = match queue.take(room, &mut descriptors) {
                Ok(Some(len)) => len,
                Ok(None) => break Ok(()),
                Err(error) => break Err(error.in_queue(FROM_GUEST as u16)),
            };
            turn.done.walk(descriptors);
            let is_doorbell = PacketHeader::read_from_bytes(&room[..len]).is_ok_and(|it| it.op == op::CREDIT_UPDATE);
            self.unsignalled += if is_doorbell { 1 } else { MOST_UNSIGNALLED };
            let Ok((header, rest)) = PacketHeader::read_from_prefix(&room[..len]) else {
                turn.done.step(0);
                self.counters.refuse(VsockRefusal::BadStream);
                continue;
            };
            let payload = &rest[..rest.len().min(header.len as usize)];
            turn.done.take(payload.len());
            turn.done.work += if header.op == op::REQUEST { REQUEST_COST } else { rest.len() - payload.len() };
            self.take_packet(header, payload, memory);
        };
        self.scratch = scratch;
        outcome
    }

    fn send_resets(&mut self, turn: &mut DeviceTurn) -> Result<(), Fault> {
        let Some(queue) = &mut self.queues[TO_GUEST] else { return Ok(()) };
        while let Some(&header) = self.resets.front().filter(|_| turn.done.room(turn.budget) > 0) {
            let mut descriptors = 0;
            if queue.put([&[], &[]], &mut |_| header, &mut descriptors)?.is_none() {
                break;
            }
            self.resets.pop_front();
            turn.done.walk(descriptors);
            turn.done.step(0);
        }
        Ok(())
    }

    fn serve_connection(
        &mut self,
        id: u64,
        memory: &GuestMemory,
        budget: Budget,
        turn: &mut DeviceTurn,
    ) -> Result<(), Fault> {
        let is_crowded = self.table.polled() >= ALWAYS_POLLED;
        let (Some(entry), Some(to_guest)) = (self.table.entries.get_mut(&id), &mut self.queues[TO_GUEST]) else {
            return Ok(());
        };
        let mut connection = lock(&entry.connection);
        let is_on_lane = |guest: &mut GuestEnd| guest.lane.is_some() && guest.vsock.phase == GuestPhase::Open;
        let is_lane = connection.ends[entry.side].guest().is_some_and(is_on_lane);
        let parks = !is_lane || turn.is_parking || is_crowded && entry.idle_looks >= IDLE_LOOKS;
        let before = turn.done.steps;
        let mut tools = TurnTools {
            memory,
            to_guest: &mut **to_guest,
            scratch: &mut self.scratch,
            vectors: &mut self.vectors,
            done: &mut turn.done,
            budget,
            now: turn.now,
            parks,
            is_starved: false,
        };
        let fate =
            StreamTurn::new(&mut connection, entry.side, &mut tools).map_err(Into::into).and_then(|mut it| it.run());
        let is_starved = tools.is_starved;
        let has_moved = turn.done.steps != before;
        let stays = has_moved || !parks;
        entry.idle_looks = if has_moved { 0 } else { entry.idle_looks.saturating_add(1) };
        let [ours, peer] = connection.seen_from(entry.side);
        if has_moved {
            peer.wake(id);
        } else if parks {
            ours.staged.rest();
            peer.staged.rest();
        }
        let is_service = matches!(peer.kind, EndKind::Agent | EndKind::Doorbell);
        let is_sibling = peer.guest().is_some();
        let lane = ours.guest().and_then(|guest| {
            guest.is_polled = stays;
            Some(guest.lane.as_ref()?.positions.number)
        });
        drop(connection);

        match (fate, lane) {
            (Err(StreamFailure::Ring(fault)), _) => return Err(fault),
            (Err(StreamFailure::Broken), _) => {
                self.counters.refuse(VsockRefusal::BadStream);
                self.reset(id);
            }
            (Ok(StreamFate::Reset), _) => self.reset(id),
            (Ok(StreamFate::Over), _) => self.remove(id, false),
            (Ok(StreamFate::Admitted), Some(lane)) => {
                self.counters.lanes.add(1);
                self.tell_agent(&ToAgent::Admitted { lane, is_sibling });
            }
            _ if is_service && self.serve_service(id, budget, &mut turn.done).is_err() => self.reset(id),
            _ => {}
        }
        if stays || turn.done.steps != before {
            self.table.poll(id);
        }
        if is_starved {
            self.table.starve(id);
        }
        Ok(())
    }

    fn publish(&mut self, interrupts: &mut Vec<InterruptLine>) {
        let may_owe = std::mem::take(&mut self.may_owe_interrupts);
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let Some(queue) = queue else { continue };
            let is_due =
                index == TO_GUEST || self.unsignalled >= MOST_UNSIGNALLED.min(queue.setup().layout.size as usize / 4);
            if queue.publish() && is_due || may_owe {
                if index == FROM_GUEST {
                    self.unsignalled = 0;
                }
                // Pairs with a driver's fence between asking for an interrupt and looking again.
                fence(SeqCst);
                interrupts.extend(queue.wants_interrupt().then(|| queue.setup().call.clone()).flatten());
            }
        }
    }

    /// `false`: there is work, or something is still polled.
    fn arm(&mut self) -> bool {
        let is_armed = self.member.access.fall_asleep() && !self.read_events() && self.arm_guest();
        if !is_armed || self.gateway.as_ref().is_some_and(|gateway| gateway.is_readable) {
            self.disarm();
            return false;
        }
        let deadlines = [
            self.engine.as_ref().and_then(Engine::deadline).filter(|_| self.is_running),
            self.agent.as_ref().and_then(|agent| Some(agent.offers.front()?.0)),
            self.lacks_gateway.then_some(self.next_gateway.max(Tick(1))),
        ];
        let deadline = deadlines.into_iter().flatten().min();
        if deadline.is_some() || self.timer_set_to.is_some() {
            let it_value = Timespec::try_from(deadline.unwrap_or_default() - Tick(0)).unwrap_or_default();
            // It fails only for a time that is not valid.
            let _ = timerfd_settime(
                &self.timer,
                TimerfdTimerFlags::ABSTIME,
                &Itimerspec { it_interval: Timespec::default(), it_value },
            );
            self.timer_set_to = deadline;
        }
        true
    }

    fn arm_guest(&mut self) -> bool {
        let ([Some(to_guest), Some(from_guest)], true) = (&mut self.queues, self.is_running) else { return true };
        let needs_buffers = self.table.has_starved() || !self.resets.is_empty();
        self.table.polled() == 0
            && !self.engine.as_ref().is_some_and(Engine::is_polling)
            && (self.resets.len() >= MOST_RESETS || from_guest.arm())
            && (!needs_buffers || to_guest.arm())
    }

    fn disarm(&mut self) {
        self.member.access.stay_awake();
        self.queues.iter_mut().flatten().filter(|_| self.is_running).for_each(|queue| queue.disarm());
    }
}
