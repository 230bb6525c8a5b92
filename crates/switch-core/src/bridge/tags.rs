//! Frames whose tags need a second look, in a network that has VLANs.

use crate::packet::ethernet::{self, CUSTOMER_TAG, REVERSE_ARP, TAG, TYPE_AT, VLAN_BITS};
use crate::policy::VlanSet;
use crate::{BATCH, Frame, MacAddr};

/// Whether a receiver that skips tags of VLAN 0, as Linux does, could take the frame for one of these VLANs.
pub(super) fn may_pass_for(head: &[u8], vlans: &VlanSet) -> bool {
    for at in (TYPE_AT..).step_by(TAG) {
        match [at, at + 2].map(|at| ethernet::field(head, at)) {
            [Some(ether_type), _] if !ethernet::is_tag(ether_type) => return false,
            [_, Some(tag)] if tag & VLAN_BITS != 0 => return vlans.contains(tag),
            [_, Some(_)] => {}
            // The tags go on beyond what was checked.
            [_, None] => break,
        }
    }
    true
}

/// Whether it is the reverse ARP request with which a VMM announces a guest that has migrated.
#[inline]
pub(super) fn is_announcement(frame: Frame<'_>) -> bool {
    let head = frame.head();
    ethernet::field(head, TYPE_AT) == Some(REVERSE_ARP) && head.starts_with(&MacAddr::BROADCAST.0)
}

/// A VMM does not know its guest's VLANs. These are its announcement for a batch of them, those in use first.
pub(super) fn announcements(frame: Frame<'_>, vlans: &VlanSet, in_use: &VlanSet) -> Vec<Vec<u8>> {
    let (addresses, rest) = frame.head().split_at(TYPE_AT);
    let ordered = [true, false].into_iter().flat_map(|is| vlans.iter().filter(move |&it| in_use.contains(it) == is));
    ordered
        .take(BATCH)
        .map(|vlan| [addresses, &CUSTOMER_TAG.to_be_bytes(), &vlan.to_be_bytes(), rest].concat())
        .collect()
}
