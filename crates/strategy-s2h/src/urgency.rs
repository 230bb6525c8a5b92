//! Tells every setter when a high-priority guest is busy, so that they give way to it only then.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use vuswitch_core::{Interrupts, Tick};

use crate::channel::Channel;

/// How long a guest counts as busy after it has sent.
const BUSY_TIME: Duration = Duration::from_millis(5);

/// In a switch: until when some guest is busy. Its setters share the host's cores, so all its ports share this.
static UNTIL: AtomicU64 = AtomicU64::new(0);

/// For the switch, when a high-priority port has sent.
pub fn mark_busy() {
    UNTIL.store((Tick::now() + BUSY_TIME).0, Relaxed);
}

/// For the switch, after each batch to or from a setter.
#[inline]
pub fn publish(channel: &Channel) {
    let until = UNTIL.load(Relaxed);
    if channel.urgent_until().load(Relaxed) != until {
        channel.urgent_until().store(until, Relaxed);
    }
}

/// For a setter, after each batch to or from the switch.
#[inline]
pub fn obey(channel: &Channel, interrupts: &mut Interrupts) {
    let until = &mut interrupts.core_sharing.gives_way_until;
    *until = Tick(channel.urgent_until().load(Relaxed)).max(*until);
}
