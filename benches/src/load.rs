//! Guests that do as little as they can, so that the switch is what is measured.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use vuswitch_guest_driver::{DriverHeader, DriverRx, DriverTx, Mac, traffic};

const BURST: usize = 32;

pub fn ethernet(to: Mac, from: Mac) -> [u8; 14] {
    std::array::from_fn(|at| {
        if at < 6 {
            to[at]
        } else if at < 12 {
            from[at - 6]
        } else {
            traffic::ETHER_TYPE[at - 12]
        }
    })
}

/// Sends a frame whose payload is whatever its buffer holds.
pub fn submit(tx: &mut DriverTx, head: &[u8], len: usize) {
    let buffer = tx.claim().expect("the ring is sound").expect("a buffer is free");
    tx.write(buffer, 0, head);
    tx.submit(buffer, len);
}

/// Frames one way, as many under way as the receiver's ring holds. Each must fit one receive buffer.
pub struct OneWayLoad {
    head: [u8; 14],
    len: usize,
    sent: u64,
    pub arrived: u64,
}

impl OneWayLoad {
    pub fn new(from: Mac, to: Mac, len: usize) -> Self {
        Self { head: ethernet(to, from), len, sent: 0, arrived: 0 }
    }

    /// Counts what has arrived, and sends at most one burst.
    pub fn pump(&mut self, tx: &mut DriverTx, rx: &mut DriverRx) {
        self.arrived += rx.discard().expect("the ring is sound") as u64;
        rx.refill();
        let most = tx.buffers() - BURST;
        if self.sent.saturating_sub(self.arrived) <= most as u64 && tx.reclaim().expect("the ring is sound") <= most {
            for _ in 0..BURST {
                submit(tx, &self.head, self.len);
            }
            tx.ring.publish();
            self.sent += BURST as u64;
        }
    }
}

/// One short frame at a time, there and back.
pub struct PingPong {
    heads: [[u8; 14]; 2],
    asked: Option<Instant>,
    /// Round trips, in nanoseconds.
    pub times: Histogram<u64>,
}

impl PingPong {
    pub fn new(client: Mac, server: Mac) -> Self {
        let times = Histogram::new_with_max(60_000_000_000, 3).expect("the bounds are valid");
        Self { heads: [ethernet(server, client), ethernet(client, server)], asked: None, times }
    }

    pub fn pump(&mut self, client: (&mut DriverTx, &mut DriverRx), server: (&mut DriverTx, &mut DriverRx)) {
        let has_mail = |rx: &mut DriverRx| (rx.discard().expect("the ring is sound") > 0, rx.refill()).0;
        let send = |tx: &mut DriverTx, head: &[u8; 14]| {
            submit(tx, head, 64);
            tx.ring.publish();
        };
        if has_mail(server.1) {
            send(server.0, &self.heads[1]);
        }
        if has_mail(client.1)
            && let Some(asked) = self.asked.take()
        {
            self.times.saturating_record(asked.elapsed().as_nanos() as u64);
        }
        if self.asked.is_none() {
            self.asked = Some(Instant::now());
            send(client.0, &self.heads[0]);
        }
    }

    /// Forgets the times so far, and that of the request under way.
    pub fn restart(&mut self) {
        self.times.reset();
        self.asked = self.asked.map(|_| Instant::now());
    }

    pub fn micros_at(&self, quantile: f64) -> f64 {
        assert!(self.times.len() > 100, "too few round trips were made");
        self.times.value_at_quantile(quantile) as f64 / 1e3
    }
}

/// Calls `work` over and over for about `time`, and returns how many seconds that really took.
pub fn for_about(time: Duration, mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    while start.elapsed() < time {
        for _ in 0..16 {
            work();
        }
    }
    start.elapsed().as_secs_f64()
}

/// Sends a frame with an offload header, whose payload is whatever its buffer holds.
pub fn submit_offloaded(tx: &mut DriverTx, header: DriverHeader, head: &[u8], len: usize) {
    let buffer = tx.claim().expect("the ring is sound").expect("a buffer is free");
    tx.write_header(buffer, header);
    tx.write(buffer, 0, head);
    tx.submit(buffer, len);
}
