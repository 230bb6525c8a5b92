//! The two ends of a ring, one of which goes to sleep just as the other acts, in every order that the memory model
//! allows. The sleeper's ticket and the other end's answer must leave neither a frame nor free room unnoticed.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use loom::thread;
use vuswitch_core::offload::Offload;
use vuswitch_core::{BatchStore, Budget, Interrupts, Notifications, Notifier, Source};

use super::{Channel, ChannelHeader, RingEnd, RingId, SharedCounter, SharedCounters, SharedRing};
use crate::queues::{ChannelSide, RingSink, RingSource};

const LEN: usize = 60;

// Loom runs all the threads of a model on the test's own thread, so they share these.
thread_local! {
    static HEADER: Cell<Option<&'static ChannelHeader>> = const { Cell::new(None) };
    static NOTIFIER: RefCell<Notifier> = RefCell::default();
    static STORE: RefCell<BatchStore> = RefCell::default();
}

impl Channel {
    /// Stands in for the start of the channel's file, which cannot hold loom's atomics.
    pub(super) fn header(&self) -> &ChannelHeader {
        HEADER.get().expect("a model is running")
    }
}

fn new_header() -> ChannelHeader {
    let end = || RingEnd { position: 0.into(), ticket: 0.into(), has_backlog: 0.into() };
    let ring = |_| SharedRing { producer: end(), consumer: end(), descriptors: std::array::from_fn(|_| 0.into()) };
    let counter = || SharedCounter { frames: 0.into(), bytes: 0.into() };
    let counters = SharedCounters {
        are_kept: 0.into(),
        delivered: counter(),
        routed_from_guest: counter(),
        routed_to_guest: counter(),
    };
    ChannelHeader { rings: std::array::from_fn(ring), epoch: 0.into(), urgent_until: 0.into(), counters }
}

struct PlainSide;

impl ChannelSide for PlainSide {
    fn share_core(&self, _: &Channel, _: &mut Interrupts) {}
}

/// Runs `scenario` with both ends of a new ring.
fn model(scenario: fn(RingSink, RingSource<PlainSide>)) {
    // The stack of one of loom's threads is too small to make it on.
    STORE.with(|_| {});
    loom::model(move || {
        HEADER.set(Some(Box::leak(Box::new(new_header()))));
        let channel = Channel::create().unwrap();
        scenario(
            RingSink::new(channel.clone(), RingId::ToSwitch),
            RingSource::new(channel, RingId::ToSwitch, PlainSide),
        );
    });
}

/// What the poll loop does after a batch.
fn notify(queue: &mut impl Notifications) {
    NOTIFIER.with_borrow_mut(|notifier| {
        queue.notify(notifier.after_fence());
        notifier.signal_all();
    });
}

fn send(sink: &mut RingSink) {
    sink.producer.produce(|writer| assert!(writer.add(LEN, &Offload::NONE).is_some())).unwrap();
    notify(sink);
}

/// Returns how many frames there were.
fn receive(source: &mut RingSource<PlainSide>) -> usize {
    let frames = STORE.with_borrow_mut(|store| {
        let batch = store.open(Budget::FULL);
        source.take(batch).unwrap();
        assert_eq!(batch.bytes(), batch.len() * LEN, "a frame was taken before its descriptor was written");
        batch.len()
    });
    source.give_back();
    frames
}

fn take_signal(eventfd: &Arc<OwnedFd>) -> bool {
    rustix::io::read(eventfd, &mut [0; 8]).is_ok()
}

fn consumer_sleeps_as_a_frame_comes(mut sink: RingSink, mut source: RingSource<PlainSide>) {
    let kick = source.kick();
    let consumer = thread::spawn(move || {
        let sleeps = source.arm();
        assert!(sleeps || receive(&mut source) == 1);
        sleeps
    });
    send(&mut sink);
    let sleeps = consumer.join().unwrap();
    assert!(!sleeps || take_signal(&kick), "the consumer sleeps on a frame");
}

#[test]
fn a_consumer_that_goes_to_sleep_sees_the_frame_or_is_woken() {
    model(consumer_sleeps_as_a_frame_comes);
}

#[test]
fn a_consumer_whose_last_ticket_was_answered_is_woken_again() {
    model(|mut sink, mut source| {
        assert!(source.arm());
        send(&mut sink);
        assert!(take_signal(&source.kick()));
        source.disarm();
        assert_eq!(receive(&mut source), 1);
        consumer_sleeps_as_a_frame_comes(sink, source);
    });
}

#[test]
fn a_producer_that_waits_for_room_sees_it_or_is_woken_each_time() {
    model(|mut sink, mut source| {
        let kick = sink.kick();
        for _ in 0..2 {
            send(&mut sink);
            let producer = thread::spawn(move || (sink.arm(), sink));
            assert_eq!(receive(&mut source), 1);
            notify(&mut source);
            let sleeps;
            (sleeps, sink) = producer.join().unwrap();
            assert!(take_signal(&kick) || !sleeps, "the producer sleeps on an empty ring");
            sink.disarm();
        }
    });
}
