//! Numbered frames, each verified byte by byte.

use std::io::{self, ErrorKind};
use std::ops::Add;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use crate::{DriverHeader, DriverRx, DriverTx, Guest, Mac};

/// The EtherType of the frames: the first that IEEE 802 sets aside for experiments.
pub const ETHER_TYPE: [u8; 2] = [0x88, 0xb5];
/// The shortest frame: an Ethernet header, a key and a number.
pub const MIN_FRAME_LEN: usize = BODY;

const KEY: usize = 14;
const NUMBER: usize = 16;
const BODY: usize = 24;
/// Every so many frames get a new body. The rest send their buffer's last one again, which keeps
/// the generator light. A prime, so that every buffer has its turn.
const FRESH_BODY_EVERY: u64 = 17;
const BURST: usize = 32;
/// After this long with no arrival, the frames under way count as lost.
const PATIENCE: Duration = Duration::from_secs(10);

/// A frame's body is the part of this that starts at its key.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let step = |state: &u64| Some(state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1));
    std::iter::successors(Some(1), step).map(|state| (state >> 56) as u8).take(1 << 18).collect()
});

/// What came of some traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TrafficReport {
    /// Frames that arrived whole and in order.
    pub frames: u64,
    /// Frames that were sent and did not.
    pub lost: u64,
    /// Frames that arrived changed, twice or out of order.
    pub corrupt: u64,
    /// Frames that arrived from some other sender.
    pub foreign: u64,
    pub elapsed: Duration,
}

impl TrafficReport {
    /// The rate of good frames.
    pub fn frames_per_second(&self) -> f64 {
        self.frames as f64 / self.elapsed.as_secs_f64()
    }
}

/// The total of two flows that ran side by side.
impl Add for TrafficReport {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            frames: self.frames + other.frames,
            lost: self.lost + other.lost,
            corrupt: self.corrupt + other.corrupt,
            foreign: self.foreign + other.foreign,
            elapsed: self.elapsed.max(other.elapsed),
        }
    }
}

/// Frames of one length, from one transmit queue that it has to itself, to one receive queue.
pub struct TrafficFlow {
    ethernet: [u8; KEY],
    frame_len: usize,
    noise: &'static [u8],
    /// Which transmit buffers hold a frame of this flow already.
    written: Vec<bool>,
    sent: u64,
    expected: u64,
    arrived: Vec<u8>,
    report: TrafficReport,
}

impl TrafficFlow {
    /// Panics if `frame_len` is below [`MIN_FRAME_LEN`] or above 128 KiB.
    pub fn new(from: Mac, to: Mac, frame_len: usize) -> Self {
        assert!((MIN_FRAME_LEN..=1 << 17).contains(&frame_len), "a flow cannot have frames of {frame_len} bytes");
        let mut ethernet = [0; KEY];
        ethernet.copy_from_slice(&[&to[..], &from, &ETHER_TYPE].concat());
        let (written, arrived) = (vec![false; 1 << 15], Vec::with_capacity(frame_len));
        Self {
            ethernet,
            frame_len,
            noise: &NOISE,
            written,
            sent: 0,
            expected: 0,
            arrived,
            report: TrafficReport::default(),
        }
    }

    /// How many frames have been sent.
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// How many frames were sent after the last that arrived.
    pub fn under_way(&self) -> usize {
        (self.sent - self.expected) as usize
    }

    /// The counts so far. Frames under way are not lost yet.
    pub fn report(&self) -> TrafficReport {
        self.report
    }

    /// Counts the frames under way as lost.
    pub fn give_up(&mut self) {
        self.report.lost += self.sent - self.expected;
        self.expected = self.sent;
    }

