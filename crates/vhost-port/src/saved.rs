//! A connection, as one version of the switch hands it to the next. Later versions must read this form.

use serde::{Deserialize, Serialize};
use vuswitch_virtio_net::Features;
use vuswitch_virtqueue::RingBase;

use crate::memory::RegionSpec;
use crate::negotiated::{Negotiated, RingState};
use vuswitch_port_runtime::SavedFd;

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedConnection {
    pub channel: SavedChannel,
    pub rings: SavedRings,
}

/// With the part of a message that has come so far.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedChannel {
    pub socket: SavedFd,
    pub bytes: Vec<u8>,
    pub descriptors: Vec<SavedFd>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedRings {
    pub state: SavedState,
    pub mtu: Option<u16>,
    pub memory: Vec<(SavedRegion, SavedFd)>,
    /// The file, the offset and the size.
    pub log: Option<(SavedFd, u64, u64)>,
    /// Each ring's kick and call.
    pub eventfds: Vec<[Option<SavedFd>; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_channel: Option<SavedFd>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedState {
    features: u64,
    protocol_features: u64,
    status: u64,
    rings: Vec<SavedRing>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    began_with_set_owner: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_read_config: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedRing {
    size: u32,
    addresses: Option<[u64; 3]>,
    log_address: Option<u64>,
    base: Option<SavedBase>,
    is_started: bool,
    is_enabled: bool,
}

#[derive(Serialize, Deserialize)]
enum SavedBase {
    Claimed(u16),
    Known(u16),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedRegion {
    guest_address: u64,
    len: u64,
    front_end_address: u64,
    file_offset: u64,
}

impl From<Negotiated> for SavedState {
    fn from(state: Negotiated) -> Self {
        Self {
            features: state.features.0,
            protocol_features: state.protocol_features,
            status: state.status,
            rings: state.rings.into_iter().map(Into::into).collect(),
            began_with_set_owner: state.began_with_set_owner == Some(true),
            has_read_config: state.has_read_config,
        }
    }
}

impl From<SavedState> for Negotiated {
    fn from(saved: SavedState) -> Self {
        let has_spoken = saved.began_with_set_owner || saved.protocol_features != 0;
        Self {
            features: Features(saved.features),
            protocol_features: saved.protocol_features,
            status: saved.status,
            rings: saved.rings.into_iter().map(Into::into).collect(),
            began_with_set_owner: has_spoken.then_some(saved.began_with_set_owner),
            has_read_config: saved.has_read_config,
        }
    }
}

impl From<RingState> for SavedRing {
    fn from(RingState { size, addresses, log_address, base, is_started, is_enabled }: RingState) -> Self {
        let base = base.map(|base| match base {
            RingBase::Claimed(position) => SavedBase::Claimed(position),
            RingBase::Known(position) => SavedBase::Known(position),
        });
        Self { size, addresses, log_address, base, is_started, is_enabled }
    }
}

impl From<SavedRing> for RingState {
    fn from(SavedRing { size, addresses, log_address, base, is_started, is_enabled }: SavedRing) -> Self {
        let base = base.map(|base| match base {
            SavedBase::Claimed(position) => RingBase::Claimed(position),
            SavedBase::Known(position) => RingBase::Known(position),
        });
        Self { size, addresses, log_address, base, is_started, is_enabled }
    }
}

impl From<RegionSpec> for SavedRegion {
    fn from(RegionSpec { guest_address, len, front_end_address, file_offset }: RegionSpec) -> Self {
        Self { guest_address, len, front_end_address, file_offset }
    }
}

impl From<SavedRegion> for RegionSpec {
    fn from(SavedRegion { guest_address, len, front_end_address, file_offset }: SavedRegion) -> Self {
        Self { guest_address, len, front_end_address, file_offset }
    }
}
