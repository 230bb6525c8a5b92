//! The seam for stages that decide when a port gets its frames, and how often.

use std::time::Duration;

use crate::{Frame, Tick};

/// The part of a [`Stage`](crate::Stage) that schedules what its port is sent. A port's pacers see each frame in
/// turn, after every egress hook. The core holds the frame until it is due, and never lets it overtake another.
pub trait Pacer {
    /// Whether the next frame, which stands for several on a wire, must be scheduled as those.
    fn needs_segments(&self, size: WireSize) -> bool;

    /// Not called for a frame that an earlier pacer has dropped. A pacer counts its own drops.
    fn schedule(&mut self, size: WireSize, departure: &mut Departure);

    /// The longest `wait` that it can make of this one. A change of keys shortens the waits under way to that.
    fn longest_wait(&self, earlier: Duration) -> Duration;
}

/// What becomes of one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Departure {
    pub now: Tick,
    /// Whether there is memory to hold the frame.
    pub may_wait: bool,
    pub wait: Duration,
    /// Whether the worker must poll for the end of the wait. Otherwise the frame may be late, so that it can sleep.
    pub is_exact: bool,
    /// How many times the port gets the frame.
    pub copies: u8,
}

impl Departure {
    pub fn at_once(now: Tick) -> Self {
        Self { now, may_wait: true, wait: Duration::ZERO, is_exact: false, copies: 1 }
    }
}

/// What a frame amounts to once it is segmented.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WireSize {
    pub frames: usize,
    /// With each segment's headers.
    pub bytes: usize,
}

impl WireSize {
    /// For a frame whose offload has been checked.
    #[inline]
    pub fn of(frame: Frame<'_>) -> Self {
        let offload = frame.offload();
        if !offload.is_segmented() {
            return Self { frames: 1, bytes: frame.len() };
        }
        let payload = frame.len().saturating_sub(offload.header_len());
        let frames = payload.div_ceil(offload.segment_size().max(1)).max(1);
        Self { frames, bytes: frame.len() + (frames - 1) * offload.header_len() }
    }
}
