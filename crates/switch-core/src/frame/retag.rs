//! Adds, changes and removes VLAN tags for one receiver. The payload stays in the sender's memory.

use super::{BATCH, BatchStore, Budget, Frame, FrameGroup, FrameSet, MAX_FRAME, SharedBytes};
use crate::packet::ethernet::{self, CUSTOMER_TAG, TAG, TYPE_AT, VLAN_BITS};

#[derive(Clone, Copy)]
pub(crate) enum TagChange {
    /// The frame loses its tag, and must have no other.
    Strip,
    /// It gets a tag, in place of any that it has.
    Set,
    /// It loses its outer tag.
    Pop,
    /// It gets a tag in front of those that it has.
    Push,
}

/// For one receiver, the frames of each [`TagChange`].
#[derive(Clone, Copy, Default)]
pub(crate) struct TagChanges([FrameSet; 4]);

impl TagChanges {
    pub fn add(&mut self, frames: FrameSet, change: TagChange) {
        self.0[change as usize] |= frames;
    }

    /// Takes over what `other` says of these frames.
    pub fn adopt(&mut self, other: Self, frames: FrameSet) {
        for (ours, theirs) in self.0.iter_mut().zip(other.0) {
            *ours = (*ours - frames) | (theirs & frames);
        }
    }

    #[inline]
    pub fn frames(self) -> FrameSet {
        self.0.into_iter().collect()
    }

    fn either(self, changes: [TagChange; 2]) -> FrameSet {
        self.0[changes[0] as usize] | self.0[changes[1] as usize]
    }

    fn has(self, index: usize, change: TagChange) -> bool {
        self.0[change as usize].contains(FrameSet::of(index))
    }
}

/// Which frames change for a receiver, and how.
#[derive(Clone, Copy)]
pub(crate) struct Retagging<'r> {
    pub changes: TagChanges,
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
        let tagged = how.changes.either([TagChange::Set, TagChange::Push]);
        let outer_goes = how.changes.either([TagChange::Set, TagChange::Pop]);
        for index in (frames.set() & tagged).indices() {
            let priority = own_tag(frames.batch().frame(index)).map_or(0, |tag| tag & !VLAN_BITS);
            self.tags[index] = (u32::from(CUSTOMER_TAG) << 16 | u32::from(priority | how.vlans[index])).to_be_bytes();
        }
        let batch = self.store.open(Budget::FULL);
        for (index, frame) in frames.set().indices().zip(frames) {
            let is_stripped = how.changes.has(index, TagChange::Strip);
            let loses_tag = is_stripped || outer_goes.contains(FrameSet::of(index));
            let old_len = if loses_tag && own_tag(frame).is_some() { TAG } else { 0 };
            let new = if tagged.contains(FrameSet::of(index)) { &self.tags[index][..] } else { &[] };
            let behind = ethernet::field(frame.head(), TYPE_AT + old_len);
            let is_too_long = frame.len() + new.len() - old_len > MAX_FRAME;
            if is_too_long || behind.is_none_or(|next| is_stripped && (old_len == 0 || ethernet::is_tag(next))) {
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
