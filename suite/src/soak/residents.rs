//! The guests that share one network for the whole soak, and must never notice what goes on around them.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

use fastrand::Rng;
use vuswitch_guest_driver::traffic::ETHER_TYPE;

use super::couple::{BEAT, GuestCouple};
use super::operator::SoakOperator;
use crate::PATIENCE;

/// Every way to attach a guest. Visitors join the residents' tenant, and so come and go within one setter.
pub const ATTACHMENTS: [&str; 4] = ["strategy=copy", "strategy=remap", "strategy=s2h", "strategy=s2h,tenant=t"];
/// Two attachments, and the length of the frames between them.
const COUPLES: [([usize; 2], usize); 4] = [([0, 1], 9014), ([1, 2], 64), ([2, 0], 1514), ([3, 3], 700)];

pub struct BystanderGuests<'a> {
    operator: &'a SoakOperator<'a>,
    couples: Vec<GuestCouple>,
}

impl<'a> BystanderGuests<'a> {
    pub fn move_in(operator: &'a SoakOperator<'a>, random: &mut Rng) -> Self {
        let join = |(number, (attachments, frame_len)): (usize, ([usize; 2], usize))| {
            let ports = ["a", "b"].map(|side| format!("resident{number}{side}"));
            for (port, kind) in ports.iter().zip(attachments) {
                operator.add_port(port, ATTACHMENTS[kind]);
            }
            GuestCouple::join(operator, ports, frame_len, random)
        };
        let mut couples: Vec<_> = COUPLES.into_iter().enumerate().map(join).collect();

        // Once every address is learned, any frame that reaches a third guest is a wrong one.
        let mut guests: Vec<_> = couples.iter_mut().flat_map(|couple| &mut couple.guests).collect();
        for sender in 0..guests.len() {
            let hello = [&[0xff; 6][..], &guests[sender].mac, &ETHER_TYPE, &[0; 46]].concat();
            guests[sender].send(&hello).expect("the ring is sound");
            for (_, guest) in guests.iter_mut().enumerate().filter(|&(other, _)| other != sender) {
                assert_eq!(guest.receive(PATIENCE).expect("a broadcast reaches everyone").bytes, hello);
            }
        }
        Self { operator, couples }
    }

    /// Returns how many frames arrived.
    pub fn talk_until(mut self, stopped: Receiver<()>) -> u64 {
        let mut last_check = Instant::now();
        while stopped.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
            for couple in &mut self.couples {
                couple.pump(true);
            }
            // A flow that has stalled or lost a frame should end the soak now, not after twenty minutes.
            if last_check.elapsed().as_secs() >= 1 {
                for couple in &mut self.couples {
                    couple.expect_no_loss();
                }
                last_check = Instant::now();
            }
        }
        for couple in &mut self.couples {
            couple.expect_no_loss();
            // The broadcasts: one from each guest, to all the others.
            let arrived = couple.arrived();
            let expected = [0, 1].map(|side| (arrived[1 - side] + 1, arrived[side] + 2 * COUPLES.len() as u64 - 1, 0));
            self.operator.wait_for_ports(
                &couple.ports,
                &format!("taken, delivered and dropped are {expected:?}"),
                |ports| ports.each_ref().map(|port| (port.rx_frames, port.tx_frames, port.all_dropped())) == expected,
            );
        }
        self.couples.iter().flat_map(GuestCouple::arrived).sum()
    }
}
