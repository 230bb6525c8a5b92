//! Adds, changes and removes VLAN tags for one receiver. The payload stays in the sender's memory.

use super::{BATCH, BatchStore, Budget, Frame, FrameGroup, FrameSet, SharedBytes};
use crate::packet::ethernet::{self, CUSTOMER_TAG, TAG, TYPE_AT, VLAN_BITS};

/// Which frames change for a receiver, and how.
#[derive(Clone, Copy)]
pub(crate) struct Retagging<'r> {
    pub stripped: FrameSet,
    pub tagged: FrameSet,
    /// For each frame of the batch that gets a tag, its VLAN.
    pub vlans: &'r [u16; BATCH],
}

pub(crate) struct Retagger {
    store: BatchStore,
    tags: [[u8; TAG]; BATCH],
}

impl Default for Retagger {
    fn default() -> Self {
        Self { store: BatchStore::default(), tags: [[0; TAG]; BATCH] }
    }
}

impl Retagger {
    /// The frames in their new form. One is left out if stripping its tag would expose another, which
    /// the receiver would take for the frame's VLAN.
    pub fn apply<'a>(&'a mut self, frames: FrameGroup<'a>, how: Retagging<'_>) -> FrameGroup<'a> {
        for index in (frames.set() & how.tagged).indices() {
            let priority = own_tag(frames.batch().frame(index)).map_or(0, |tag| tag & !VLAN_BITS);
            self.tags[index] = (u32::from(CUSTOMER_TAG) << 16 | u32::from(priority | how.vlans[index])).to_be_bytes();
        }
        let batch = self.store.open(Budget::FULL);
        for (index, frame) in frames.set().indices().zip(frames) {
            let [is_tagged, is_stripped] = [how.tagged, how.stripped].map(|set| set.contains(FrameSet::of(index)));
            let old_len = if (is_tagged || is_stripped) && own_tag(frame).is_some() { TAG } else { 0 };
            let new = if is_tagged { &self.tags[index][..] } else { &[] };
            let behind = ethernet::field(frame.head(), TYPE_AT + old_len);
            if behind.is_none_or(|next| is_stripped && (old_len == 0 || ethernet::is_tag(next))) {
                continue;
            }
            let (addresses, rest) = frame.head().split_at(TYPE_AT);
            let head = [addresses, new, &rest[old_len..]].map(SharedBytes::from);
            let offload = frame.offload().shifted(new.len() as i16 - old_len as i16);
            batch.push_pieces(offload, head.into_iter().chain(frame.pieces().skip(1)));
        }
        batch.snapshot()
    }
}

fn own_tag(frame: Frame<'_>) -> Option<u16> {
    let is_tagged = ethernet::field(frame.head(), TYPE_AT) == Some(CUSTOMER_TAG);
    is_tagged.then(|| ethernet::field(frame.head(), TYPE_AT + 2).unwrap_or(0))
}
