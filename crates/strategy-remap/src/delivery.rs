//! One batch into a guest that has an area: lease, choose, clear, swap, and write the headers.

use std::ops::Range;

use vuswitch_core::{Frame, ScatterWriter, SharedBytes};
use vuswitch_virtio_net::Placement;

use crate::area::{Area, PagePiece};
use crate::counters::{BatchCounts, DeliveryPath};
use crate::transmit::RemapGuest;
use crate::uapi::{self, PAGE};

/// A frame that starts later in its page than this is taken to share the page with something else.
const MOST_HEADROOM: usize = 128;
static ZEROES: [u8; PAGE] = [0; PAGE];

pub fn deliver<'a>(
    placements: impl Iterator<Item = Placement<'a>>,
    mut receiver: RemapGuest,
    swap_from: usize,
    counts: &mut BatchCounts,
) {
    let placements: Vec<_> = placements.collect();
    // Every lease is taken before the first claim, which a later lease would wait for.
    let buffers = placements.iter().flat_map(|placement| placement.destinations);
    let taken: Vec<_> = buffers.map(|buffer| receiver.leases.take(buffer.as_readable())).collect();

    // The frames of one call come from one batch, and so from one sender.
    let sender = placements.first().and_then(|placement| placement.frame.lender()?.downcast_ref::<RemapGuest>());
    let mut plan = sender.map(|sender| SwapPlan::new(sender, &receiver));
    let mut later = &taken[..];
    let mut in_view = Vec::new();
    for placement in placements {
        let leases = later.split_off(..placement.destinations.len()).unwrap_or_default();
        let planned = match &mut plan {
            _ if placement.frame.len() < swap_from => Err(DeliveryPath::Small),
            Some(plan) => plan.add(placement, all_of(leases)),
            None => Err(DeliveryPath::NotFromArea),
        };
        let Err(reason) = planned else { continue };
        in_view.clear();
        for (&buffer, leases) in placement.destinations.iter().zip(leases) {
            match leases.clone() {
                Some(leases) => in_view.extend(leases.map(|lease| receiver.leases.bytes(lease))),
                None => in_view.push(buffer),
            }
        }
        let mut relocated: Placement<'_> = placement;
        relocated.destinations = &in_view;
        relocated.copy();
        counts.add(reason);
    }
    if let Some(plan) = plan.filter(|plan| !plan.pairs.is_empty()) {
        plan.carry_out(counts);
    }
}

/// The leases on all of a frame's buffers. `None` if some of them lie outside the area.
fn all_of(leases: &[Option<Range<usize>>]) -> Option<Range<usize>> {
    let all = leases.first()?.as_ref()?.start..leases.last()?.as_ref()?.end;
    leases.iter().all(Option::is_some).then_some(all)
}

/// The swaps of one batch. Every slot in it is claimed until it is carried out.
struct SwapPlan<'a> {
    sender: &'a RemapGuest,
    receiver: &'a RemapGuest,
    /// The first of the sender's leases that comes after those of the last frame.
    unvisited: usize,
    /// Each frame, with its part of `pairs`.
    frames: Vec<(Placement<'a>, Range<usize>)>,
    pairs: Vec<uapi::Pair>,
    /// For each pair, the sender's lease and the receiver's.
    leases: Vec<(usize, usize)>,
}

impl<'a> SwapPlan<'a> {
    fn new(sender: &'a RemapGuest, receiver: &'a RemapGuest) -> Self {
        Self { sender, receiver, unvisited: 0, frames: Vec::new(), pairs: Vec::new(), leases: Vec::new() }
    }

    fn areas(&self) -> [&'a Area; 2] {
        [self.sender.leases.area(), self.receiver.leases.area()]
    }

    /// Adds a frame, or says why it must be copied.
    fn add(&mut self, placement: Placement<'a>, buffer_leases: Option<Range<usize>>) -> Result<(), DeliveryPath> {
        let areas = self.areas();
        if self.sender.is_migrating || self.receiver.is_migrating {
            return Err(DeliveryPath::Migrating);
        }
        if !placement.frame.may_be_taken() {
            return Err(DeliveryPath::Flooded);
        }
        if std::ptr::eq(areas[0], areas[1]) {
            return Err(DeliveryPath::SameArea);
        }
        let frame_leases = self.leases_of(placement.frame).ok_or(DeliveryPath::NotFromArea)?;
        let buffer_leases = buffer_leases.ok_or(DeliveryPath::Layout)?;
        let sent = &self.sender.leases.pieces()[frame_leases.clone()];
        let buffers = &self.receiver.leases.pieces()[buffer_leases.clone()];
        if !are_alike(sent, buffers, placement.header_len) || self.pairs.len() + sent.len() > uapi::MAX_BATCH {
            return Err(DeliveryPath::Layout);
        }
        let slots = sent.iter().zip(buffers).map(|(from, to)| [from.slot, to.slot]);
        let claims = slots.clone().flat_map(|slots| areas.into_iter().zip(slots));
        if let Some(claimed) = claims.clone().position(|(area, slot)| !area.claim(slot)) {
            claims.take(claimed).for_each(|(area, slot)| area.end_claim(slot));
            return Err(DeliveryPath::PageInUse);
        }
        self.frames.push((placement, self.pairs.len()..self.pairs.len() + sent.len()));
        self.leases.extend(frame_leases.zip(buffer_leases));
        self.pairs.extend(slots.map(|slot| {
            let identity = [0, 1].map(|side| areas[side].identity(slot[side]));
            uapi::Pair { slot, identity, ..uapi::Pair::default() }
        }));
        Ok(())
    }