    fn body(&self, key: u16) -> &'static [u8] {
        &self.noise[key.into()..][..self.frame_len - BODY]
    }

    /// Sends up to `limit` frames as one batch. Returns how many the queue had room for.
    pub fn send(&mut self, tx: &mut DriverTx, limit: usize) -> io::Result<usize> {
        let mut count = 0;
        while count < limit
            && let Some(buffer) = tx.claim()?
        {
            let written = std::mem::replace(&mut self.written[buffer as usize], tx.keeps_contents());
            if !written {
                tx.write_header(buffer, DriverHeader::default());
                tx.write(buffer, 0, &self.ethernet);
            }
            if !written || self.sent.is_multiple_of(FRESH_BODY_EVERY) {
                let key = self.sent as u16;
                tx.write(buffer, KEY, &key.to_le_bytes());
                tx.write(buffer, BODY, self.body(key));
            }
            tx.write(buffer, NUMBER, &self.sent.to_le_bytes());
            tx.submit(buffer, self.frame_len);
            self.sent += 1;
            count += 1;
        }
        tx.ring.publish();
        Ok(count)
    }

    /// Verifies the frames that wait, and refills the queue. Returns how many there were.
    pub fn receive(&mut self, rx: &mut DriverRx) -> io::Result<usize> {
        let mut frame = std::mem::take(&mut self.arrived);
        let mut count = 0;
        while let Some(header) = rx.pop(&mut frame)? {
            self.verify(header, &frame);
            count += 1;
        }
        rx.refill();
        self.arrived = frame;
        Ok(count)
    }

    /// Counts one frame that arrived.
    #[inline]
    pub fn verify(&mut self, header: DriverHeader, frame: &[u8]) {
        let Some((head, body)) =
            frame.split_first_chunk::<BODY>().filter(|(head, _)| head[6..12] == self.ethernet[6..12])
        else {
            self.report.foreign += 1;
            return;
        };
        let key = u16::from_le_bytes([head[KEY], head[KEY + 1]]);
        let number = u64::from_le_bytes(std::array::from_fn(|index| head[NUMBER + index]));
        let plain = header.flags & DriverHeader::NEEDS_CSUM == 0 && header.gso_type == 0;
        if plain
            && head[..KEY] == self.ethernet
            && (self.expected..self.sent).contains(&number)
            && body == self.body(key)
        {
            self.report.frames += 1;
            self.report.lost += number - self.expected;
            self.expected = number + 1;
        } else {
            self.report.corrupt += 1;
        }
    }

    /// Receives, then sends a burst if the receiver has room for it. Returns how many arrived.
    pub fn pump(&mut self, tx: &mut DriverTx, rx: &mut DriverRx, keep_sending: bool) -> io::Result<usize> {
        let arrived = self.receive(rx)?;
        let window = rx.capacity(self.frame_len).min(tx.buffers());
        if window == 0 || self.frame_len > tx.max_frame_len() {
            let message = format!("frames of {} bytes do not fit the guests' buffers", self.frame_len);
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        if keep_sending && self.under_way() + BURST.min(window) <= window {
            self.send(tx, BURST.min(window))?;
        }
        Ok(arrived)
    }
}

/// Sends frames both ways between two guests for `duration`, and waits for the last to arrive.
///
/// No more are under way than the receiver has buffers for, so a sound switch loses none.
pub fn exchange(a: &mut Guest, b: &mut Guest, frame_len: usize, duration: Duration) -> io::Result<TrafficReport> {
    exchange_while(a, b, frame_len, |report| report.elapsed < duration)
}

/// Like [`exchange`], but sends until `go_on` first returns false, or nothing arrives for 10 s.
pub fn exchange_while(
    a: &mut Guest,
    b: &mut Guest,
    frame_len: usize,
    mut go_on: impl FnMut(&TrafficReport) -> bool,
) -> io::Result<TrafficReport> {
    let (mut there, mut back) = (TrafficFlow::new(a.mac, b.mac, frame_len), TrafficFlow::new(b.mac, a.mac, frame_len));
    let start = Instant::now();
    let (mut sending, mut last_arrival) = (true, Duration::ZERO);
    loop {
        let mut arrived = 0;
        // Several rounds for each reading of the clock.
        for _ in 0..8 {
            arrived += there.pump(a.tx(), b.rx(), sending)? + back.pump(b.tx(), a.rx(), sending)?;
        }
        let elapsed = start.elapsed();
        if arrived > 0 {
            last_arrival = elapsed;
        }
        let quiet = elapsed - last_arrival;
        sending = sending && go_on(&TrafficReport { elapsed, ..there.report() + back.report() });
        if quiet > PATIENCE || (!sending && there.under_way() + back.under_way() == 0) {
            there.give_up();
            back.give_up();
            return Ok(TrafficReport { elapsed, ..there.report() + back.report() });
        }
        if quiet > Duration::from_micros(100) {
            // The switch may be waiting for this very core.
            thread::sleep(Duration::from_micros(20));
        }
    }
}
