//! The copy strategy: the switch maps each guest's memory, and copies a frame once, from the sender's
//! buffer to the receiver's.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

use vuswitch_vhost_port::{GuestMapper, InProcess};
use vuswitch_virtio_net::{ByteMover, Placement};

/// This process maps the guest, and bytes are copied.
pub fn strategy() -> Box<dyn GuestMapper> {
    Box::new(InProcess(Copier))
}

/// Moves frames by copying them.
#[derive(Clone, Copy)]
pub struct Copier;

impl ByteMover for Copier {
    const ALLOWS_DIRECT_RECEIVE: bool = true;

    // Its own function, so that the loop has the registers to itself.
    #[inline(never)]
    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>) {
        for placement in placements {
            placement.copy();
        }
    }
}
