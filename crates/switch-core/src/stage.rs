//! The seam for optional features of a port.

use std::any::Any;

use crate::stats::PortStats;
use crate::{Fault, FrameGroup, FrameSet, Pacer, PortId, PortLog, Routes, Stat, Tick};

/// A port's stages by name, in the order of ingress. Egress passes them in reverse.
pub type Stages = Vec<(&'static str, Box<dyn Stage>)>;

/// Which of its port's frames a stage must see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    /// It is idle, and no hook is called.
    Nothing,
    /// Those that the switch routes, which include every broadcast and multicast. None cuts through.
    RoutedFrames,
    /// No frame to or from the port may follow a cached route either.
    EveryFrame,
}

/// One optional step on a port's way in and out. Workers call the hooks, one at a time, so they must not wait.
pub trait Stage: Any + Send {
    /// Asked again each time that the stage is changed from outside.
    fn needs(&self) -> Needs;

    /// Sees what the port sends, before anything is learned from it.
    fn ingress(&mut self, _frames: FrameGroup<'_>, _context: &mut StageContext<'_>) {}

    /// Sees where those frames go, before any is delivered.
    fn routed(&mut self, _frames: FrameGroup<'_>, _routes: &Routes, _context: &mut StageContext<'_>) {}

    /// Sees what the port is sent, with the tags that it gets, and before offloads are converted for it.
    fn egress(&mut self, _frames: FrameGroup<'_>, _context: &mut StageContext<'_>) {}

    /// Tells a stage that is not idle whether its port can be sent frames, after each change of that or of the
    /// port's keys. Returns frames to send it. No worker calls this.
    fn set_receiving(&mut self, _is_receiving: bool, _now: Tick) -> Vec<Vec<u8>> {
        Vec::new()
    }

    /// Ports off the bridge that also get what the port sends and what is routed to it, each frame once.
    /// Asked whenever `needs` is, which must then be [`Needs::EveryFrame`].
    fn further_receivers(&self) -> &[PortId] {
        &[]
    }

    /// For a stage that puts off, repeats or drops those frames one by one. It must need every frame meanwhile.
    fn pacer(&mut self) -> Option<&mut dyn Pacer> {
        None
    }

    /// Sees the frames that every egress hook and pacer has kept, when they are due.
    fn departing(&mut self, _frames: FrameGroup<'_>, _context: &mut StageContext<'_>) {}

    /// The state that must outlast an upgrade. Every later release must be able to `restore` it.
    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    fn restore(&mut self, _saved: &[u8]) -> Result<(), Fault> {
        Ok(())
    }

    /// Takes over from the stage of the same name, when any of the port's keys has changed.
    fn inherit(&mut self, previous: Box<dyn Stage>) -> Result<(), Fault> {
        previous.save().map_or(Ok(()), |saved| self.restore(&saved))
    }
}

/// What a hook may know and do.
pub struct StageContext<'a> {
    pub now: Tick,
    pub log: &'a PortLog,
    /// Also has the frames that were dropped before this stage. Of the malformed ones, only the bytes may be used.
    pub all_frames: FrameGroup<'a>,
    pub(crate) stats: &'a PortStats,
    pub(crate) kept: FrameSet,
    pub(crate) cost: u64,
    pub(crate) sent: Vec<Vec<u8>>,
}

impl<'a> StageContext<'a> {
    pub(crate) fn kept_frames(&self) -> FrameGroup<'a> {
        self.all_frames.only(self.kept)
    }

    /// Takes frames out of the batch, and counts them among the port's drops.
    pub fn drop(&mut self, frames: FrameSet, reason: &'static str) {
        let dropped = self.kept & frames;
        if !dropped.is_empty() {
            self.stats.counter(Stat::DROPS, &[("reason", reason)]).add(dropped.count() as u64);
            self.kept -= dropped;
        }
    }

    /// From an egress hook: sends the port frames of the stage's own, which pass no stage.
    pub fn send_to_port(&mut self, frames: impl IntoIterator<Item = Vec<u8>>) {
        self.sent.extend(frames);
    }

    /// Adds to what the batch costs its sender, in the time that it takes to copy one byte.
    pub fn charge(&mut self, cost: u64) {
        self.cost += cost;
    }
}
