//! A queue pair on the RDMA engine, with one region and one completion queue.

use std::sync::atomic::Ordering::SeqCst;

use vuswitch_guest_abi::agent::{DOORBELL_PORT, FromAgent, HOST_CID, ToAgent};
use vuswitch_guest_abi::verbs::{
    EntryLayout, GatherEntry, PairAttributes, PairShape, PairTerms, QueueHeader, RegionTerms, VerbsRefusal,
    VerbsRequest, WorkCompletion, WorkRequest, send_flag,
};
use vuswitch_guest_driver::DriverBytes;
use zerocopy::{FromZeros, IntoBytes};

use super::agent::{TestAgent, pages_of};
use super::driver::VsockTuple;

const SHAPE: PairShape = PairShape { entries: [TestQueuePair::DEPTH; 2], tail_lens: [16; 2] };
const ALL_ACCESS: u32 = 15;

/// Its number also names its owner, its region, its domain and its completion queue. The region starts at address 0.
pub struct TestQueuePair {
    pub region: DriverBytes,
    number: u32,
    queues: DriverBytes,
    completions: DriverBytes,
}

fn header(memory: &DriverBytes) -> &QueueHeader {
    // SAFETY: the memory starts with a page for headers, which are all atomics.
    unsafe { &*(memory.host_address() as *const QueueHeader) }
}

fn completion_layout() -> EntryLayout {
    EntryLayout::of_completions(TestQueuePair::DEPTH).expect("it is a power of two")
}

impl TestAgent {
    #[track_caller]
    pub fn verbs(
        &mut self,
        owner: u32,
        request: VerbsRequest,
        memory: Option<&DriverBytes>,
    ) -> Result<(), VerbsRefusal> {
        memory.into_iter().for_each(|memory| self.tell(&FromAgent::Pages(pages_of(memory))));
        self.tell(&FromAgent::Verbs { serial: 0, owner: owner.into(), request });
        loop {
            if let ToAgent::Verbs { outcome, .. } = self.hear() {
                return outcome;
            }
        }
    }
}

impl TestQueuePair {
    pub const DEPTH: u32 = 64;

    #[track_caller]
    pub fn new(agent: &mut TestAgent, number: u32, region_len: usize) -> Self {
        let lens = [region_len, SHAPE.layouts().expect("it is valid")[1].end(), completion_layout().end()];
        let [region, queues, completions] = lens.map(|len| agent.vsock.allocate(len));
        let len = region_len as u64;
        let terms =
            RegionTerms { key: number, domain: number, address: 0, virtual_address: 0, len, access: ALL_ACCESS };
        let pair = PairTerms { number, domain: number, completion_queues: [number; 2], shape: SHAPE };
        let attributes = PairAttributes { access: ALL_ACCESS, timeout: 16, ..PairAttributes::default() };
        for (request, memory) in [
            (VerbsRequest::AddRegion(terms), Some(&region)),
            (VerbsRequest::AddQueue { queue: number, entries: Self::DEPTH }, Some(&completions)),
            (VerbsRequest::AddPair(pair), Some(&queues)),
            (VerbsRequest::Modify { number, attributes }, None),
        ] {
            assert_eq!(agent.verbs(number, request, memory), Ok(()));
        }
        let pair = Self { region, number, queues, completions };
        assert!(agent.vsock.call(pair.doorbell()));
        pair
    }

    fn doorbell(&self) -> VsockTuple {
        (self.number, HOST_CID, DOORBELL_PORT)
    }

    /// To the pair of its own number in the guest with that CID.
    pub fn connect(&self, agent: &mut TestAgent, cid: u32) -> Result<(), VerbsRefusal> {
        let request = VerbsRequest::Connect { number: self.number, peer: cid.into(), peer_number: self.number };
        agent.verbs(self.number, request, None)
    }

    /// Posts a request for the `len` bytes at the same offset in both regions. Fewer than `DEPTH` must be under way.
    pub fn post(&self, agent: &mut TestAgent, opcode: u8, offset: u64, len: u32) {
        let header = header(&self.queues);
        let at = SHAPE.layouts().expect("it is valid")[0].offset(header.produced.load(SeqCst));
        let (remote_key, flags) = (self.number, send_flag::SIGNALED);
        let request =
            WorkRequest { remote_address: offset, remote_key, tail_len: 16, opcode, flags, ..Default::default() };
        self.queues.write(at, request.as_bytes());
        self.queues
            .write(at + size_of_val(&request), GatherEntry { address: offset, len, key: self.number }.as_bytes());
        header.produced.fetch_add(1, SeqCst);
        if header.armed.load(SeqCst) != 0 && header.armed.swap(0, SeqCst) != 0 {
            agent.vsock.write(self.doorbell(), &self.number.to_le_bytes());
        }
    }

    /// The status of the next completion.
    pub fn poll(&self) -> Option<u8> {
        let header = header(&self.completions);
        let position = Some(header.consumed.load(SeqCst)).filter(|&it| it != header.produced.load(SeqCst))?;
        let mut completion = WorkCompletion::new_zeroed();
        self.completions.read(completion_layout().offset(position), completion.as_mut_bytes());
        header.consumed.fetch_add(1, SeqCst);
        Some(completion.status)
    }
}
