//! Puts one guest's fragments together, in bounded memory.

use std::collections::VecDeque;
use std::time::Duration;

use smoltcp::storage::Assembler;
use vuswitch_core::Tick;

use super::packet::{FragmentPlace, IpEnvelope, WholePacket};

const MOST_PACKETS: usize = 16;
const LIFETIME: Duration = Duration::from_secs(30);

/// The oldest packet makes way for a new one.
#[derive(Default)]
pub struct Reassembly(VecDeque<PartialPacket>);

struct PartialPacket {
    envelope: IpEnvelope,
    id: u32,
    expires: Tick,
    payload: Vec<u8>,
    filled: Assembler,
    len: Option<usize>,
}

impl Reassembly {
    /// Returns the packet that this fragment completes.
    pub fn add(&mut self, fragment: &WholePacket<'_>, place: FragmentPlace, now: Tick) -> Option<Vec<u8>> {
        self.0.retain(|partial| now < partial.expires);
        let envelope = fragment.envelope;
        let index = self.0.iter().position(|it| (it.envelope, it.id) == (envelope, place.id));
        let mut partial = index.and_then(|index| self.0.remove(index)).unwrap_or_else(|| PartialPacket {
            envelope,
            id: place.id,
            expires: now + LIFETIME,
            payload: Vec::new(),
            filled: Assembler::new(),
            len: None,
        });
        partial.add(fragment.payload, place)?;
        if partial.len == Some(partial.filled.peek_front()) {
            return Some(envelope.wrap(&partial.payload[..partial.filled.peek_front()]));
        }
        if self.0.len() == MOST_PACKETS {
            self.0.pop_front();
        }
        self.0.push_back(partial);
        None
    }
}

impl PartialPacket {
    /// `None`: the packet is impossible.
    fn add(&mut self, bytes: &[u8], place: FragmentPlace) -> Option<()> {
        let header = if self.envelope.source.is_ipv4() { self.envelope.header_len() } else { 0 };
        let end = Some(place.offset + bytes.len()).filter(|end| header + end <= u16::MAX.into())?;
        self.filled.add(place.offset, bytes.len()).ok()?;
        self.payload.resize(self.payload.len().max(end), 0);
        self.payload[place.offset..end].copy_from_slice(bytes);
        if place.is_last {
            self.len = Some(end);
        }
        Some(())
    }
}
