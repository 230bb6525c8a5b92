//! What a front end has said, apart from its memory table and descriptors.

use vuswitch_virtio_net::Features;
use vuswitch_virtqueue::RingBase;

#[derive(Clone, Debug, Default)]
pub(crate) struct Negotiated {
    pub features: Features,
    pub protocol_features: u64,
    pub status: u64,
    pub rings: Vec<RingState>,
    /// `None` before the first message.
    pub began_with_set_owner: Option<bool>,
    /// Then the control queue is ours to serve too.
    pub has_read_config: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RingState {
    pub size: u32,
    /// Descriptors, driver area and device area, in the front end's address space.
    pub addresses: Option<[u64; 3]>,
    pub log_address: Option<u64>,
    pub base: Option<RingBase>,
    pub is_started: bool,
    pub is_enabled: bool,
}
