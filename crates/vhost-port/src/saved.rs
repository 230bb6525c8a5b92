//! A connection, as one version of the switch hands it to the next. Later versions must read this form.

use serde::{Deserialize, Serialize};

use crate::Kept;
use crate::memory::RegionSpec;
use crate::rings::Negotiated;

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedConnection {
    pub channel: SavedChannel,
    pub rings: SavedRings,
}

/// With the part of a message that has come so far.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedChannel {
    pub socket: Kept,
    pub bytes: Vec<u8>,
    pub descriptors: Vec<Kept>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedRings {
    pub state: Negotiated,
    pub mtu: Option<u16>,
    pub memory: Vec<(RegionSpec, Kept)>,
    /// The file, the offset and the size.
    pub log: Option<(Kept, u64, u64)>,
    /// Each ring's kick and call.
    pub eventfds: Vec<[Option<Kept>; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_channel: Option<Kept>,
}
