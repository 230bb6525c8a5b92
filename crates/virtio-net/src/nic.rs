//! The running queues of one NIC, whoever tells us of them: a vhost-user front end, or a VMM in this process.

use std::collections::BTreeMap;
use std::io;

use vuswitch_core::{Fault, PortQueues, Warning, WarningKind};
use vuswitch_virtqueue::{Backing, RingError, RingLayout};

use crate::control::ControlQueue;
use crate::hook::{SourceHook, with_hook};
use crate::queue::{QueuePosition, QueueSetup};
use crate::receive::ByteMover;

/// Queue `2n` receives, and queue `2n + 1` transmits. Dropping this stops them all.
pub struct NicQueues<M> {
    /// For all but starting and stopping queues.
    pub core: PortQueues,
    mover: M,
    /// `None`: the queue is paused, or has failed to start.
    queues: BTreeMap<u16, Option<(RingLayout, QueuePosition)>>,
}

impl<M: ByteMover + Clone> NicQueues<M> {
    pub fn new(core: PortQueues, mover: M) -> Self {
        Self { core, mover, queues: BTreeMap::new() }
    }

    /// Starts a queue that does not run. `files` are those of its memory, and `hook` is for a transmit queue.
    pub fn start<'a, H: SourceHook + ?Sized>(
        &mut self,
        setup: QueueSetup,
        files: impl Iterator<Item = Backing<'a>>,
        hook: Option<Box<H>>,
    ) -> Result<(), RingError> {
        let number = setup.number;
        self.open(setup, |nic, setup, position| {
            nic.mover.prepare(&setup, files);
            if number.is_multiple_of(2) {
                nic.core.start_sink(number, setup.into_sink(nic.mover.clone(), position)?);
            } else {
                let source = with_hook(setup.into_source(position)?, nic.mover.source_hook());
                nic.core.start_source(number, with_hook(source, hook));
            }
            Ok(())
        })
    }

    /// The caller serves the control queue, and drops it before it pauses or stops it here.
    pub fn start_control(&mut self, setup: QueueSetup) -> Result<Box<dyn ControlQueue>, RingError> {
        self.open(setup, |_, setup, position| setup.into_control_queue(position))
    }

    fn open<T>(
        &mut self,
        setup: QueueSetup,
        run: impl FnOnce(&mut Self, QueueSetup, &QueuePosition) -> Result<T, RingError>,
    ) -> Result<T, RingError> {
        let QueueSetup { number, layout, features, .. } = setup;
        let others = self.queues.values().flatten().map(|&(layout, _)| layout);
        RingLayout::check_apart(others.chain([layout]), features.of_ring())?;
        let position = QueuePosition::default();
        let started = run(self, setup, &position)?;
        self.queues.insert(number, Some((layout, position)));
        Ok(started)
    }

    /// Stops the port because a queue could not start, until all its queues have been stopped.
    pub fn fail(&mut self, number: u16, cause: Fault) -> Fault {
        let fault = Warning { kind: WarningKind::of(&cause), text: format!("queue {number}: {cause}") }.into();
        self.queues.insert(number, None);
        self.core.fail(&fault);
        fault
    }

    /// Sends one frame as if the guest had.
    pub fn inject(&mut self, frame: Vec<u8>) -> io::Result<()> {
        self.core.inject(frame, |source| with_hook(source, self.mover.source_hook()))
    }

    /// `None`: the queue does not run.
    pub fn position(&self, number: u16) -> Option<u16> {
        self.queues.get(&number)?.as_ref().map(|(_, position)| position.get())
    }

    /// Takes a queue from the workers, and says where it stands if it ran. Frames for it wait.
    pub fn pause(&mut self, number: u16) -> Option<u16> {
        let (_, position) = self.queues.get_mut(&number)?.take()?;
        self.core.pause(number);
        Some(position.get())
    }

    /// Like `pause`, but for good.
    pub fn stop(&mut self, number: u16) -> Option<u16> {
        let running = self.queues.remove(&number)?;
        self.core.stop(number);
        running.map(|(_, position)| position.get())
    }

    pub fn are_all_stopped(&self) -> bool {
        self.queues.is_empty()
    }
}
