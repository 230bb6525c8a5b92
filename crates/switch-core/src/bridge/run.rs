//! Consecutive frames with the same addresses and tag, which share one decision.

use super::table::{AddressKey, AddressSlots};
use crate::packet::ethernet::{FrameStart, VlanTag};
use crate::policy::{Policy, VlanSet};
use crate::{DropReason, FrameSet, MacAddr, PortId, Routes};

/// 01:80:C2:00:00:00, first byte lowest. The fifteen addresses after it never cross a bridge; this one,
/// spanning tree's, crosses a bridge that does not run the protocol itself.
const SPANNING_TREE: u64 = 0x00c2_8001;
/// 01:00:0C:CC:CC:CD, of Cisco's spanning tree for each VLAN.
const VLAN_SPANNING_TREE: u64 = 0xcdcc_cc0c_0001;
const RESERVED_RANGE: u64 = 0x0f << 40;

#[derive(Clone, Copy, Default)]
pub(super) struct FrameRun {
    pub frames: FrameSet,
    pub source: AddressKey,
    pub destination: AddressKey,
    pub vlan: u16,
    pub tag: VlanTag,
}

impl FrameRun {
    /// Applies the sender's policy to a frame's first 16 bytes, and prefetches what the lookups will need.
    #[inline(always)]
    pub fn admit(
        frames: FrameSet,
        start: FrameStart,
        sender: &Policy,
        named: &VlanSet,
        slots: &AddressSlots,
    ) -> Result<Self, DropReason> {
        let (destination, source) = (start.destination(), start.source());
        let [source_bytes @ .., _, _] = source.to_le_bytes();
        if source & 1 == 1 || source == 0 {
            return Err(DropReason::BadSource);
        }
        if destination & !RESERVED_RANGE == SPANNING_TREE && destination != SPANNING_TREE {
            return Err(DropReason::ReservedAddress);
        }
        if !sender.allows_source(MacAddr(source_bytes)) {
            return Err(DropReason::SourceNotAllowed);
        }
        let tag = start.tag();
        let vlan = sender.vlans.of_frame(tag, named).ok_or(DropReason::WrongVlan)?;
        let [source, destination] = [source, destination].map(|mac| slots.prepare(mac, vlan, sender.network.id));
        Ok(Self { frames, source, destination, vlan, tag })
    }

    pub fn is_for_a_group(&self) -> bool {
        self.destination.word & 1 == 1
    }

    #[inline]
    pub fn is_spanning_tree(&self) -> bool {
        matches!(self.destination.word & FrameStart::ADDRESS_BITS, SPANNING_TREE | VLAN_SPANNING_TREE)
    }

    /// Sends the frames to a port, with or without their VLAN's tag.
    #[inline(always)]
    pub fn send(&self, port: PortId, leaves_tagged: bool, to: &mut Routes) {
        let is_in_that_form = match self.tag {
            VlanTag::Vlan(_) => leaves_tagged,
            VlanTag::Priority => self.vlan == 0,
            VlanTag::None | VlanTag::Foreign => !leaves_tagged,
        };
        to.send(self.frames, port);
        if !is_in_that_form {
            to.retag(self.frames, port, leaves_tagged.then_some(self.vlan));
        }
    }
}
