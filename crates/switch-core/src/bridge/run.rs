//! Consecutive frames with the same addresses and tag, which share one decision.

use super::table::{AddressKey, AddressSlots};
use crate::frame::TagChange;
use crate::packet::ethernet::{FrameStart, VlanTag};
use crate::policy::{Policy, Tagging, VlanSet};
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
        let (vlan, tag) = sender.vlans.of_frame(start.tag(), named).ok_or(DropReason::WrongVlan)?;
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

    /// Sends the frames to a port, in the form that their VLAN has there.
    #[inline(always)]
    pub fn send(&self, port: PortId, tagging: Tagging, to: &mut Routes) {
        let change = match (self.tag, tagging) {
            (VlanTag::None | VlanTag::Foreign, Tagging::Untagged | Tagging::InnerOnly)
            | (VlanTag::Vlan(_), Tagging::Tagged)
            | (VlanTag::Inner, Tagging::InnerOnly) => return to.send(self.frames, port),
            (VlanTag::Priority, _) if self.vlan == 0 => return to.send(self.frames, port),
            // The receiver would take the inner tag for the frame's VLAN.
            (VlanTag::Inner, Tagging::Untagged) => return to.withheld.push((port, self.frames, DropReason::WrongVlan)),
            (VlanTag::Inner, Tagging::Tagged) => TagChange::Push,
            (VlanTag::Vlan(_), Tagging::InnerOnly) => TagChange::Pop,
            (_, Tagging::Tagged) => TagChange::Set,
            (_, Tagging::Untagged | Tagging::InnerOnly) => TagChange::Strip,
        };
        to.send(self.frames, port);
        to.retag(self.frames, port, change, self.vlan);
    }
}
