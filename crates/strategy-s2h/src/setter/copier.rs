//! Copies frames to a guest, and counts them where the switch can still see it if the setter is killed.

use std::sync::Arc;

use vuswitch_strategy_copy::Copier;
use vuswitch_virtio_net::{Landing, Mover};

use super::gate::Gate;

#[derive(Clone)]
pub(super) struct CountingCopier(pub Arc<Gate>);

impl Mover for CountingCopier {
    fn fill<'a>(&mut self, landings: impl Iterator<Item = Landing<'a>>) {
        let (mut frames, mut bytes) = (0, 0);
        Copier.fill(landings.inspect(|landing| {
            frames += 1;
            bytes += landing.frame.len();
        }));
        self.0.count_delivered(frames, bytes);
    }
}
