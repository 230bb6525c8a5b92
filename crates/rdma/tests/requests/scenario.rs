//! Two guests, of which the first makes requests and may turn hostile. The fuzzer steers this too.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use vuswitch_core::{Budget, TaskProgress, Tick};
use vuswitch_guest_abi::PAGE;
use vuswitch_guest_abi::verbs::*;
use vuswitch_guest_driver::{DriverBytes, DriverRegion};
use vuswitch_rdma::{Adapter, Engine};
use vuswitch_virtqueue::{GuestMemory, GuestRegion, Mapping, MemoryGate, PinnedPages};
use zerocopy::IntoBytes;

const SHAPE: PairShape = PairShape { entries: [1; 2], tail_lens: [48; 2] };
/// A guest's pages: its pair's three, its completion queue's two, and then those of its regions.
const PAIR: Range<usize> = 0..3;
const COMPLETIONS: Range<usize> = 3..5;
const DATA: usize = 5 * PAGE;
const REGIONS: usize = 3;
const REGION_ROOM: usize = 3 * PAGE;
const MEMORY: usize = DATA + REGIONS * REGION_ROOM;

struct ModelGuest {
    address: Ipv4Addr,
    adapter: Arc<Adapter>,
    engine: Engine,
    memory: DriverBytes,
    regions: Vec<RegionTerms>,
    pair_access: u32,
}

fn pinned(pages: Range<usize>) -> PinnedPages {
    let mut pinned = PinnedPages::default();
    pages.for_each(|page| pinned.extend(&[[page as u64, 1]], usize::MAX).unwrap());
    pinned
}

/// Mostly `usual`.
fn seldom<T>(choices: &mut Unstructured<'_>, usual: T, odd: T) -> Result<T> {
    Ok(if choices.int_in_range(0..=11)? == 11 { odd } else { usual })
}

impl ModelGuest {
    fn new(number: u8, choices: &mut Unstructured<'_>) -> Result<Self> {
        let region = DriverRegion::new(0, MEMORY).unwrap();
        let mapping = Mapping::new(region.file(), 0, MEMORY as u64).unwrap().into();
        let gate = Arc::new(MemoryGate::default());
        gate.set(Some(Arc::new(GuestMemory::new(vec![GuestRegion { address: 0, mapping }]))));
        let address = Ipv4Addr::new(10, 0, 0, number);
        let adapter = Adapter::new(address, gate, Box::new(|| {}));
        let (engine, memory) = (Engine::new(adapter.clone()), region.span());
        memory.write(DATA, &Vec::from_iter((DATA..MEMORY).map(|at| (at % 251) as u8 ^ number << 6)));
        let mut guest = Self { address, adapter, engine, memory, regions: Vec::new(), pair_access: 0 };
        for key in 0..REGIONS {
            let (start, odd_access) = (8 * choices.int_in_range(0..=511)?, choices.int_in_range(0..=15)?);
            let terms = RegionTerms {
                key: key as u32,
                domain: seldom(choices, 0, 1)?,
                address: 8 * choices.int_in_range(0..=u64::from(u16::MAX))?,
                virtual_address: start,
                len: choices.int_in_range(8..=2 * PAGE as u64)?,
                access: if key == 0 { odd_access } else { 15 },
            };
            let first = (DATA + key * REGION_ROOM) / PAGE;
            guest.obey(VerbsRequest::AddRegion(terms), first..first + 3, None).unwrap();
            guest.regions.push(terms);
        }
        Ok(guest)
    }

    fn obey(&mut self, request: VerbsRequest, pages: Range<usize>, peer: Option<&Self>) -> Result<(), VerbsRefusal> {
        self.engine.obey(1, request, pinned(pages), &|address| peer?.at(address))
    }

    fn at(&self, address: Ipv4Addr) -> Option<Arc<Adapter>> {
        (address == self.address).then(|| self.adapter.clone())
    }

    fn renew_pair(&mut self, access: u32) {
        let _ = self.obey(VerbsRequest::RemovePair { number: 7 }, 0..0, None);
        self.obey(VerbsRequest::RemoveQueue { queue: 0 }, 0..0, None).unwrap();
        self.memory.part(0, DATA).fill(0);
        self.pair_access = access;
        let terms = PairTerms { number: 7, domain: 0, completion_queues: [0; 2], shape: SHAPE };
        let attributes = PairAttributes { access, ..PairAttributes::default() };
        self.obey(VerbsRequest::AddQueue { queue: 0, entries: 4 }, COMPLETIONS, None).unwrap();
        self.obey(VerbsRequest::AddPair(terms), PAIR, None).unwrap();
        self.obey(VerbsRequest::Modify { number: 7, attributes }, 0..0, None).unwrap();
    }

