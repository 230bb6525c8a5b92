//! A virtqueue of packets, in either layout.

use vuswitch_core::{Fault, ScatterWriter, SharedBytesMut};
use vuswitch_virtio_net::{Features, QueueSetup};
use vuswitch_virtqueue::{ChainWalk, DeviceRing, PackedRing, RingError, SplitRing, UsedElement, WRITE};
use zerocopy::IntoBytes;

use crate::packet::PacketHeader;

const HEADER: usize = size_of::<PacketHeader>();
/// A buffer with more pieces is used only so far.
const MOST_PIECES: usize = 32;

/// Each call also adds to `descriptors`.
pub trait PacketQueue: Send {
    fn setup(&self) -> &QueueSetup;

    /// Copies the next packet, as far as it fits, and says how long the copy is.
    fn take(&mut self, into: &mut [u8], descriptors: &mut usize) -> Result<Option<usize>, RingError>;

    /// Sends as much of the payload as fits in the next buffer, and says how much. `header` is told that too.
    fn put(
        &mut self,
        payload: [&[u8]; 2],
        header: &mut dyn FnMut(usize) -> PacketHeader,
        descriptors: &mut usize,
    ) -> Result<Option<usize>, Fault>;

    fn has_buffer(&self) -> bool;

    /// Says whether there was anything to publish.
    fn publish(&mut self) -> bool;

    /// The caller has issued a full fence since `publish`.
    fn wants_interrupt(&mut self) -> bool;

    /// Asks for a kick. `false`: a buffer is there already.
    fn arm(&mut self) -> bool;

    fn disarm(&mut self);

    fn position(&self) -> u16;
}

pub fn open(setup: QueueSetup) -> Result<Box<dyn PacketQueue>, RingError> {
    if setup.features.contains(Features::RING_PACKED) {
        PacketRing::<PackedRing>::open(setup)
    } else {
        PacketRing::<SplitRing>::open(setup)
    }
}

struct PacketRing<R> {
    ring: R,
    setup: QueueSetup,
    used: Vec<UsedElement>,
}

impl<R: DeviceRing> PacketRing<R> {
    fn open(setup: QueueSetup) -> Result<Box<dyn PacketQueue>, RingError> {
        let ring = R::open(&setup.memory, setup.layout, setup.features.of_ring(), setup.base)?;
        Ok(Box::new(Self { ring, setup, used: Vec::new() }))
    }
}

impl<R: DeviceRing> PacketQueue for PacketRing<R> {
    fn setup(&self) -> &QueueSetup {
        &self.setup
    }

    fn take(&mut self, into: &mut [u8], descriptors: &mut usize) -> Result<Option<usize>, RingError> {
        let Some((mut chain, first)) = self.ring.pop()? else { return Ok(None) };
        let memory = &mut self.setup.memory.translator(0);
        let allows_indirect = self.setup.features.contains(Features::INDIRECT_DESC);
        let mut walk = ChainWalk { memory, allows_indirect, direction: 0, wanted: into.len(), descriptors: 0 };
        let mut len = 0;
        walk.buffer(&mut self.ring, &mut chain, first, |_, piece| {
            len += SharedBytesMut::from(&mut into[len..]).fill(piece.as_readable());
        })?;
        *descriptors += walk.descriptors;
        self.used.push(UsedElement::new(chain, 0, false));
        Ok(Some(len))
    }

    fn put(
        &mut self,
        payload: [&[u8]; 2],
        header: &mut dyn FnMut(usize) -> PacketHeader,
        descriptors: &mut usize,
    ) -> Result<Option<usize>, Fault> {
        let in_queue = |error: RingError| error.in_queue(self.setup.number);
        let Some((mut chain, first)) = self.ring.pop().map_err(in_queue)? else { return Ok(None) };
        let memory = &mut self.setup.memory.translator(0);
        let allows_indirect = self.setup.features.contains(Features::INDIRECT_DESC);
        let wanted = HEADER + payload[0].len() + payload[1].len();
        let mut walk = ChainWalk { memory, allows_indirect, direction: WRITE, wanted, descriptors: 0 };
        let mut pieces = [SharedBytesMut::EMPTY; MOST_PIECES];
        let mut places = pieces.iter_mut();
        let keep = |_, piece| places.next().into_iter().for_each(|place| *place = piece);
        walk.buffer(&mut self.ring, &mut chain, first, keep).map_err(in_queue)?;
        *descriptors += walk.descriptors;
        let room: usize = pieces.iter().map(|piece| piece.len()).sum();
        if room < wanted.min(HEADER + 1) {
            return Err(format!("a receive buffer of {room} bytes is too short for a vsock packet").into());
        }
        let header = PacketHeader { len: (room - HEADER) as u32, ..header(room - HEADER) };
        let mut writer = ScatterWriter::new(&pieces);
        for part in [header.as_bytes(), payload[0], payload[1]] {
            writer.write(part.into());
        }
        self.used.push(UsedElement::new(chain, room, false));
        Ok(Some(room - HEADER))
    }

    fn has_buffer(&self) -> bool {
        self.ring.has_buffer_at(self.ring.cursor())
    }

    fn publish(&mut self) -> bool {
        let has_used = !self.used.is_empty();
        if has_used {
            self.ring.publish(&self.used);
            self.used.clear();
        }
        has_used
    }

    fn wants_interrupt(&mut self) -> bool {
        self.ring.wants_interrupt()
    }

    fn arm(&mut self) -> bool {
        self.ring.arm(self.ring.cursor())
    }

    fn disarm(&mut self) {
        self.ring.request_kick(None);
    }

    fn position(&self) -> u16 {
        self.ring.position()
    }
}
