//! A source of frames that the switch has made for a port to send.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::offload::Offloads;
use crate::{Batch, Fault, Interrupts, Notifications, SharedBytes, Source};

pub(crate) struct PrivateFrames {
    frames: Vec<Vec<u8>>,
    kick: Arc<OwnedFd>,
}

impl PrivateFrames {
    /// For at most a batch of frames, which all go at once.
    pub fn new(frames: Vec<Vec<u8>>, kick: Arc<OwnedFd>) -> Self {
        Self { frames, kick }
    }
}

impl Notifications for PrivateFrames {
    fn kick(&self) -> Arc<OwnedFd> {
        self.kick.clone()
    }

    fn arm(&mut self) -> bool {
        self.frames.is_empty()
    }

    fn disarm(&mut self) {}

    fn notify(&mut self, _: &mut Interrupts) {}
}

impl Source for PrivateFrames {
    fn requests(&self) -> Offloads {
        Offloads::empty()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        for frame in &self.frames {
            into.push(SharedBytes::EMPTY, frame.as_slice().into());
        }
        Ok(())
    }

    fn give_back(&mut self) {
        self.frames.clear();
    }
}
