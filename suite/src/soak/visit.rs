//! Two ports are added, serve a couple that has a mishap and then a sound one, and are removed.
//!
//! They have a network to themselves, so each frame has one destination and the counters must add up exactly.

use std::net::Shutdown;
use std::time::Instant;

use fastrand::Rng;

use super::couple::GuestCouple;
use super::mishaps::FaultInjection;
use super::operator::SoakOperator;
use super::residents::ATTACHMENTS;
use crate::{PATIENCE, TestPortRow, eventually_some};

/// Returns the ports' counters after the mishap.
pub fn run(
    operator: &SoakOperator,
    network: &str,
    (what, befall): &FaultInjection,
    random: &mut Rng,
) -> [TestPortRow; 2] {
    let ports = ["a", "b"].map(|side| format!("{network}{side}"));
    let attachments = [(); 2].map(|()| ATTACHMENTS[random.usize(..ATTACHMENTS.len())]);
    let frame_len = [60, random.usize(60..=1514), 1514, random.usize(1514..=9014)][random.usize(..4)];
    let _story =
        VisitDescription(format!("{ports:?} are {attachments:?}, with frames of {frame_len} bytes; the first {what}"));
    for (port, attachment) in ports.iter().zip(attachments) {
        operator.add_port(port, &format!("{attachment},network={network}"));
    }

    let mut unlucky = GuestCouple::join(operator, ports.clone(), frame_len, random);
    unlucky.talk(random.usize(1..12));
    befall(&mut unlucky, operator);
    let counters = leave_and_audit(unlucky, operator);

    let mut sound = GuestCouple::join(operator, ports.clone(), frame_len, random);
    sound.talk(random.usize(1..12));
    sound.expect_no_loss();
    // A port's counters go with it, so these last frames are verified but not audited.
    for port in &ports {
        sound.pump(true);
        operator.remove_port(port);
    }
    sound.pump(false);
    counters
}

/// The switch must have taken what the guests got back, delivered what they verified, and counted the rest.
fn leave_and_audit(mut couple: GuestCouple, operator: &SoakOperator) -> [TestPortRow; 2] {
    for guest in &couple.guests {
        // The switch may have hung up first.
        let _ = guest.connection.stream().shutdown(Shutdown::Both);
    }
    let start = Instant::now();
    eventually_some("the counters add up", || {
        let is_late = start.elapsed() > PATIENCE;
        let ports = operator.ports(&couple.ports);
        couple.pump(false);
        let taken = couple.taken();
        let arrived = couple.arrived();
        let agrees = |side: usize| {
            let TestPortRow { state, rx_frames, tx_frames, .. } = &ports[side];
            state == "waiting" && *rx_frames == taken[side] && (*tx_frames == arrived[side] || !couple.reads[side])
        };
        let explained: u64 = ports.iter().map(|port| port.tx_frames + port.all_dropped()).sum();
        let adds_up = agrees(0) && agrees(1) && explained == taken[0] + taken[1];
        assert!(adds_up || !is_late, "the guests sent {taken:?} and got {arrived:?}, but the switch says {ports:#?}");
        adds_up.then_some(ports)
    })
}

/// Says which visit it was, if one fails.
struct VisitDescription(String);

impl Drop for VisitDescription {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in this visit, {}", self.0);
        }
    }
}
