//! The child's end of the channel to the switch.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use vuswitch_core::offload::Offload;
use vuswitch_core::{MAX_FRAME, SharedBytesMut};
use vuswitch_strategy_s2h::channel::{Channel, RingId, SLOTS};
use vuswitch_strategy_s2h::queues::RingSignals;
use vuswitch_strategy_s2h::ring::{Consumer, Producer};

/// A datagram can become this many fragments.
const FRAMES_OF_A_PACKET: usize = 128;
const FRAMES_OF_A_ROUND: usize = 64;
const BYTES_OF_A_ROUND: usize = 256 << 10;

pub struct FrameSender {
    producer: Producer,
    pub signals: RingSignals,
    /// What found no room. No frame is taken from the switch until these are gone, which bounds them.
    waiting: VecDeque<(Offload, Vec<u8>)>,
}

impl FrameSender {
    pub fn new(channel: Arc<Channel>) -> Self {
        let signals = RingSignals::of_producer(channel.clone(), RingId::ToSwitch);
        Self { producer: Producer::new(channel, RingId::ToSwitch), signals, waiting: VecDeque::new() }
    }

    pub fn send(&mut self, offload: Offload, parts: [&[u8]; 2]) {
        if !self.waiting.is_empty() || !write(&mut self.producer, offload, parts) {
            self.waiting.push_back((offload, parts.concat()));
        } else {
            // The switch can wake up and pass this one on while the rest of the turn is done.
            self.signals.notify();
        }
    }

    /// Says whether nothing waits any longer.
    pub fn catch_up(&mut self) -> bool {
        while self.waiting.pop_front_if(|(offload, frame)| write(&mut self.producer, *offload, [frame, &[]])).is_some()
        {
        }
        self.waiting.is_empty()
    }

    pub fn has_room(&mut self) -> bool {
        self.catch_up()
            && self.producer.look().is_ok()
            && self.producer.waiting() + FRAMES_OF_A_PACKET <= SLOTS
            && self.producer.sure_bytes(FRAMES_OF_A_PACKET) > 0
    }
}

fn write(producer: &mut Producer, offload: Offload, [first, second]: [&[u8]; 2]) -> bool {
    let mut has_fitted = false;
    // A ring that is corrupt takes nothing, and the switch finds that out too.
    let _ = producer.produce(|writer| {
        if let Some(record) = writer.add(first.len() + second.len(), &offload) {
            record.split_at(record.fill(first.into())).1.fill(second.into());
            has_fitted = true;
        }
    });
    has_fitted
}

pub struct FrameReceiver {
    consumer: Consumer,
    pub signals: RingSignals,
    buffer: Vec<u8>,
}

impl FrameReceiver {
    pub fn new(channel: Arc<Channel>) -> Self {
        let signals = RingSignals::of_consumer(channel.clone(), RingId::ToSetter);
        Self { consumer: Consumer::new(channel, RingId::ToSetter), signals, buffer: vec![0; 2 * MAX_FRAME] }
    }

    pub fn is_empty(&self) -> bool {
        self.consumer.is_empty()
    }

    /// Shows `take` a private copy of some records, each with whether it leaves its checksum to the device.
    pub fn receive(&mut self, mut take: impl FnMut(&[u8], bool)) -> io::Result<()> {
        let mut frames = 0;
        let mut bytes = 0;
        let outcome = self.consumer.consume(|header, record| {
            let is_taken = frames < FRAMES_OF_A_ROUND && bytes < BYTES_OF_A_ROUND;
            if is_taken {
                let len = SharedBytesMut::from(&mut self.buffer[..]).fill(record);
                take(&self.buffer[..len], Offload::read(header).is_requested());
                frames += 1;
                bytes += len;
            }
            is_taken
        });
        if frames > 0 {
            self.consumer.release();
            self.signals.notify();
        }
        outcome.map_err(io::Error::other)
    }
}
