//! An agent, and lanes that run on the guest library's own rings.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::ptr::NonNull;

use vuswitch_guest_abi::agent::{
    AGENT_PORT, FromAgent, HOST_CID, LANE_PORT, LaneGrant, LaneProtocol, ToAgent, encode_line,
};
use vuswitch_guest_abi::lane::{GuestFlags, LANE_LEN, ReceiveState};
use vuswitch_guest_abi::rings::LaneRings;
use vuswitch_guest_abi::{PAGE, PageRuns, VERSION};
use vuswitch_guest_driver::DriverBytes;

use super::driver::{TestVsock, VsockTuple, packet_op};

pub struct TestAgent {
    pub vsock: TestVsock,
    next_lane: u32,
}

/// Its program only spins, and so leaves its token unread.
pub struct TestLane {
    pub memory: DriverBytes,
    pub rings: LaneRings,
    pub tuple: VsockTuple,
}

pub(super) fn pages_of(memory: &DriverBytes) -> PageRuns {
    vec![[memory.guest_address() / PAGE as u64, (memory.size() / PAGE) as u64]]
}

impl TestAgent {
    pub const TUPLE: VsockTuple = (1000, HOST_CID, AGENT_PORT);

    #[track_caller]
    pub fn connect(socket: &Path, address: Ipv4Addr, is_packed: bool) -> Self {
        let mut agent = Self { vsock: TestVsock::connect(socket, address.into(), is_packed), next_lane: 2000 };
        assert!(agent.vsock.call(Self::TUPLE), "the port serves agents");
        agent.tell(&FromAgent::Hello { version: VERSION });
        assert!(matches!(agent.hear(), ToAgent::Welcome(port) if port.address == address));
        agent
    }

    #[track_caller]
    pub fn tell(&mut self, message: &FromAgent) {
        self.vsock.write(Self::TUPLE, &encode_line(message));
    }

    #[track_caller]
    pub fn hear(&mut self) -> ToAgent {
        let socket = self.vsock.until(Self::TUPLE, |socket| socket.unread.contains(&b'\n'));
        let len = socket.unread.iter().take_while(|&&byte| byte != b'\n').count() + 1;
        serde_json::from_slice(&self.vsock.take(Self::TUPLE, len)).expect("it is a message")
    }

    pub fn new_lane(&mut self) -> (TestLane, LaneGrant) {
        self.next_lane += 1;
        let memory = self.vsock.allocate(LANE_LEN);
        // SAFETY: `memory` is a whole lane, and keeps it mapped.
        let rings = unsafe { LaneRings::new(NonNull::new(memory.host_address() as *mut u8).expect("it is mapped")) };
        let _ = rings.change_state(|state| Some(state | ReceiveState::WANTS_RING));
        rings.set_guest_flag(GuestFlags::PATIENT, true);
        let grant = LaneGrant { lane: self.next_lane.into(), vsock_port: self.next_lane, pages: pages_of(&memory) };
        (TestLane { memory, rings, tuple: (self.next_lane, HOST_CID, LANE_PORT) }, grant)
    }

    fn ask_for_lane(&mut self, to: SocketAddrV4) -> TestLane {
        let (lane, grant) = self.new_lane();
        self.tell(&FromAgent::Open { grant, protocol: LaneProtocol::Tcp, source_port: lane.tuple.0 as u16, to });
        lane
    }

    #[track_caller]
    fn start_lane(&mut self, lane: &TestLane) -> Result<(), String> {
        loop {
            match self.hear() {
                ToAgent::Admitted { .. } => break,
                ToAgent::Released { lane: number, .. } if number != u64::from(lane.tuple.0) => {}
                other => return Err(format!("{other:?}")),
            }
        }
        self.vsock.start_call(lane.tuple);
        Ok(())
    }

    /// Through the gateway.
    #[track_caller]
    pub fn open_lane(&mut self, to: SocketAddrV4) -> Result<TestLane, String> {
        let lane = self.ask_for_lane(to);
        self.start_lane(&lane)?;
        if self.vsock.await_answer(lane.tuple) { Ok(lane) } else { Err("it was reset".to_owned()) }
    }

    /// Returns our end, and the sibling's.
    #[track_caller]
    pub fn open_lane_to(&mut self, sibling: &mut Self) -> [TestLane; 2] {
        let ours = self.ask_for_lane(SocketAddrV4::new(sibling.vsock.cid.into(), 80));
        let offer = loop {
            if let ToAgent::Incoming { offer, from, port } = sibling.hear() {
                assert_eq!((u32::from(*from.ip()), port), (self.vsock.cid, 80));
                break offer;
            }
        };
        let (theirs, grant) = sibling.new_lane();
        sibling.tell(&FromAgent::Accept { offer, grant });
        sibling.start_lane(&theirs).and_then(|()| self.start_lane(&ours)).expect("both lanes are admitted");
        assert!(self.vsock.await_answer(ours.tuple) && sibling.vsock.await_answer(theirs.tuple));
        [ours, theirs]
    }

    /// Sends what there is room for, and says how much that was.
    pub fn send(&mut self, lane: &TestLane, bytes: &[u8]) -> usize {
        let len = bytes.len().min(lane.rings.room());
        if len > 0 {
            lane.rings.put(0, &bytes[..len]);
            if lane.rings.produce(len) {
                self.vsock.signal(lane.tuple, packet_op::CREDIT_UPDATE);
            }
        }
        len
    }

    /// Takes what has come, and says how much that was.
    pub fn receive(&mut self, lane: &TestLane, into: &mut [u8]) -> usize {
        let len = into.len().min(lane.rings.unread());
        if len > 0 {
            lane.rings.get(0, &mut into[..len]);
            if lane.rings.consume(len) {
                self.vsock.signal(lane.tuple, packet_op::CREDIT_UPDATE);
            }
        }
        len
    }
}