    fn connect(&mut self, peer: &Self) {
        self.obey(VerbsRequest::Connect { number: 7, peer: peer.address, peer_number: 7 }, 0..0, Some(peer)).unwrap();
    }

    /// Mostly within a region, and now and then just outside, or far.
    fn entry(&self, len: Option<u32>, choices: &mut Unstructured<'_>) -> Result<GatherEntry> {
        let region = choices.choose(&self.regions)?;
        let len = len.map_or_else(|| choices.int_in_range(0..=region.len as u32 / 2), Ok)?;
        let last = region.len.saturating_sub(len.into());
        let inside = region.address + choices.int_in_range(0..=last / 8)? * 8;
        let odd =
            *choices.choose(&[region.address.wrapping_sub(1), region.address + last + 1, u64::MAX - 3, inside + 1])?;
        Ok(GatherEntry {
            address: seldom(choices, inside, odd)?,
            len,
            key: seldom(choices, region.key, region.key + 3)?,
        })
    }

    /// The offset in the guest's memory of each byte that these entries may touch.
    fn model(&self, entries: &[GatherEntry], access: u32) -> Option<Vec<usize>> {
        let mut offsets = Vec::new();
        for entry in entries.iter().filter(|entry| entry.len > 0) {
            let region =
                self.regions.get(entry.key as usize).filter(|it| it.domain == 0 && it.access & access == access)?;
            for address in (0..entry.len).map(|byte| i128::from(entry.address) + i128::from(byte)) {
                let within = u64::try_from(address - i128::from(region.address)).ok().filter(|&it| it < region.len)?;
                offsets.push(DATA + region.key as usize * REGION_ROOM + (region.virtual_address + within) as usize);
            }
        }
        Some(offsets)
    }

    fn post(&self, queue: usize, request: WorkRequest, list: &[GatherEntry]) {
        let at = SHAPE.layouts().unwrap()[queue].offset(0);
        let request = WorkRequest { tail_len: size_of_val(list) as u32, flags: send_flag::SIGNALED, ..request };
        self.memory.write(at, &[request.as_bytes(), list.as_bytes()].concat());
        self.memory.write(queue * size_of::<QueueHeader>(), &1u32.to_ne_bytes());
    }

    fn run(&mut self, peer: &Self, bytes: usize) {
        self.engine.ring(7);
        for _ in 0..=3 * REGION_ROOM / bytes {
            let (budget, mut done) = (Budget { bytes, ..Budget::FULL }, TaskProgress::default());
            self.engine.run(&|address| peer.at(address), false, budget, Tick(1), &mut done);
            assert!(done.work <= bytes + 8, "a turn has moved {} bytes of {bytes}", done.work);
        }
    }

    fn data(&self) -> Vec<u8> {
        let mut bytes = self.memory.to_vec();
        bytes[..DATA].fill(0);
        bytes
    }
}

/// Says for each request of the honest part whether it has succeeded.
pub fn run(choices: &[u8]) -> Vec<bool> {
    let mut outcomes = Vec::new();
    let _ = play(&mut Unstructured::new(choices), &mut outcomes);
    outcomes
}

fn play(choices: &mut Unstructured<'_>, outcomes: &mut Vec<bool>) -> Result<()> {
    let (mut a, mut b) = (ModelGuest::new(1, choices)?, ModelGuest::new(2, choices)?);
    for _ in 0..choices.int_in_range(0..=20)? {
        renew(&mut a, &mut b, choices)?;
        outcomes.push(check_request(&mut a, &b, choices)?);
    }
    renew(&mut a, &mut b, choices)?;
    let mut expected = b.data();
    for _ in 0..50 {
        misbehave(&mut a, &b, choices)?;
    }
    let found = b.data();
    for region in &b.regions {
        let whole = [GatherEntry { address: region.address, len: region.len as u32, key: region.key }];
        let granted = [access::REMOTE_WRITE, access::REMOTE_ATOMIC].into_iter().filter(|it| b.pair_access & it != 0);
        granted.filter_map(|access| b.model(&whole, access)).flatten().for_each(|at| expected[at] = found[at]);
    }
    assert!(found == expected, "a hostile guest has written to what was not granted");
    Ok(())
}

fn renew(a: &mut ModelGuest, b: &mut ModelGuest, choices: &mut Unstructured<'_>) -> Result<()> {
    let odd = choices.int_in_range(0..=15)?;
    a.renew_pair(0);
    b.renew_pair(seldom(choices, 15, odd)?);
    a.connect(b);
    b.connect(a);
    Ok(())
}

