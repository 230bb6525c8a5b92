//! Copies of a port's frames, for whoever reads them. A slow reader loses copies, never traffic.

use std::any::Any;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use vuswitch_core::{Fault, FrameGroup, Needs, PortHandle, Stage, StageContext, Tick};
use vuswitch_keys::Key;

use crate::feature::Feature;

const MOST_BYTES: usize = 4 << 20;
const MOST_FRAMES: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct CaptureStage {
    buffers: Vec<Arc<CaptureBuffer>>,
}

impl Feature for CaptureStage {
    const NAME: &'static str = "capture";
    /// A [`CaptureReader`] turns it on.
    const KEYS: &'static [Key<Self>] = &[];
}

impl Stage for CaptureStage {
    fn needs(&self) -> Needs {
        if self.buffers.is_empty() { Needs::Nothing } else { Needs::EveryFrame }
    }

    fn ingress(&mut self, _: FrameGroup<'_>, context: &mut StageContext<'_>) {
        self.buffers.iter().for_each(|buffer| buffer.record(context.all_frames, Direction::Ingress, context.now));
    }

    fn departing(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        self.buffers.iter().for_each(|buffer| buffer.record(frames, Direction::Egress, context.now));
    }

    fn inherit(&mut self, previous: Box<dyn Stage>) -> Result<(), Fault> {
        *self = *(previous as Box<dyn Any>).downcast().map_err(|_| "another stage has its name")?;
        Ok(())
    }
}

/// Gets a port's frames until it is dropped, and keeps the port's number from being used again until then.
pub struct CaptureReader {
    port: PortHandle,
    buffer: Arc<CaptureBuffer>,
    recording: Recording,
}

impl CaptureReader {
    /// For a port that has the stages that [`crate::build`] makes. It misses no frame that is sent after it returns.
    pub fn start(port: &PortHandle) -> Self {
        let buffer = Arc::<CaptureBuffer>::default();
        port.change_stage(|capture: &mut CaptureStage| capture.buffers.push(buffer.clone()));
        Self { port: port.clone(), buffer, recording: Recording::default() }
    }

    /// Waits up to `patience` for a frame.
    pub fn read(&mut self, patience: Duration) -> &Recording {
        self.recording.bytes.clear();
        self.recording.frames.clear();
        self.recording.lost = 0;
        let waited = self.buffer.has_frames.wait_timeout_while(self.buffer.lock(), patience, |it| it.frames.is_empty());
        std::mem::swap(&mut self.recording, &mut waited.unwrap_or_else(PoisonError::into_inner).0);
        &self.recording
    }
}

impl Drop for CaptureReader {
    fn drop(&mut self) {
        self.port
            .change_stage(|capture: &mut CaptureStage| capture.buffers.retain(|it| !Arc::ptr_eq(it, &self.buffer)));
    }
}

/// Seen from the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Taken from the port, whatever became of it.
    Ingress,
    /// Routed to the port, before its offloads are converted.
    Egress,
}

/// The frames since a capture was last read.
pub struct Recording {
    bytes: Vec<u8>,
    frames: Vec<(Tick, Direction, usize)>,
    /// How many more came after these, and found no room.
    pub lost: u64,
}

impl Default for Recording {
    fn default() -> Self {
        Self { bytes: Vec::with_capacity(MOST_BYTES), frames: Vec::with_capacity(MOST_FRAMES), lost: 0 }
    }
}

impl Recording {
    pub fn frames(&self) -> impl Iterator<Item = (Tick, Direction, &[u8])> {
        let mut rest = &self.bytes[..];
        self.frames.iter().map_while(move |&(time, direction, len)| Some((time, direction, rest.split_off(..len)?)))
    }
}

#[derive(Default)]
struct CaptureBuffer {
    recording: Mutex<Recording>,
    has_frames: Condvar,
}

impl CaptureBuffer {
    fn lock(&self) -> MutexGuard<'_, Recording> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record(&self, group: FrameGroup<'_>, direction: Direction, now: Tick) {
        let Recording { bytes, frames, lost } = &mut *self.lock();
        if frames.is_empty() {
            self.has_frames.notify_one();
        }
        for frame in group {
            let start = bytes.len();
            if start + frame.len() > MOST_BYTES || frames.len() == MOST_FRAMES {
                *lost += 1;
                continue;
            }
            bytes.resize(start + frame.len(), 0);
            frame.write_to((&mut bytes[start..]).into());
            frames.push((now, direction, frame.len()));
        }
    }
}
