//! The ends of a ring as a source and a sink. Switch and setter use the same two.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
#[cfg(not(all(test, loom)))]
use std::sync::atomic::fence;

#[cfg(all(test, loom))]
use loom::sync::atomic::fence;
use vuswitch_core::offload::Offloads;
use vuswitch_core::{Batch, Delivered, Fault, FrameGroup, Interrupts, Notifications, Priority, Sink, Source, eventfd};

use crate::channel::{Channel, RingEnd, RingId};
use crate::ring::{Consumer, CorruptRing, Producer};
use crate::urgency;

/// With this many frames waiting, a sleeper is woken at once, and not at the end of the round.
const ENOUGH_FRAMES: usize = 32;

/// What a source needs from the side that it runs on.
pub trait ChannelSide: Send {
    /// Says on what terms this side shares its core. Called after each batch.
    fn share_core(&self, channel: &Channel, interrupts: &mut Interrupts);

    /// Called before each batch, and before sleep.
    fn before_poll(&mut self) {}

    fn corrupted(&self, _cause: CorruptRing) {}
}

/// Asks the other end for a signal. The fence pairs with the one before that end's `notify`.
fn ask_for_signal(channel: &Channel, end: &RingEnd) {
    end.ticket.store(channel.new_ticket(), Relaxed);
    fence(SeqCst);
}

/// The other end's ticket, unless it polls or `answered` is that ticket.
#[inline]
fn unanswered(end: &RingEnd, answered: u32) -> Option<u32> {
    Some(end.ticket.load(Relaxed)).filter(|&ticket| ticket != 0 && ticket != answered)
}

/// The signals of a ring's end, for a process that has no poll loop.
pub struct RingSignals {
    channel: Arc<Channel>,
    ring_id: RingId,
    is_producer: bool,
    answered: u32,
}

impl RingSignals {
    pub fn of_producer(channel: Arc<Channel>, ring_id: RingId) -> Self {
        Self { channel, ring_id, is_producer: true, answered: 0 }
    }

    pub fn of_consumer(channel: Arc<Channel>, ring_id: RingId) -> Self {
        Self { is_producer: false, ..Self::of_producer(channel, ring_id) }
    }

    fn end(&self, is_producer: bool) -> &RingEnd {
        let ring = self.channel.ring(self.ring_id);
        if is_producer { &ring.producer } else { &ring.consumer }
    }

    /// Asks for a signal. Look at the ring again afterwards.
    pub fn arm(&self) {
        ask_for_signal(&self.channel, self.end(self.is_producer));
    }

    pub fn disarm(&self) {
        self.end(self.is_producer).ticket.store(0, Relaxed);
    }

    /// Wakes the other end, if that sleeps and has cause to wake.
    pub fn notify(&mut self) {
        fence(SeqCst);
        let has_cause = !self.is_producer || self.channel.ring(self.ring_id).waiting() > 0;
        if let Some(ticket) = unanswered(self.end(!self.is_producer), self.answered).filter(|_| has_cause) {
            self.answered = ticket;
            let wake = if self.is_producer { Channel::frames_eventfd } else { Channel::room_eventfd };
            eventfd::signal(wake(&self.channel, self.ring_id));
        }
    }
}

pub struct RingSource<E> {
    consumer: Consumer,
    owner: E,
    answered: u32,
}

impl<E: ChannelSide> RingSource<E> {
    pub fn new(channel: Arc<Channel>, ring_id: RingId, owner: E) -> Self {
        Self { consumer: Consumer::new(channel, ring_id), owner, answered: 0 }
    }

    fn end(&self) -> &RingEnd {
        &self.consumer.channel.ring(self.consumer.ring_id).consumer
    }
}

impl<E: ChannelSide> Notifications for RingSource<E> {
    fn kick(&self) -> Arc<OwnedFd> {
        self.consumer.channel.frames_eventfd(self.consumer.ring_id).clone()
    }

    fn arm(&mut self) -> bool {
        ask_for_signal(&self.consumer.channel, self.end());
        self.owner.before_poll();
        let is_empty = self.consumer.is_empty();
        if !is_empty {
            self.disarm();
        }
        is_empty
    }

    fn disarm(&mut self) {
        self.end().ticket.store(0, Relaxed);
    }

