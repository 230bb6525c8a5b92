//! A front end whose every choice comes from a string of bytes, beside a bystander. The fuzzer shares this file.
//!
//! While it only repeats itself and makes legal changes, frames must flow. Whatever else it sends, replies keep to
//! the protocol, the bystander stays up, the port serves its next guest, and no descriptor is left open.

use arbitrary::Unstructured;
use vuswitch_core::PortState;
use vuswitch_guest_driver::protocol::{halves, message_flag, protocol_feature, request::*, words};
use vuswitch_guest_driver::{DriverHeader, feature};

use crate::front_end::{
    AttachedFile, ConnectionEnded, MAPPED_AT, MEMORY_AT, MEMORY_LEN, RING_SIZE, RawMessage, SteppedFrontEnd,
    TwoPortSwitch,
};

const QUERIES: [u32; 5] = [GET_FEATURES, GET_PROTOCOL_FEATURES, GET_QUEUE_NUM, GET_MAX_MEM_SLOTS, GET_STATUS];

struct MessageScenario<'a> {
    bench: &'a TwoPortSwitch,
    choices: Unstructured<'a>,
    guest: SteppedFrontEnd<'a>,
    is_honest: bool,
    acknowledges: bool,
    has_log: bool,
}

pub fn run(bench: &TwoPortSwitch, choices: &[u8]) {
    let open_files = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = open_files();
    let mut choices = Unstructured::new(choices);
    let optional = [feature::RING_PACKED, feature::EVENT_IDX, feature::MRG_RXBUF, feature::CSUM];
    let features = feature::VERSION_1 | optional.into_iter().filter(|_| choices.arbitrary().unwrap()).sum::<u64>();
    let mut bystander = started(bench, 1, feature::VERSION_1);
    for _ in 0..4 {
        let is_started = choices.int_in_range(0..=3).unwrap() < 3;
        let guest = if is_started { started(bench, 0, features) } else { SteppedFrontEnd::new(bench, 0, features) };
        let mut scenario =
            MessageScenario { bench, choices, guest, is_honest: is_started, acknowledges: is_started, has_log: false };
        while !scenario.choices.is_empty() && scenario.act(&mut bystander).is_ok() {}
        choices = scenario.choices;
        drop(scenario.guest);
        assert_eq!(bench.ports.each_ref().map(|port| port.report().state), [PortState::Waiting, PortState::Up]);
        if choices.is_empty() {
            break;
        }
    }
    assert!(converse(bench, &mut started(bench, 0, features), &mut bystander), "the port is broken for good");
    drop(bystander);
    // The worker lets go of eventfds in its own time.
    let is_clean = |_| {
        bench.step();
        open_files() <= before
    };
    assert!((0..1000).any(is_clean), "a descriptor leaked");
}

fn started(bench: &TwoPortSwitch, port: usize, features: u64) -> SteppedFrontEnd<'_> {
    let mut guest = SteppedFrontEnd::new(bench, port, features);
    for message in guest.script().iter() {
        assert_eq!(guest.send(message, 0).unwrap(), None);
    }
    guest
}

/// Whether a frame gets through each way.
fn converse(bench: &TwoPortSwitch, a: &mut SteppedFrontEnd<'_>, b: &mut SteppedFrontEnd<'_>) -> bool {
    let tell = |from: &mut SteppedFrontEnd<'_>, to: &mut SteppedFrontEnd<'_>, sender: u8| {
        let frame = [&[0xff; 6][..], &[2, 0, 0, 0, 0, sender, 0x88, 0xb5], &[sender; 50]].concat();
        let is_sent = from.tx.push(DriverHeader::default(), &frame).unwrap_or(false);
        from.tx.ring.publish();
        let arrives = |_| {
            bench.step();
            let mut got = Vec::new();
            let is_there = to.rx.pop(&mut got).is_ok() && got == frame;
            to.rx.refill();
            is_there
        };
        is_sent && (0..100).any(arrives)
    };
    tell(a, b, 1) & tell(b, a, 2)
}

