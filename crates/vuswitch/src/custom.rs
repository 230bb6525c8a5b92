//! A strategy that another program adds to its switch, or to the command.

use std::sync::Arc;

use arrayvec::ArrayVec;
use vuswitch_core::{BATCH, ScatterWriter, SharedBytes, SharedBytesMut};
use vuswitch_virtio_net::{ByteMover, Placement};

/// A way to move frames' bytes into a guest's buffers, such as a DMA engine.
///
/// The switch does the rest: vhost-user, rings, policy, offloads, migration and upgrades. It also writes each
/// frame's virtio header and first 64 bytes itself, from the private copy on which it decided.
///
/// Each receive queue has a value of its own. The daemon's workers call it under a seccomp filter that allows little more than
/// allocating and using open descriptors with `read` and `write`, so open what it needs when it is made. A panic aborts the process.
pub trait Strategy: Send + 'static {
    /// Carries out all of `transfers` before it returns. They are for one guest, and may be done in any order.
    fn deliver(&mut self, transfers: &[Transfer<'_>]);
}

/// Some bytes of a frame, and the place in a guest's buffer where they must go.
///
/// Guests may change either range at any moment, so make no Rust reference to them. The two can overlap.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    from: SharedBytes<'a>,
    to: SharedBytesMut<'a>,
}

impl Transfer<'_> {
    /// The bytes to read, which stay mapped until [`Strategy::deliver`] returns. There is at least one.
    pub fn source(&self) -> *const [u8] {
        std::ptr::slice_from_raw_parts(self.from.as_ptr(), self.from.len())
    }

    /// As many bytes to write, which stay mapped for as long.
    pub fn destination(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.to.as_readable().as_ptr().cast_mut(), self.to.len())
    }

    /// Does the transfer as the copy strategy would.
    pub fn copy(&self) {
        self.to.fill(self.from);
    }
}

impl std::fmt::Debug for Transfer<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Transfer").field("source", &self.source()).field("destination", &self.destination()).finish()
    }
}

pub(crate) type StrategyMaker = Arc<dyn Fn() -> Box<dyn Strategy> + Send + Sync>;

pub(crate) struct CustomMover {
    make: StrategyMaker,
    /// Only a queue's mover has one.
    strategy: Option<Box<dyn Strategy>>,
}

impl CustomMover {
    pub fn new(make: StrategyMaker) -> Self {
        Self { make, strategy: None }
    }
}

impl Clone for CustomMover {
    fn clone(&self) -> Self {
        Self::new(self.make.clone())
    }
}

impl ByteMover for CustomMover {
    fn start(&mut self) {
        self.strategy = Some((self.make)());
    }

    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>) {
        let strategy = self.strategy.as_mut().expect("a queue starts its mover");
        let mut transfers = ArrayVec::<Transfer<'a>, BATCH>::new();
        for placement in placements {
            let mut rooms = ScatterWriter::new(placement.destinations);
            rooms.write(placement.header()[..placement.header_len].into());
            rooms.write(placement.frame.head().into());
            for piece in placement.frame.pieces().skip(1) {
                rooms.place(piece, |from, to| {
                    if transfers.is_full() {
                        strategy.deliver(&transfers);
                        transfers.clear();
                    }
                    transfers.push(Transfer { from, to });
                });
            }
        }
        if !transfers.is_empty() {
            strategy.deliver(&transfers);
        }
    }
}