    fn notify(&mut self, interrupts: &mut Interrupts) {
        let Consumer { channel, ring_id, .. } = &self.consumer;
        self.owner.share_core(channel, interrupts);
        if let Some(ticket) = unanswered(&channel.ring(*ring_id).producer, self.answered) {
            self.answered = ticket;
            interrupts.defer(channel.room_eventfd(*ring_id));
        }
    }
}

impl<E: ChannelSide> Source for RingSource<E> {
    fn requests(&self) -> Offloads {
        Offloads::all()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        self.owner.before_poll();
        let mut filler = into.filler();
        let outcome = self.consumer.consume(|header, frame| {
            let has_room = filler.frames_left() > 0 && filler.has_bytes_left();
            if has_room {
                filler.push(header, frame);
            }
            has_room
        });
        Ok(outcome.inspect_err(|&cause| self.owner.corrupted(cause))?)
    }

    fn give_back(&mut self) {
        self.consumer.release();
    }
}

pub struct RingSink {
    pub(crate) producer: Producer,
    answered: u32,
    /// The ticket whose answer waits for the end of the round.
    deferred: u32,
}

impl RingSink {
    pub fn new(channel: Arc<Channel>, ring_id: RingId) -> Self {
        channel.ring(ring_id).producer.has_backlog.store(0, Release);
        Self { producer: Producer::new(channel, ring_id), answered: 0, deferred: 0 }
    }

    fn end(&self) -> &RingEnd {
        &self.producer.channel.ring(self.producer.ring_id).producer
    }

    /// Like [`Sink::deliver`], with more bytes behind each frame, by its place in the group.
    #[inline(always)]
    pub fn deliver_with<'t>(
        &mut self,
        group: FrameGroup<'_>,
        done: &mut Delivered,
        trailer: impl Fn(usize) -> &'t [u8],
    ) -> Result<(), Fault> {
        let mut frames = 0;
        let mut bytes = 0;
        self.producer.produce(|writer| {
            for frame in group {
                let trailer = trailer(frames);
                let Some(record) = writer.add(frame.len() + trailer.len(), frame.offload()) else { break };
                let (destination, rest) = record.split_at(frame.len());
                frame.write_to(destination);
                if !trailer.is_empty() {
                    rest.fill(trailer.into());
                }
                frames += 1;
                bytes += frame.len();
            }
        })?;
        done.frames = frames;
        done.bytes = bytes;
        if frames < group.len() {
            self.end().has_backlog.store(1, Relaxed);
        }
        Ok(())
    }

    pub(crate) fn notify_as(&mut self, class: Priority, interrupts: &mut Interrupts) {
        let Producer { channel, ring_id, .. } = &self.producer;
        interrupts.core_sharing.class = Some(class);
        if self.producer.is_half_full() {
            interrupts.core_sharing.is_urgent = true;
        }
        let Some(ticket) = unanswered(&channel.ring(*ring_id).consumer, self.answered) else { return };
        match self.producer.waiting() {
            0 => {}
            ENOUGH_FRAMES.. => {
                self.answered = ticket;
                interrupts.add(channel.frames_eventfd(*ring_id));
            }
            _ if std::mem::replace(&mut self.deferred, ticket) != ticket => {
                interrupts.defer(channel.frames_eventfd(*ring_id))
            }
            _ => {}
        }
    }
}

impl Notifications for RingSink {
    fn kick(&self) -> Arc<OwnedFd> {
        self.producer.channel.room_eventfd(self.producer.ring_id).clone()
    }

    fn arm(&mut self) -> bool {
        ask_for_signal(&self.producer.channel, self.end());
        let is_stuck = self.producer.look() == Ok(false) && self.producer.waiting() > 0;
        if !is_stuck {
            self.disarm();
        }
        is_stuck
    }

    fn disarm(&mut self) {
        self.end().ticket.store(0, Relaxed);
    }

    /// The switch's class is the highest, because every frame waits for it.
    fn notify(&mut self, interrupts: &mut Interrupts) {
        urgency::publish(&self.producer.channel);
        self.notify_as(Priority::High, interrupts);
    }
}

impl Sink for RingSink {
    fn accepts(&self) -> Offloads {
        Offloads::all()
    }

    fn backlog_ended(&mut self) {
        // Release: whoever sees this also sees the position after the backlog's last frame.
        self.end().has_backlog.store(0, Release);
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        self.deliver_with(group, done, |_| &[])
    }
}
