//! A route: the switch's leave for a tenant's setter to deliver one flow by itself.

use std::time::Duration;

use vuswitch_core::packet::ethernet::unicast_flow;
use vuswitch_core::{Frame, Tick};

/// How long a route lasts. Then its frames cross the switch again for a moment, which keeps their
/// source learned and finds out whether their destination has aged.
pub const LEASE: Duration = Duration::from_secs(1);

/// See [`unicast_flow`].
pub type Flow = u128;

/// `None`: the frame is not one that a route may carry.
#[inline(always)]
pub fn flow_of(frame: Frame<'_>) -> Option<Flow> {
    unicast_flow(frame.head())
}

#[derive(Clone, Copy)]
pub struct Grant {
    pub flow: Flow,
    /// The number under which the setter serves the destination.
    pub to: u32,
    /// The route is void once the channel shows another.
    pub epoch: u32,
    pub until: Tick,
}

impl Grant {
    pub const LEN: usize = 32;

    pub fn to_bytes(self) -> [[u8; 16]; 2] {
        let terms = u128::from(self.to) | u128::from(self.epoch) << 32 | u128::from(self.until.0) << 64;
        [self.flow, terms].map(u128::to_le_bytes)
    }

    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let [flow, terms] = [0, 1].map(|half| u128::from_le_bytes(bytes.as_chunks().0[half]));
        Self { flow, to: terms as u32, epoch: (terms >> 32) as u32, until: Tick((terms >> 64) as u64) }
    }
}
