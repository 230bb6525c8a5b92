//! One batch into a guest that has an area: lease, choose, clear, swap, and write the headers.

use std::ops::Range;
use std::sync::Arc;

use vuswitch_core::{Frame, ScatterWriter, SharedBytesMut};
use vuswitch_virtio_net::Placement;

use crate::area::{Area, Piece};
use crate::lender::Party;
use crate::tally::{Counts, Outcome};
use crate::{PAGE, uapi};

/// A frame that starts later in its page than this is taken to share the page with something else.
const MOST_HEADROOM: usize = 128;
static ZEROES: [u8; PAGE] = [0; PAGE];

/// A frame, and where its buffers lie.
struct Arrival<'a> {
    placement: Placement<'a>,
    rooms: Range<usize>,
    /// Among the receiver's leases. `None` if some of the buffers lie outside the area.
    pieces: Option<Range<usize>>,
}

pub fn deliver<'a>(
    placements: impl Iterator<Item = Placement<'a>>,
    mut receiver: Party,
    swap_from: usize,
    counts: &mut Counts,
) {
    // Every lease is taken before the first claim, which a later lease would wait for.
    let mut rooms = Vec::new();
    let arrivals: Vec<_> = placements.map(|placement| lease(placement, &mut receiver, &mut rooms)).collect();

    // The frames of one call come from one batch, and so from one sender.
    let sender = arrivals.first().and_then(|arrival| arrival.placement.frame.lender()?.downcast_ref::<Party>());
    let mut plan = sender.map(|sender| Plan::new(sender, &receiver));
    for Arrival { placement, rooms: range, pieces } in arrivals {
        let planned = match &mut plan {
            _ if placement.frame.len() < swap_from => Err(Outcome::Small),
            Some(plan) => plan.add(placement, pieces),
            None => Err(Outcome::NotFromArea),
        };
        if let Err(reason) = planned {
            let mut in_view: Placement<'_> = placement;
            in_view.rooms = &rooms[range];
            in_view.copy();
            counts.add(reason);
        }
    }
    if let Some(plan) = plan.filter(|plan| !plan.pairs.is_empty()) {
        plan.carry_out(counts);
    }
}

fn lease<'a>(placement: Placement<'a>, receiver: &mut Party, rooms: &mut Vec<SharedBytesMut<'a>>) -> Arrival<'a> {
    let (first_room, first_piece, mut is_in_area) = (rooms.len(), receiver.leases.pieces.len(), true);
    for &room in placement.rooms {
        if !receiver.leases.take(room.as_readable(), |part| rooms.push(part)) {
            rooms.push(room);
            is_in_area = false;
        }
    }
    let pieces = is_in_area.then_some(first_piece..receiver.leases.pieces.len());
    Arrival { placement, rooms: first_room..rooms.len(), pieces }
}

/// The swaps of one batch. Every slot in it is claimed until it is carried out.
struct Plan<'a> {
    parties: [&'a Party; 2],
    /// The sender's leases that come after those of the last frame.
    unvisited: &'a [Piece],
    /// Each frame, with the sender's pieces of it.
    frames: Vec<(Placement<'a>, &'a [Piece])>,
    pairs: Vec<uapi::Pair>,
}

impl<'a> Plan<'a> {
    fn new(sender: &'a Party, receiver: &'a Party) -> Self {
        Self { parties: [sender, receiver], unvisited: &sender.leases.pieces, frames: Vec::new(), pairs: Vec::new() }
    }

    fn areas(&self) -> [&'a Area; 2] {
        self.parties.map(|party| &*party.leases.window.area)
    }

