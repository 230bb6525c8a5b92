//! What goes wrong for a visitor. Each befalls the first guest of a couple, with frames under way.

use std::net::Shutdown;
use std::thread;

use rustix::fs::ftruncate;
use vuswitch_guest_driver::protocol::request;
use vuswitch_guest_driver::{DriverDescriptor, DriverTx};

use super::couple::{BEAT, GuestCouple};
use super::operator::SoakOperator;
use crate::eventually;

pub type FaultInjection = (&'static str, fn(&mut GuestCouple, &SoakOperator));

pub const MISHAPS: [FaultInjection; 8] = [
    ("vanishes", vanish),
    ("resets its NIC", reset),
    ("stops reading", stop_reading),
    ("sends bad frames", send_bad_frames),
    ("offers a buffer outside its memory", offer_a_bad_buffer),
    ("sends a bad message", send_a_bad_message),
    ("leaves in mid-message", leave_in_mid_message),
    ("shrinks its memory", shrink_memory),
];

fn vanish(couple: &mut GuestCouple, _: &SoakOperator) {
    for side in [0, 1] {
        couple.flood_from(side);
    }
    couple.guests[0].connection.stream().shutdown(Shutdown::Both).expect("it was connected");
    couple.talk(2);
}

fn reset(couple: &mut GuestCouple, _: &SoakOperator) {
    couple.flood_from(1);
    couple.reset();
    couple.talk(3);
}

fn stop_reading(couple: &mut GuestCouple, operator: &SoakOperator) {
    couple.reads[0] = false;
    eventually("frames for a guest that does not read are dropped", || {
        for _ in 0..4 {
            couple.flood_from(1);
            thread::sleep(BEAT);
        }
        operator.ports(&couple.ports)[0].all_dropped() > 0
    });
    couple.reads[0] = true;
    couple.talk(2);
}

fn send_bad_frames(couple: &mut GuestCouple, _: &SoakOperator) {
    let own = couple.guests[0].mac;
    let peer = couple.guests[1].mac;
    let frame = |to: [u8; 6], from: [u8; 6]| [&to[..], &from, &[0x88; 48]].concat();
    for bad in [vec![0; 5], frame(peer, [0xff; 6]), frame([0x01, 0x80, 0xc2, 0, 0, 0x02], own), frame(own, own)] {
        couple.guests[0].send(&bad).expect("the ring is sound");
        couple.other_sent[0] += 1;
    }
    couple.guests[0].wait_until_sent().expect("the switch takes bad frames too");
}

fn offer_a_bad_buffer(couple: &mut GuestCouple, operator: &SoakOperator) {
    let guest = &mut couple.guests[0];
    guest.wait_until_sent().expect("the ring is sound so far");
    let outside = DriverDescriptor { address: guest.memory_end() + 4096, len: 200, flags: 0 };
    guest.tx().ring.add(&[outside], DriverTx::FOREIGN);
    guest.tx().ring.publish();
    couple.flood_from(1);
    operator.wait_for_ports(&couple.ports, "the first has faulted", |[port, _]| port.state == "faulted");
}

fn send_a_bad_message(couple: &mut GuestCouple, _: &SoakOperator) {
    couple.flood_from(1);
    let connection = &couple.guests[0].connection;
    let too_long = [request::SET_FEATURES, 1, u32::MAX];
    connection.send_raw(too_long.map(u32::to_ne_bytes).as_flattened(), &[]).expect("it is connected");
    connection.wait_for_close().expect("the switch hangs up");
}

/// The message brings a descriptor, which the switch must not keep.
fn leave_in_mid_message(couple: &mut GuestCouple, operator: &SoakOperator) {
    let guest = &couple.guests[0];
    let header = [request::SET_MEM_TABLE, 1, 40].map(u32::to_ne_bytes);
    guest.connection.send_raw(header.as_flattened(), &[guest.regions[1].file()]).expect("it is connected");
    vanish(couple, operator);
}

fn shrink_memory(couple: &mut GuestCouple, operator: &SoakOperator) {
    // A frame that is being read as its memory goes would arrive as zeros, by its sender's own doing.
    couple.expect_no_loss();
    // This process must not touch the memory either.
    couple.reads[0] = false;
    ftruncate(couple.guests[0].regions[1].file(), 0).expect("the file is ours");
    couple.flood_from(1);
    operator.wait_for_ports(&couple.ports, "the first has stopped", |[port, _]| port.state != "up");
}
