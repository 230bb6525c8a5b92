//! The walk along a buffer's descriptors, direct and indirect, for both ring layouts.

use vuswitch_core::SharedBytesMut;

use crate::RingError;
use crate::memory::Translator;
use crate::ring::{
    DESCRIPTOR_LEN, Descriptor, DescriptorChain, DeviceRing, INDIRECT, MAX_RING_SIZE, NEXT, UsedElement, WRITE,
};

/// The most descriptors that one frame may take, over all its buffers: a ring's worth, and one for each byte.
const MOST_DESCRIPTORS_A_FRAME: usize = 100_000;

/// The direction of a [`ChainWalk`] whose buffers have both readable and writable descriptors.
pub const EITHER_DIRECTION: u16 = u16::MAX;

/// The fast path: takes up to `limit` buffers that are one descriptor each, for as long as `accept` says how much
/// it writes to them. `direction` is as for a [`ChainWalk`], and `IS_TRACKED` is what `memory` says.
#[inline(always)]
pub fn pop_plain<'m, R: DeviceRing, const IS_TRACKED: bool>(
    ring: &mut R,
    memory: &mut Translator<'m>,
    direction: u16,
    limit: usize,
    used: &mut Vec<UsedElement>,
    mut accept: impl FnMut(SharedBytesMut<'m>) -> Option<usize>,
) -> Result<(), RingError> {
    ring.look_for(limit)?;
    let mut end = used.len();
    let limit = limit.min(ring.known());
    used.resize(end + limit, UsedElement::default());
    // The inner loop calls nothing, so it has the registers to itself. It is left to change the memory region, and
    // only so often, because the guest can rewrite the address meanwhile.
    for _ in 0..limit {
        let region = *memory;
        let peek = ring.peek();
        let mut count = 0;
        let mut elsewhere = None;
        for entry in &mut used[end..] {
            let Some((id, Descriptor { address, len, flags, .. })) = peek(count) else { break };
            if flags & (NEXT | INDIRECT | WRITE) != direction {
                break;
            }
            let Some(buffer) = region.nearby(address, len as usize) else {
                elsewhere = Some(address);
                break;
            };
            if IS_TRACKED {
                region.note_use(buffer);
            }
            let Some(written) = accept(buffer) else { break };
            *entry = UsedElement::new(DescriptorChain { id, slots: 1 }, written, false);
            count += 1;
        }
        drop(peek);
        ring.skip(count as u16);
        end += count;
        if !elsewhere.is_some_and(|address| memory.turn_to(address)) {
            break;
        }
    }
    used.truncate(end);
    Ok(())
}

/// The walk over the buffers of one frame.
pub struct ChainWalk<'a, 'm> {
    pub memory: &'a mut Translator<'m>,
    pub allows_indirect: bool,
    /// `WRITE` on a receive ring, and 0 on a transmit ring.
    pub direction: u16,
    /// How many more bytes are of interest. Descriptors beyond them are checked, but not visited.
    pub wanted: usize,
    pub descriptors: usize,
}

impl<'m> ChainWalk<'_, 'm> {
    /// Visits each piece of one buffer with its guest address.
    #[inline]
    pub fn buffer<R: DeviceRing>(
        &mut self,
        ring: &mut R,
        chain: &mut DescriptorChain,
        mut descriptor: Descriptor,
        mut visit: impl FnMut(u64, SharedBytesMut<'m>),
    ) -> Result<(), RingError> {
        loop {
            if descriptor.flags & INDIRECT != 0 {
                return self.table::<R>(descriptor, &mut visit);
            }
            self.check_direction(descriptor)?;
            self.pieces(descriptor, &mut visit)?;
            if descriptor.flags & NEXT == 0 {
                return Ok(());
            }
            if chain.slots == ring.size() {
                return Err(RingError::EndlessChain);
            }
            chain.slots += 1;
            descriptor = ring.follow(chain, descriptor)?;
        }
    }

    fn table<R: DeviceRing>(
        &mut self,
        table: Descriptor,
        visit: &mut impl FnMut(u64, SharedBytesMut<'m>),
    ) -> Result<(), RingError> {
        let count = table.len / DESCRIPTOR_LEN as u32;
        if !self.allows_indirect || table.flags & NEXT != 0 {
            return Err(RingError::MisplacedIndirect);
        }
        if !(1..=MAX_RING_SIZE).contains(&count) || count * DESCRIPTOR_LEN as u32 != table.len {
            return Err(RingError::BadIndirectTable(table.len));
        }
        let mut index = 0;
        for _ in 0..count {
            let address = table.address.checked_add(u64::from(index) * DESCRIPTOR_LEN);
            let bytes = address.map_or(SharedBytesMut::EMPTY, |address| self.memory.onward(address));
            self.note_use(bytes.split_at(DESCRIPTOR_LEN as usize).0);
            let bytes = bytes.as_readable();
            let words = bytes.read_once::<8>().zip(bytes.split_at(8).1.read_once::<8>());
            let (address, rest) = words.ok_or(RingError::OutsideMemory { address: table.address, len: table.len })?;
            let entry = R::decode(address, rest);
            if entry.flags & INDIRECT != 0 {
                return Err(RingError::MisplacedIndirect);
            }
            // DPDK's driver leaves `WRITE` set in packed transmit tables, and reading such a buffer is harmless.
            if !R::IS_PACKED || self.direction == WRITE {
                self.check_direction(entry)?;
            }
            self.pieces(entry, visit)?;
            let has_next = if R::IS_PACKED { u32::from(index) + 1 < count } else { entry.flags & NEXT != 0 };
            if !has_next {
                return Ok(());
            }
            index = if R::IS_PACKED { index + 1 } else { entry.link };
            if u32::from(index) >= count {
                return Err(RingError::IndexOutOfRange(index));
            }
        }
        Err(RingError::EndlessChain)
    }

    #[inline(always)]
    fn note_use(&self, bytes: SharedBytesMut<'_>) {
        if self.memory.is_tracked() {
            self.memory.note_use(bytes);
        }
    }

    #[inline]
    fn check_direction(&self, descriptor: Descriptor) -> Result<(), RingError> {
        match descriptor.flags & WRITE {
            direction if direction == self.direction => Ok(()),
            _ if self.direction == EITHER_DIRECTION => Ok(()),
            WRITE => Err(RingError::WritableTransmitBuffer),
            _ => Err(RingError::ReadOnlyReceiveBuffer),
        }
    }

    /// A descriptor has several pieces where it crosses from one memory region into the next.
    #[inline(always)]
    fn pieces(
        &mut self,
        descriptor: Descriptor,
        visit: &mut impl FnMut(u64, SharedBytesMut<'m>),
    ) -> Result<(), RingError> {
        let outside = RingError::OutsideMemory { address: descriptor.address, len: descriptor.len };
        let mut address = descriptor.address;
        let mut left = descriptor.len as usize;
        loop {
            self.descriptors += 1;
            if self.descriptors > MOST_DESCRIPTORS_A_FRAME {
                return Err(RingError::EndlessChain);
            }
            let piece = self.memory.onward(address).split_at(left).0;
            let wanted = piece.split_at(self.wanted).0;
            if !wanted.is_empty() {
                self.wanted -= wanted.len();
                self.note_use(wanted);
                visit(address, wanted);
            }
            left -= piece.len();
            if left == 0 {
                return Ok(());
            }
            address = address.checked_add(piece.len() as u64).filter(|_| !piece.is_empty()).ok_or(outside)?;
        }
    }
}