impl MessageScenario<'_> {
    fn below(&mut self, limit: usize) -> usize {
        self.choices.choose_index(limit).unwrap()
    }

    fn act(&mut self, bystander: &mut SteppedFrontEnd<'_>) -> Result<(), ConnectionEnded> {
        match self.below(16) {
            0..7 => {
                let message = self.harmless();
                self.send(message).map(drop)
            }
            7..9 => self.stop_and_start_a_ring(),
            9..13 => {
                let flows = converse(self.bench, &mut self.guest, bystander);
                assert!(flows || !self.is_honest, "{:?}", self.bench.ports[0].report());
                Ok(())
            }
            13 => {
                let message = self.disruptive();
                self.send(message).map(drop)
            }
            _ => {
                let message = self.damaged();
                self.send(message).map(drop)
            }
        }
    }

    fn send(&mut self, mut message: RawMessage) -> Result<Option<Vec<u8>>, ConnectionEnded> {
        message.flags |= message_flag::NEED_REPLY * self.below(2) as u32;
        let held_back = self.below(256).saturating_sub(200);
        let reply = self.guest.send(&message, held_back);
        assert!(reply.is_ok() || !self.is_honest, "{message:?} was refused");
        let reply = reply?;
        assert_eq!(message.flags & !message_flag::NEED_REPLY, message_flag::VERSION);
        if message.request == SET_PROTOCOL_FEATURES {
            self.acknowledges =
                u64::from_ne_bytes(message.body[..].try_into().unwrap()) & protocol_feature::REPLY_ACK != 0;
        }
        self.has_log |= message.request == SET_LOG_BASE;
        match message.request {
            request if QUERIES.contains(&request) => assert_eq!(reply.as_ref().map(Vec::len), Some(8)),
            GET_VRING_BASE => assert_eq!(reply.as_ref().unwrap()[..4], message.body[..4]),
            SET_LOG_BASE => assert_eq!(reply.as_ref(), Some(&message.body)),
            _ => {
                let is_due = self.acknowledges && message.flags & message_flag::NEED_REPLY != 0;
                assert_eq!(reply, is_due.then(|| words(&[0])), "{message:?}");
            }
        }
        Ok(reply)
    }

    /// A message that a running NIC must take in its stride.
    fn harmless(&mut self) -> RawMessage {
        let mut script = self.guest.script();
        let slot = 1 + self.below(3) as u64;
        let plugged = words(&[0, slot * 2 * MEMORY_AT, MEMORY_LEN as u64, MAPPED_AT + slot * MEMORY_AT, 0]);
        script.extend([
            RawMessage::new(QUERIES[self.below(QUERIES.len())], vec![], &[]),
            RawMessage::new(ADD_MEM_REG, plugged.clone(), &[AttachedFile::Spare]),
            RawMessage::new(REM_MEM_REG, plugged, &[]),
            RawMessage::new(SET_LOG_BASE, words(&[MEMORY_LEN as u64, 0]), &[AttachedFile::Spare]),
            RawMessage::number(SET_FEATURES, self.guest.features | if self.has_log { feature::LOG_ALL } else { 0 }),
            RawMessage::number(NET_SET_MTU, 1500),
            RawMessage::number(SET_VRING_CALL, 0x100),
            RawMessage::new(SET_VRING_ERR, words(&[0]), &[AttachedFile::Call]),
            RawMessage::new(SEND_RARP, vec![2, 0, 0, 0, 0, 1, 0, 0], &[]),
        ]);
        script.swap_remove(self.below(script.len()))
    }

    fn stop_and_start_a_ring(&mut self) -> Result<(), ConnectionEnded> {
        let index = self.below(2);
        let reply = self.send(RawMessage::new(GET_VRING_BASE, halves(index as u32, 0), &[]))?.unwrap();
        let base = u32::from_ne_bytes(reply[4..].try_into().unwrap());
        match self.guest.ring(index).base_in_memory() {
            _ if !self.is_honest => {}
            Some(used_index) => assert_eq!(base, used_index),
            None => assert!(base >> 16 == base & 0xffff && base & 0x7fff < RING_SIZE.into()),
        }
        self.guest.ring_script(index, base).into_iter().try_for_each(|message| self.send(message).map(drop))
    }

    /// A well-formed message after which frames need not flow.
    fn disruptive(&mut self) -> RawMessage {
        self.is_honest = false;
        let ring = self.below(3) as u32;
        let memory = words(&[0, MEMORY_AT, MEMORY_LEN as u64, MAPPED_AT, 0]);
        match self.below(8) {
            0 => RawMessage::new([RESET_OWNER, RESET_DEVICE][self.below(2)], vec![], &[]),
            1 => RawMessage::number(SET_STATUS, 0),
            2 => RawMessage::new(SET_VRING_ENABLE, halves(ring, 0), &[]),
            3 => RawMessage::new(GET_VRING_BASE, halves(ring, 0), &[]),
            4 => RawMessage::number(SET_FEATURES, self.guest.features ^ 1 << self.below(64)),
            5 => RawMessage::new(REM_MEM_REG, memory, &[]),
            6 => RawMessage::new(ADD_MEM_REG, memory, &[[AttachedFile::Memory, AttachedFile::Spare][self.below(2)]]),
            _ => {
                let len = self.below(2) * MEMORY_LEN;
                rustix::fs::ftruncate(&self.guest.spare, len as u64).unwrap();
                RawMessage::new(GET_STATUS, vec![], &[])
            }
        }
    }

    fn damaged(&mut self) -> RawMessage {
        self.is_honest = false;
        let mut message = if self.below(4) == 0 { self.disruptive() } else { self.harmless() };
        for _ in 0..=self.below(3) {
            let (len, at) = (message.body.len(), self.below(message.body.len().max(1)));
            match self.below(12) {
                0 => message.request = self.below(48) as u32,
                1 => message.flags ^= 1 << self.below(32),
                2 => message.body.resize([self.below(80), 4097][self.below(8) / 7], 0),
                3 => drop(message.files.pop()),
                4 => {
                    let file = [
                        AttachedFile::Memory,
                        AttachedFile::Spare,
                        AttachedFile::Kick(1),
                        AttachedFile::Call,
                        AttachedFile::Socket,
                    ][self.below(5)];
                    message.files.extend(vec![file; [1, 1, 1, 40][self.below(4)]]);
                }
                5..8 if at | 7 < len => {
                    let near = [0, MEMORY_AT, MAPPED_AT, 1 << 43, 1 << 63][self.below(5)];
                    let value = near.wrapping_add_signed(self.choices.arbitrary::<i16>().unwrap().into());
                    message.body[at & !7..][..8].copy_from_slice(&value.to_ne_bytes());
                }
                _ if at < len => message.body[at] = self.choices.arbitrary().unwrap(),
                _ => {}
            }
        }
        message
    }
}
