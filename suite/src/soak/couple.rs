//! Two guests that send each other verified frames, and keep their own count of them.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{Guest, GuestConfig, feature};

use super::operator::SoakOperator;
use crate::eventually;

/// The pause between bursts.
pub const BEAT: Duration = Duration::from_millis(8);
const LONGEST_FRAME: usize = 9014;

pub struct GuestCouple {
    pub ports: [String; 2],
    pub guests: [Guest; 2],
    /// What each guest sends.
    pub flows: [TrafficFlow; 2],
    /// Whether each guest still takes frames from its ring.
    pub reads: [bool; 2],
    /// The frames that each guest has put in its ring, apart from its present flow.
    pub other_sent: [u64; 2],
    /// The frames that each guest has verified, apart from the present flow to it.
    pub other_arrived: [u64; 2],
    frame_len: usize,
}

impl GuestCouple {
    /// Connects guests with random features, and waits until both ports are up.
    pub fn join(operator: &SoakOperator, ports: [String; 2], frame_len: usize, random: &mut Rng) -> Self {
        let guests = ports.each_ref().map(|port| {
            let options = [feature::RING_PACKED, feature::EVENT_IDX, feature::INDIRECT_DESC];
            let config = GuestConfig::default().with(options.into_iter().filter(|_| random.bool()).sum());
            Guest::connect(operator.switch.socket(port), config.sending(LONGEST_FRAME)).expect("the guest starts")
        });
        operator.wait_for_ports(&ports, "both are up", |ports| ports.iter().all(|port| port.state == "up"));
        let flows = flows_between(&guests, frame_len);
        Self { ports, guests, flows, reads: [true; 2], other_sent: [0; 2], other_arrived: [0; 2], frame_len }
    }

    /// Verifies what has arrived. With `is_sending`, each guest sends a burst if the other has room for it.
    pub fn pump(&mut self, is_sending: bool) {
        for (from, to) in [(0, 1), (1, 0)].into_iter().filter(|&(_, to)| self.reads[to]) {
            let [sender, receiver] = self.guests.get_disjoint_mut([from, to]).expect("they are two");
            self.flows[from].pump(sender.tx(), receiver.rx(), is_sending).expect("the rings are sound");
            let report = self.flows[from].report();
            assert_eq!((report.corrupt, report.foreign), (0, 0), "wrong frames at {}: {report:?}", self.ports[to]);
        }
    }

    /// Exchanges bursts, and leaves the last under way.
    pub fn talk(&mut self, beats: usize) {
        for _ in 0..beats {
            thread::sleep(BEAT);
            self.pump(true);
        }
    }

    /// Sends what fits one guest's ring, whether or not the other has room.
    pub fn flood_from(&mut self, from: usize) {
        self.flows[from].send(self.guests[from].tx(), usize::from(u8::MAX)).expect("the ring is sound");
    }

    #[track_caller]
    pub fn expect_no_loss(&mut self) {
        eventually(&format!("every frame between {:?} arrives", self.ports), || {
            self.pump(false);
            self.flows.iter().all(|flow| flow.under_way() == 0)
        });
        let reports = self.flows.each_ref().map(TrafficFlow::report);
        assert!(reports.iter().all(|report| report.lost == 0), "loss between {:?}: {reports:?}", self.ports);
    }

    /// The frames that each guest has had back from its transmit ring.
    pub fn taken(&mut self) -> [u64; 2] {
        [0, 1].map(|side| {
            let in_ring = self.guests[side].tx().reclaim().expect("the ring is sound");
            self.other_sent[side] + self.flows[side].sent() - in_ring as u64
        })
    }

    /// The frames that each guest has verified.
    pub fn arrived(&self) -> [u64; 2] {
        [0, 1].map(|side| self.other_arrived[side] + self.flows[1 - side].report().frames)
    }

    /// Stops both NICs and starts them with empty rings. What was taken and what arrived stays counted.
    pub fn reset(&mut self) {
        for guest in &mut self.guests {
            guest.stop().expect("the NIC stops");
        }
        self.pump(false);
        self.other_sent = self.taken();
        self.other_arrived = self.arrived();
        for guest in &mut self.guests {
            guest.renew_rings().and_then(|()| guest.start()).expect("the NIC starts again");
        }
        self.flows = flows_between(&self.guests, self.frame_len);
    }
}

fn flows_between([a, b]: &[Guest; 2], frame_len: usize) -> [TrafficFlow; 2] {
    [TrafficFlow::new(a.mac, b.mac, frame_len), TrafficFlow::new(b.mac, a.mac, frame_len)]
}