    /// The sender's leases under a frame, if all of it lies in the area.
    fn leases_of(&mut self, frame: Frame<'_>) -> Option<Range<usize>> {
        let leases = &self.sender.leases;
        let count = leases.pieces().len();
        let place = |bytes: SharedBytes<'_>| (bytes.as_ptr(), bytes.len());
        let place_of = |lease| place(leases.bytes(lease).as_readable());
        let origin = frame.origin().map(place);
        let first = origin.clone().next()?;
        let start = (self.unvisited..count).find(|&lease| place_of(lease) == first)?;
        let end = Some(start + origin.clone().count()).filter(|&end| end <= count)?;
        self.unvisited = end;
        (start..end).map(place_of).eq(origin).then_some(start..end)
    }

    fn carry_out(mut self, counts: &mut BatchCounts) {
        let [from, to] = [&self.sender.leases, &self.receiver.leases];
        let sent = from.pieces();
        if self.sender.tenant.is_none() || self.sender.tenant != self.receiver.tenant {
            for &(ours, theirs) in &self.leases {
                let (before, rest) = from.page(ours).split_at(sent[ours].start);
                for bytes in [before, rest.split_at(sent[ours].len).1, to.page(theirs)] {
                    bytes.fill(ZEROES[..].into());
                }
            }
        }
        Area::swap(self.areas(), &mut self.pairs);

        for (placement, range) in self.frames {
            let pairs = &self.pairs[range.clone()];
            let leases = &self.leases[range];
            for (&(ours, theirs), _) in leases.iter().zip(pairs).filter(|(_, pair)| pair.result <= 0) {
                let destination = to.page(theirs).split_at(sent[ours].start).1.split_at(sent[ours].len).0;
                destination.fill(from.bytes(ours).as_readable());
            }
            // The sender could rewrite its page until the swap, and what was checked is what must arrive.
            let first_buffer = [to.bytes(leases[0].1)];
            let mut start = ScatterWriter::new(&first_buffer);
            start.write(placement.header()[..placement.header_len].into());
            start.write(placement.frame.snapshot().into());
            counts.add(outcome(pairs));
        }
    }
}

/// Whether a frame runs from near the start of a page through whole pages, and its buffers do the same.
fn are_alike(sent: &[PagePiece], buffers: &[PagePiece], header_len: usize) -> bool {
    let (Some((first, rest)), Some((first_buffer, other_buffers))) = (sent.split_first(), buffers.split_first()) else {
        return false;
    };
    let place = |piece: &PagePiece| (piece.start, piece.len);
    first.start <= MOST_HEADROOM
        && (first_buffer.start + header_len, first_buffer.len) == (first.start, header_len + first.len)
        && sent.windows(2).all(|two| two[0].start + two[0].len == PAGE && two[1].start == 0)
        && rest.iter().map(place).eq(other_buffers.iter().map(place))
}

/// A frame counts under the slowest way that any of its pages took.
fn outcome(pairs: &[uapi::Pair]) -> DeliveryPath {
    if pairs.iter().any(|pair| pair.result <= 0) {
        DeliveryPath::Refused
    } else if pairs.iter().all(|pair| pair.result == uapi::SWAPPED_IN_PLACE) {
        DeliveryPath::InPlace
    } else {
        DeliveryPath::Portable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alike(sent: &[(usize, usize)], buffers: &[(usize, usize)]) -> bool {
        let pieces = |places: &[(usize, usize)]| -> Vec<_> {
            places.iter().map(|&(start, len)| PagePiece { slot: 0, start, len }).collect()
        };
        are_alike(&pieces(sent), &pieces(buffers), 12)
    }

    #[test]
    fn frames_at_one_offset_near_the_start_of_whole_pages_are_alike() {
        assert!(alike(&[(12, 1514)], &[(0, 1526)]));
        assert!(alike(&[(64, 4032), (0, 4096), (0, 9)], &[(52, 4044), (0, 4096), (0, 9)]));
    }

    #[test]
    fn frames_that_are_shifted_cut_or_deep_in_a_page_are_not() {
        assert!(!alike(&[(12, 1514)], &[(52, 1526)]));
        assert!(!alike(&[(2060, 1514)], &[(2048, 1526)]));
        assert!(!alike(&[(12, 1514)], &[(0, 12), (12, 1514)]));
        assert!(!alike(&[(12, 1000), (0, 514)], &[(0, 1012), (0, 514)]));
        assert!(!alike(&[(12, 4084), (0, 100)], &[(0, 4096), (8, 100)]));
        assert!(!alike(&[], &[]));
    }
}
