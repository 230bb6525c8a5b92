//! Copies of a port's frames.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use vuswitch_core::Tick;
use vuswitch_stages::capture::{CaptureReader, Direction};

use super::running::RunningPort;

/// Copies of a port's frames, until it is dropped. Up to 4 MiB of them wait to be read, and later ones are lost. A
/// slow reader never slows the port.
pub struct Capture {
    reader: CaptureReader,
    port: Weak<RunningPort>,
    /// The time of day at `Tick(0)`.
    clock_origin: SystemTime,
    lost: u64,
}

/// A frame that a port sent or was sent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CapturedFrame<'a> {
    /// When the switch moved it.
    pub time: SystemTime,
    /// Whether it was taken from the port, whatever became of it. Otherwise it was routed to the port.
    pub is_from_port: bool,
    /// The frame from its Ethernet header on, before any offload is converted.
    pub bytes: &'a [u8],
}

impl Capture {
    pub(super) fn start(port: &Arc<RunningPort>) -> Self {
        let clock_origin = SystemTime::now() - (Tick::now() - Tick(0));
        Self { reader: CaptureReader::start(&port.handle), port: Arc::downgrade(port), clock_origin, lost: 0 }
    }

    /// The frames since the last call. If there are none, it waits up to `timeout` for one.
    pub fn read(&mut self, timeout: Duration) -> impl Iterator<Item = CapturedFrame<'_>> {
        let clock_origin = self.clock_origin;
        let recording = self.reader.read(timeout);
        self.lost += recording.lost;
        recording.frames().map(move |(time, direction, bytes)| CapturedFrame {
            time: clock_origin + (time - Tick(0)),
            is_from_port: direction == Direction::Ingress,
            bytes,
        })
    }

    /// How many frames were lost up to the last read, because earlier ones were not read in time.
    pub fn lost(&self) -> u64 {
        self.lost
    }

    /// Whether the port has been removed. It counts towards the switch's 4,096 ports until this is dropped.
    pub fn has_ended(&self) -> bool {
        self.port.strong_count() == 0
    }
}

crate::library::opaque_debug!(Capture);