    /// Adds a frame, or says why it must be copied.
    fn add(&mut self, placement: Placement<'a>, buffers: Option<Range<usize>>) -> Result<(), Outcome> {
        let [sender, receiver] = self.parties;
        if sender.is_migrating || receiver.is_migrating {
            return Err(Outcome::Migrating);
        }
        if !placement.frame.may_be_taken() {
            return Err(Outcome::Flooded);
        }
        if Arc::ptr_eq(&sender.leases.window.area, &receiver.leases.window.area) {
            return Err(Outcome::SameArea);
        }
        let sent = self.pieces_of(placement.frame).ok_or(Outcome::NotFromArea)?;
        let buffers = &receiver.leases.pieces[buffers.ok_or(Outcome::Layout)?];
        if !are_alike(sent, buffers, placement.header_len) || self.pairs.len() + sent.len() > uapi::MAX_BATCH {
            return Err(Outcome::Layout);
        }
        let areas = self.areas();
        let slots = sent.iter().zip(buffers).map(|(from, to)| [from.slot, to.slot]);
        let claims = slots.clone().flat_map(|slots| areas.into_iter().zip(slots));
        if let Some(claimed) = claims.clone().position(|(area, slot)| !area.claim(slot)) {
            claims.take(claimed).for_each(|(area, slot)| area.end_claim(slot));
            return Err(Outcome::PageInUse);
        }
        self.pairs.extend(slots.map(|slot| {
            let identity = [0, 1].map(|side| areas[side].identity(slot[side]));
            uapi::Pair { slot, identity, ..uapi::Pair::default() }
        }));
        self.frames.push((placement, sent));
        Ok(())
    }

    /// The sender's leases under a frame, if all of it lies in the area.
    fn pieces_of(&mut self, frame: Frame<'_>) -> Option<&'a [Piece]> {
        let [area, _] = self.areas();
        let place = |piece: &Piece| (piece.room(area).as_readable().as_ptr(), piece.len);
        let origin = frame.origin().map(|span| (span.as_ptr(), span.len()));
        let first = origin.clone().next()?;
        let start = self.unvisited.iter().position(|piece| place(piece) == first)?;
        let (pieces, rest) = self.unvisited[start..].split_at_checked(origin.clone().count())?;
        self.unvisited = rest;
        pieces.iter().map(place).eq(origin).then_some(pieces)
    }

    fn carry_out(mut self, counts: &mut Counts) {
        let ([from, to], [sender, receiver]) = (self.areas(), self.parties);
        if sender.tenant.is_none() || sender.tenant != receiver.tenant {
            for (piece, pair) in self.frames.iter().flat_map(|(_, pieces)| *pieces).zip(&self.pairs) {
                let (before, rest) = from.page(piece.slot).split_at(piece.start);
                for room in [before, rest.split_at(piece.len).1, to.page(pair.slot[1])] {
                    room.fill(ZEROES[..].into());
                }
            }
        }
        Area::swap([from, to], &mut self.pairs);

        let mut later = &self.pairs[..];
        for (placement, pieces) in self.frames {
            let pairs;
            (pairs, later) = later.split_at(pieces.len());
            for (piece, pair) in pieces.iter().zip(pairs).filter(|(_, pair)| pair.result <= 0) {
                Piece { slot: pair.slot[1], ..*piece }.room(to).fill(piece.room(from).as_readable());
            }
            // The sender could rewrite its page until the swap, and what was checked is what must arrive.
            let start = [to.page(pairs[0].slot[1]).split_at(pieces[0].start - placement.header_len).1];
            let mut start = ScatterWriter::new(&start);
            start.write(placement.header()[..placement.header_len].into());
            start.write(placement.frame.head().into());
            counts.add(outcome(pairs));
        }
    }
}

/// Whether a frame runs from near the start of a page through whole pages, and its buffers do the same.
fn are_alike(sent: &[Piece], buffers: &[Piece], header_len: usize) -> bool {
    let (Some((first, rest)), Some((first_buffer, other_buffers))) = (sent.split_first(), buffers.split_first()) else {
        return false;
    };
    let place = |piece: &Piece| (piece.start, piece.len);
    first.start <= MOST_HEADROOM
        && (first_buffer.start + header_len, first_buffer.len) == (first.start, header_len + first.len)
        && sent.windows(2).all(|two| two[0].start + two[0].len == PAGE && two[1].start == 0)
        && rest.iter().map(place).eq(other_buffers.iter().map(place))
}

/// A frame counts under the slowest way that any of its pages took.
fn outcome(pairs: &[uapi::Pair]) -> Outcome {
    if pairs.iter().any(|pair| pair.result <= 0) {
        Outcome::Refused
    } else if pairs.iter().all(|pair| pair.result == uapi::SWAPPED_IN_PLACE) {
        Outcome::InPlace
    } else {
        Outcome::Portable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alike(sent: &[(usize, usize)], buffers: &[(usize, usize)]) -> bool {
        let pieces = |places: &[(usize, usize)]| -> Vec<_> {
            places.iter().map(|&(start, len)| Piece { slot: 0, start, len }).collect()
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
