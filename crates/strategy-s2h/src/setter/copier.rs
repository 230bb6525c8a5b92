//! Copies frames to a guest, and counts them where the switch can still see it if the setter is killed.

use std::sync::Arc;

use vuswitch_strategy_copy::Copier;
use vuswitch_virtio_net::{ByteMover, Placement, SourceHook};

use super::backpressure::{Backpressure, BackpressureHook};

#[derive(Clone)]
pub(super) struct CountingCopier(pub Arc<Backpressure>);

impl ByteMover for CountingCopier {
    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>) {
        let mut frames = 0;
        let mut bytes = 0;
        Copier.fill(placements.inspect(|placement| {
            frames += 1;
            bytes += placement.frame.len();
        }));
        self.0.count_delivered(frames, bytes);
    }

    fn source_hook(&self) -> Option<Box<dyn SourceHook>> {
        Some(Box::new(BackpressureHook(self.0.clone())))
    }
}