fn check_request(a: &mut ModelGuest, b: &ModelGuest, choices: &mut Unstructured<'_>) -> Result<bool> {
    let code = choices.int_in_range(0..=opcode::FETCH_AND_ADD)?;
    let is_atomic = code > opcode::READ;
    let entries = if is_atomic { 1 } else { choices.int_in_range(0..=3)? };
    let list = (0..entries).map(|_| a.entry(is_atomic.then_some(8), choices)).collect::<Result<Vec<_>>>()?;
    let len = list.iter().map(|entry| entry.len).sum();
    let remote = b.entry(Some(len), choices)?;
    let remote_access = match code {
        opcode::SEND | opcode::SEND_WITH_IMMEDIATE => access::LOCAL_WRITE,
        opcode::READ => access::REMOTE_READ,
        _ if is_atomic => access::REMOTE_ATOMIC,
        _ => access::REMOTE_WRITE,
    };
    let is_allowed = (remote_access == access::LOCAL_WRITE || b.pair_access & remote_access != 0)
        && (!is_atomic || remote.address.is_multiple_of(8));
    let local = a.model(&list, if code >= opcode::READ { access::LOCAL_WRITE } else { 0 });
    let offsets = local.zip(b.model(&[remote], remote_access)).filter(|_| is_allowed);

    let (mut ours, mut theirs) = (a.data(), b.data());
    let mut request =
        WorkRequest { remote_address: remote.address, remote_key: remote.key, opcode: code, ..Default::default() };
    if let Some((local, remote)) = &offsets {
        for (&local, &remote) in local.iter().zip(remote) {
            if code >= opcode::READ { ours[local] = theirs[remote] } else { theirs[remote] = ours[local] }
        }
        if is_atomic {
            let word = theirs[remote[0]..].first_chunk_mut().unwrap();
            let former = u64::from_ne_bytes(*word);
            (request.compare_or_add, request.swap) = (former ^ choices.int_in_range(0..=1)?, choices.arbitrary()?);
            *word = u64::to_ne_bytes(match code {
                opcode::FETCH_AND_ADD => former.wrapping_add(request.compare_or_add),
                _ if former == request.compare_or_add => request.swap,
                _ => former,
            });
        }
    }
    b.post(1, WorkRequest::default(), &[remote]);
    a.post(0, request, &list);
    a.run(b, choices.int_in_range(1000..=20_000)?);
    let completions = a.memory.part(COMPLETIONS.start * PAGE, 2 * PAGE).to_vec();
    let status = completions[PAGE + std::mem::offset_of!(WorkCompletion, status)];
    assert_eq!((completions[0], status == status::SUCCESS), (1, offsets.is_some()), "{request:?} {list:?}: {status}");
    assert!(a.data() == ours && b.data() == theirs, "{request:?} {list:?} has left other bytes than the model's");
    Ok(offsets.is_some())
}

fn misbehave(a: &mut ModelGuest, b: &ModelGuest, choices: &mut Unstructured<'_>) -> Result<()> {
    let (first, number) = (choices.int_in_range(0..=MEMORY / PAGE)?, choices.int_in_range(6..=8)?);
    let request = match choices.int_in_range(0..=11)? {
        0 => {
            let (address, virtual_address, len) = choices.arbitrary::<(u64, u64, u64)>()?;
            let len = len >> choices.int_in_range(0..=63)?;
            VerbsRequest::AddRegion(RegionTerms { key: number, domain: 0, address, virtual_address, len, access: 15 })
        }
        1 => VerbsRequest::RemoveRegion { key: number - 6 },
        2 => VerbsRequest::AddQueue { queue: number - 6, entries: 1 << choices.int_in_range(0..=31)? },
        3 => VerbsRequest::RemovePair { number },
        4 => {
            let shape = PairShape { entries: [number - 5; 2], tail_lens: [choices.int_in_range(0..=600)?; 2] };
            VerbsRequest::AddPair(PairTerms { number, domain: 0, completion_queues: [0, number - 6], shape })
        }
        5 => VerbsRequest::Connect { number, peer: b.address, peer_number: 7 },
        6 => {
            let (timeout, retries, rnr_retries, rnr_timer) = choices.arbitrary()?;
            VerbsRequest::Modify {
                number,
                attributes: PairAttributes { access: 15, timeout, retries, rnr_retries, rnr_timer },
            }
        }
        _ => {
            let remote = b.entry(None, choices)?;
            let opcode = choices.int_in_range(0..=8)?;
            let request =
                WorkRequest { remote_address: remote.address, remote_key: remote.key, opcode, ..Default::default() };
            a.post(0, request, &[a.entry(Some(remote.len), choices)?]);
            a.memory.write(0, &[choices.int_in_range(0..=4)?]);
            a.memory
                .write(choices.int_in_range(0..=4)? * PAGE + choices.int_in_range(0..=255)?, &[choices.arbitrary()?]);
            a.run(b, 20_000);
            return Ok(());
        }
    };
    let _ = a.obey(request, first..first + choices.int_in_range(0..=4)?, Some(b));
    Ok(())
}
