//! The control queue (5.1.6.5) of a device with one queue pair, for a front end that does not serve it itself.

use std::sync::atomic::{Ordering, fence};

use vuswitch_core::{Fault, ScatterWriter, SharedBytesMut};
use vuswitch_virtqueue::{ChainWalk, DeviceRing, EITHER_DIRECTION, RingError, UsedElement};

use crate::Features;
use crate::queue::Virtqueue;

const CLASS_ANNOUNCE: u8 = 3;
const ANNOUNCE_ACK: u8 = 0;
const CLASS_MQ: u8 = 4;
const MQ_VQ_PAIRS_SET: u8 = 0;
const OK: u8 = 0;
const ERR: u8 = 1;

pub trait ControlQueue: Send {
    /// Answers one command. `false`: there was none, and the driver has been asked to kick for the next.
    fn answer_one(&mut self) -> Result<bool, Fault>;

    /// Whether the driver wants an interrupt for the answers since the last call.
    fn wants_interrupt(&mut self) -> bool;
}

impl<R: DeviceRing> ControlQueue for Virtqueue<R> {
    fn answer_one(&mut self) -> Result<bool, Fault> {
        let outcome = answer_next(self);
        self.setup.verdict(outcome.map(drop))?;
        self.publish();
        Ok(outcome == Ok(true) || !self.arm(self.ring.cursor()))
    }

    fn wants_interrupt(&mut self) -> bool {
        // Pairs with the driver's fence between asking for an interrupt and looking at the used ring.
        fence(Ordering::SeqCst);
        self.ring.wants_interrupt()
    }
}

fn answer_next<R: DeviceRing>(Virtqueue { ring, setup, used, .. }: &mut Virtqueue<R>) -> Result<bool, RingError> {
    let Some((mut chain, first)) = ring.pop()? else { return Ok(false) };
    let mut walk = ChainWalk {
        memory: &mut setup.memory.translator(0),
        allows_indirect: setup.features.contains(Features::INDIRECT_DESC),
        direction: EITHER_DIRECTION,
        wanted: usize::MAX,
        descriptors: 0,
    };
    let mut command = [0; 4];
    let command_bytes = [SharedBytesMut::from(&mut command[..])];
    let mut command_copy = ScatterWriter::new(&command_bytes);
    // The answer goes in the buffer's last byte.
    let mut last_byte = None;
    walk.buffer(ring, &mut chain, first, |address, piece| {
        command_copy.write(piece.as_readable());
        let offset = piece.len() - 1;
        last_byte = Some((address + offset as u64, piece.split_at(offset).1));
    })?;
    let answer = match command {
        [CLASS_MQ, MQ_VQ_PAIRS_SET, 1, 0] | [CLASS_ANNOUNCE, ANNOUNCE_ACK, ..] => OK,
        _ => ERR,
    };
    if let Some((address, destination)) = last_byte {
        destination.update([answer]);
        if let Some((log, _)) = &setup.log {
            log.mark(address, 1);
        }
    }
    used.push(UsedElement::new(chain, last_byte.is_some().into(), false));
    Ok(true)
}
