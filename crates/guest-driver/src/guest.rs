//! A guest with one NIC: its memory and queues, and frames in and out.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::config::BUFFERS_AT;
use crate::{
    DirtyBitmap, DriverHeader, DriverRegion, DriverRing, DriverRx, DriverTx, FrontEndSocket, GuestConfig, Mac, feature,
};

/// Guest addresses, chosen to differ from file offsets and host addresses.
const RINGS_AT: u64 = 1 << 20;

const SEND_TIMEOUT: Duration = Duration::from_secs(20);

/// A queue pair. Pair `n` has the rings `2n` (receive) and `2n + 1` (transmit).
pub struct DriverQueuePair {
    pub rx: DriverRx,
    pub tx: DriverTx,
}

/// What the front end keeps for one ring.
#[derive(Debug)]
pub struct FrontEndVring {
    pub kick: Arc<OwnedFd>,
    pub call: OwnedFd,
    /// The position that the next start sends.
    pub base: u32,
    pub enabled: bool,
}

/// A frame that arrived.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceivedFrame {
    pub header: DriverHeader,
    pub bytes: Vec<u8>,
    /// The queue pair that it arrived on.
    pub pair: usize,
}

/// A guest and its VMM. The fields are open, for tests that misbehave.
pub struct Guest {
    pub connection: FrontEndSocket,
    pub config: GuestConfig,
    pub mac: Mac,
    /// The negotiated features.
    pub features: u64,
    /// The rings' region, the frame buffers', and any that were plugged in.
    pub regions: Vec<DriverRegion>,
    pub pairs: Vec<DriverQueuePair>,
    pub vrings: Vec<FrontEndVring>,
    pub(crate) log: Option<DirtyBitmap>,
}

impl Guest {
    /// Connects to a listening back end, and starts the NIC.
    pub fn connect(socket: impl AsRef<Path>, config: GuestConfig) -> io::Result<Self> {
        Self::over(UnixStream::connect(socket)?, config)
    }

    /// Starts the NIC over a socket that was connected or accepted.
    pub fn over(stream: UnixStream, config: GuestConfig) -> io::Result<Self> {
        let mut guest = Self::unstarted(stream, config)?;
        guest.start()?;
        Ok(guest)
    }

    /// Chooses features and lays out the rings, but tells the back end of neither.
    pub fn unstarted(stream: UnixStream, config: GuestConfig) -> io::Result<Self> {
        let (connection, features) = negotiate(stream, &config)?;
        let allocate = if config.huge_pages { DriverRegion::huge } else { DriverRegion::new };
        let rings = allocate(RINGS_AT, config.pairs * (config.rx.ring_memory() + config.tx.ring_memory()))?;
        let buffers = match config.buffer_region.clone() {
            Some(region) => region,
            None => allocate(BUFFERS_AT, config.buffer_memory())?,
        };
        let (mac, regions) = (config.mac_or_unique(), vec![rings, buffers]);
        let mut guest = Self { connection, config, mac, features, regions, pairs: vec![], vrings: vec![], log: None };
        guest.renew_rings()?;
        Ok(guest)
    }

    /// Lays out empty rings where the old ones were. The device must have stopped.
    pub fn renew_rings(&mut self) -> io::Result<()> {
        let (mut rings, mut buffers) = (self.regions[0].span(), self.regions[1].span());
        let new_pair = |_| DriverQueuePair {
            rx: DriverRx::new(&self.config.rx, self.features, &mut rings, &mut buffers),
            tx: DriverTx::new(&self.config.tx, self.features, &mut rings, &mut buffers),
        };
        self.pairs = (0..self.config.pairs).map(new_pair).collect();
        self.vrings.clear();
        for index in 0..2 * self.pairs.len() {
            let event = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
            let vring = FrontEndVring {
                kick: Arc::new(event()?),
                call: event()?,
                base: self.ring(index).fresh_base(),
                enabled: true,
            };
            let kick = vring.kick.clone();
            // The write fails only on a full counter, which is a kick already.
            self.ring(index).set_doorbell(move || _ = rustix::io::write(&kick, &1u64.to_ne_bytes()));
            self.vrings.push(vring);
        }
        if self.config.refill {
            self.pairs.iter_mut().for_each(|pair| pair.rx.refill());
        }
        Ok(())
    }

    /// The ring that vhost-user calls `index`.
    pub fn ring(&mut self, index: usize) -> &mut DriverRing {
        let pair = &mut self.pairs[index / 2];
        if index.is_multiple_of(2) { &mut pair.rx.ring } else { &mut pair.tx.ring }
    }

    /// The first receive queue.
    pub fn rx(&mut self) -> &mut DriverRx {
        &mut self.pairs[0].rx
    }

    /// The first transmit queue.
    pub fn tx(&mut self) -> &mut DriverTx {
        &mut self.pairs[0].tx
    }

    /// Sends a frame on the first pair, with no offloads.
    pub fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.send_on(0, DriverHeader::default(), frame)
    }

    /// Sends a frame, first waiting for a free buffer if it must.
    pub fn send_on(&mut self, pair: usize, header: DriverHeader, frame: &[u8]) -> io::Result<()> {
        while !self.pairs[pair].tx.push(header, frame)? {
            self.wait_for_used(&[2 * pair + 1], SEND_TIMEOUT)?;
        }
        self.pairs[pair].tx.ring.publish();
        Ok(())
    }

    /// Waits until the device has given back everything that was sent.
    pub fn wait_until_sent(&mut self) -> io::Result<()> {
        for pair in 0..self.pairs.len() {
            while self.pairs[pair].tx.reclaim()? > 0 {
                self.wait_for_used(&[2 * pair + 1], SEND_TIMEOUT)?;
            }
        }
        Ok(())
    }

    /// Takes a frame from any pair, if one is waiting.
    pub fn try_receive(&mut self) -> io::Result<Option<ReceivedFrame>> {
        let mut bytes = Vec::new();
        for (pair, DriverQueuePair { rx, .. }) in self.pairs.iter_mut().enumerate() {
            if let Some(header) = rx.pop(&mut bytes)? {
                if self.config.refill {
                    rx.refill();
                }
                return Ok(Some(ReceivedFrame { header, bytes, pair }));
            }
        }
        Ok(None)
    }

    /// Takes a frame from any pair, asleep until it comes. A lost interrupt is a timeout.
    pub fn receive(&mut self, timeout: Duration) -> io::Result<ReceivedFrame> {
        loop {
            if let Some(frame) = self.try_receive()? {
                return Ok(frame);
            }
            let rings: Vec<_> = (0..self.vrings.len()).step_by(2).collect();
            self.wait_for_used(&rings, timeout)?;
        }
    }

    /// Sleeps, with interrupts on, until one of `rings` has a used chain.
    pub fn wait_for_used(&mut self, rings: &[usize], timeout: Duration) -> io::Result<()> {
        let deadline = Instant::now() + timeout;
        let mut outcome = Ok(());
        while outcome.is_ok() && rings.iter().all(|&index| self.ring(index).enable_interrupts()) {
            if self.take_interrupts(rings, deadline.saturating_duration_since(Instant::now()))? == 0 {
                let lost = rings.iter().any(|&index| self.ring(index).has_used());
                let what = if lost { "used a buffer, but sent no interrupt" } else { "used no buffer" };
                outcome = Err(io::Error::new(ErrorKind::TimedOut, format!("in {timeout:?} the device {what}")));
            }
        }
        rings.iter().for_each(|&index| self.ring(index).disable_interrupts());
        outcome
    }

    /// Counts and clears the interrupts of `rings`, waiting up to `timeout` for the first.
    pub fn take_interrupts(&self, rings: &[usize], timeout: Duration) -> io::Result<u64> {
        let calls = || rings.iter().map(|&index| &self.vrings[index].call);
        let mut waits: Vec<_> = calls().map(|call| PollFd::new(call, PollFlags::IN)).collect();
        let timeout = Timespec::try_from(timeout).ok();
        rustix::io::retry_on_intr(|| poll(&mut waits, timeout.as_ref()))?;
        let mut total = 0;
        for call in calls() {
            let mut count = [0; 8];
            match rustix::io::read(call, &mut count) {
                Ok(_) | Err(Errno::AGAIN) => total += u64::from_ne_bytes(count),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(total)
    }
}

/// Greets the back end, and chooses the features.
pub(crate) fn negotiate(stream: UnixStream, config: &GuestConfig) -> io::Result<(FrontEndSocket, u64)> {
    let mut connection = FrontEndSocket::new(stream)?;
    let required = config.features | if config.pairs > 1 { feature::MQ } else { 0 };
    let wanted = required | config.optional_features;
    let offered = connection.greet((wanted & feature::PROTOCOL_FEATURES != 0).then_some(config.protocol_features))?;
    match required & !offered {
        0 => Ok((connection, wanted & offered)),
        missing => Err(io::Error::new(ErrorKind::Unsupported, format!("the device lacks the features {missing:#x}"))),
    }
}
