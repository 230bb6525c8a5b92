//! Queue pairs: their choice of a path, and their requests.

use std::ffi::{c_int, c_void};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use vuswitch_guest_abi::verbs::{
    GatherEntry, PairAttributes, PairShape, PairTerms, VerbsRequest, WorkRequest, opcode, send_flag,
};
use zerocopy::{FromBytes, IntoBytes};

use super::context::{EngineContext, context_of, lock};
use super::queues::{ProgramPair, RECEIVES, SENDS};
use super::types::{
    IbvContext, IbvQp, IbvQpAttr, IbvQpInit, IbvRecvWr, IbvSendWr, POST_RECV, POST_SEND, RELIABLE_CONNECTION, qp_mask,
    qp_state,
};
use crate::agent::note;
use crate::mapping::FileMapping;
use crate::next::keeping_errno;

pub fn address_of_gid(context: *mut IbvContext, index: u8) -> Option<Ipv4Addr> {
    let mut gid = [0u64; 2];
    let result: c_int = next!(ibv_query_gid(context, 1u8, c_int::from(index), &raw mut gid));
    Ipv6Addr::from_octets(zerocopy::transmute!(gid)).to_ipv4_mapped().filter(|_| result == 0)
}

fn add(engine: &EngineContext, terms: PairTerms, signals_all: bool) -> Result<ProgramPair, String> {
    let layouts = terms.shape.layouts().ok_or("its queues are too large")?;
    let memory = engine
        .ask(VerbsRequest::AddPair(terms), None)?
        .and_then(|it| FileMapping::new(it, layouts[RECEIVES].end()).ok());
    let Some(memory) = memory else {
        let _ = engine.ask(VerbsRequest::RemovePair { number: terms.number }, None);
        return Err("its program is out of descriptors or memory".into());
    };
    Ok(ProgramPair { terms, memory, layouts, signals_all, attributes: PairAttributes::default(), is_on_engine: false })
}

fn announce(engine: &EngineContext, qp: &IbvQp, init: &IbvQpInit) -> Result<ProgramPair, String> {
    // SAFETY: a pair's domain outlives it.
    let domain = unsafe { (*qp.pd).handle };
    if qp.qp_type != RELIABLE_CONNECTION || !qp.srq.is_null() {
        return Err("it is no reliable connection, or shares a receive queue".into());
    }
    if lock(&engine.closed_domains).contains(&domain) {
        return Err("its domain has a region or a window that the engine lacks".into());
    }
    let [Some(sends), Some(receives)] = qp.completion_queues.map(|cq| engine.completions.get(cq)) else {
        return Err("the engine lacks its completion queue, which may be an extended one".into());
    };
    let lists = init.cap.max_sge.map(|count| count * size_of::<GatherEntry>() as u32);
    let shape = PairShape {
        entries: init.cap.max_wr.map(u32::next_power_of_two),
        tail_lens: [lists[SENDS].max(init.cap.max_inline_data), lists[RECEIVES]],
    };
    add(
        engine,
        PairTerms { number: qp.qp_num, domain, completion_queues: [sends.number, receives.number], shape },
        init.sq_sig_all != 0,
    )
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_create_qp(pd: *mut c_void, init: &mut IbvQpInit) -> *mut IbvQp {
    let made: *mut IbvQp = next!(ibv_create_qp(pd, &raw mut *init));
    // SAFETY: libibverbs returns a pair, or nothing.
    if let Some((qp, engine)) = unsafe { made.as_ref() }.and_then(|qp| Some((qp, context_of(qp.context)?))) {
        let pair =
            announce(&engine, qp, init).map_err(|reason| note(format!("rdma pair {}", qp.qp_num), "rxe", &reason));
        engine.pairs.set(qp, Some(Mutex::new(pair.ok())));
    }
    made
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_destroy_qp(qp: *mut IbvQp) -> c_int {
    // SAFETY: the program passes a pair.
    if let Some(engine) = context_of(unsafe { (*qp).context })
        && let Some(pair) = engine.pairs.set(qp, None).and_then(|pair| lock(&pair).take())
    {
        let _ = engine.ask(VerbsRequest::RemovePair { number: pair.terms.number }, None);
    }
    next!(ibv_destroy_qp(qp))
}

/// Gives soft RoCE the receives of a pair that has not taken the engine.
fn leave(engine: &EngineContext, qp: *mut IbvQp, pair: ProgramPair) {
    let _ = engine.ask(VerbsRequest::RemovePair { number: pair.terms.number }, None);
    pair.drain(RECEIVES, |(request, tail)| {
        let entries = tail[..request.tail_len as usize].chunks_exact(size_of::<GatherEntry>());
        let list: Vec<_> = entries.filter_map(|entry| GatherEntry::read_from_bytes(entry).ok()).collect();
        let receive = IbvRecvWr {
            wr_id: request.id,
            next: std::ptr::null_mut(),
            sg_list: list.as_ptr(),
            num_sge: list.len() as c_int,
        };
        let mut refused = std::ptr::null_mut::<IbvRecvWr>();
        let result: c_int = call_at!(engine.provider(POST_RECV), (qp, &raw const receive, &raw mut refused));
        result == 0
    });
}

fn modify(engine: &EngineContext, pair: &mut ProgramPair, new: &IbvQpAttr, mask: c_int) {
    let old = pair.attributes;
    let pick = |bit, new, old| if mask & bit != 0 { new } else { old };
    pair.attributes = PairAttributes {
        access: if mask & qp_mask::ACCESS != 0 { new.qp_access_flags } else { old.access },
        timeout: pick(qp_mask::TIMEOUT, new.timeout, old.timeout),
        retries: pick(qp_mask::RETRIES, new.retry_cnt, old.retries),
        rnr_retries: pick(qp_mask::RNR_RETRIES, new.rnr_retry, old.rnr_retries),
        rnr_timer: pick(qp_mask::RNR_TIMER, new.min_rnr_timer, old.rnr_timer),
    };
    if pair.attributes != old {
        let _ = engine.ask(VerbsRequest::Modify { number: pair.terms.number, attributes: pair.attributes }, None);
    }
}

/// Says whether the pair takes the engine.
fn connect(engine: &EngineContext, context: *mut IbvContext, number: u32, new: &IbvQpAttr) -> bool {
    let peer = Ipv6Addr::from(new.ah_attr.dgid).to_ipv4_mapped();
    let Some(peer) = peer.filter(|_| address_of_gid(context, new.ah_attr.sgid_index) == Some(engine.address)) else {
        note(
            format!("rdma pair {number}"),
            "rxe",
            &format!("its GID is not that of {}; choose another index", engine.address),
        );
        return false;
    };
    engine.ask(VerbsRequest::Connect { number, peer, peer_number: new.dest_qp_num }, None).is_ok()
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_modify_qp(qp: *mut IbvQp, new: &IbvQpAttr, mask: c_int) -> c_int {
    // SAFETY: the program passes a pair.
    let (context, number) = unsafe { ((*qp).context, (*qp).qp_num) };
    let real = || next!(ibv_modify_qp(qp, new, mask));
    let Some(engine) = context_of(context) else { return real() };
    let state = (mask & qp_mask::STATE != 0).then_some(new.qp_state);
    let Some(place) = engine.pairs.get(qp) else {
        if state == Some(qp_state::READY_TO_RECEIVE) {
            note(format!("rdma pair {number}"), "rxe", "its program has made it with ibv_create_qp_ex");
        }
        return real();
    };
    let mut place = lock(&place);
    // Before the driver takes packets, which must find their receives.
    if let Some(pair) = place.as_mut().filter(|pair| !pair.is_on_engine)
        && let Some(state @ (qp_state::READY_TO_RECEIVE | qp_state::ERROR)) = state
    {
        modify(&engine, pair, new, mask);
        pair.is_on_engine = state != qp_state::ERROR && connect(&engine, context, number, new);
        place.take_if(|pair| !pair.is_on_engine).into_iter().for_each(|pair| leave(&engine, qp, pair));
    }
    let result: c_int = real();
    let Some(pair) = place.as_mut().filter(|_| result == 0) else { return result };
    keeping_errno(|| modify(&engine, pair, new, mask));
    match state {
        Some(qp_state::ERROR) => drop(engine.ask(VerbsRequest::Fail { number }, None)),
        Some(qp_state::RESET) => {
            let _ = engine.ask(VerbsRequest::RemovePair { number }, None);
            *place = add(&engine, pair.terms, pair.signals_all).ok();
        }
        _ => {}
    }
    result
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_query_qp(qp: *mut IbvQp, found: &mut IbvQpAttr, mask: c_int, init: *mut IbvQpInit) -> c_int {
    let result: c_int = next!(ibv_query_qp(qp, &raw mut *found, mask, init));
    // SAFETY: the program passes a pair.
    let qp = unsafe { &mut *qp };
    let pair = context_of(qp.context).and_then(|engine| engine.pairs.get(qp));
    let has_failed = |pair: &ProgramPair| pair.headers()[SENDS].has_failed.load(SeqCst) != 0;
    if result == 0 && pair.is_some_and(|pair| lock(&pair).as_ref().is_some_and(has_failed)) {
        found.qp_state = qp_state::ERROR;
        found.cur_qp_state = qp_state::ERROR;
        qp.state = qp_state::ERROR;
    }
    result
}

/// Posts a list of requests to the engine or to soft RoCE. `push` says whether a doorbell is due, and names the next.
fn post<R>(
    qp: &IbvQp,
    mut request: *mut R,
    refused: &mut *mut R,
    provider: usize,
    push: impl Fn(&ProgramPair, &R) -> Result<(bool, *mut R), c_int>,
) -> c_int {
    let Some(engine) = context_of(qp.context) else { return libc::EINVAL };
    let place = engine.pairs.get(qp);
    let place = place.as_deref().map(lock);
    let pair = place.as_deref().and_then(Option::as_ref).filter(|pair| pair.is_on_engine || provider == POST_RECV);
    let Some(pair) = pair else { return call_at!(engine.provider(provider), (qp, request, refused)) };
    let mut rings = false;
    let mut result = 0;
    // SAFETY: the program passes a list of requests.
    while let Some(current) = unsafe { request.as_ref() }.filter(|_| result == 0) {
        match push(pair, current) {
            Ok((is_due, next)) => {
                rings |= is_due;
                request = next;
            }
            Err(error) => {
                *refused = request;
                result = error;
            }
        }
    }
    drop(place);
    if rings {
        engine.ring(qp.qp_num);
    }
    engine.flush_if_lost();
    result
}

/// `list` and `count` are as a program has passed them.
fn gather_list<'a>(list: *const GatherEntry, count: c_int) -> Result<&'a [GatherEntry], c_int> {
    match usize::try_from(count).map_err(|_| libc::EINVAL)? {
        0 => Ok(&[]),
        // SAFETY: the program vouches for its list, which is used only within its call.
        count => Ok(unsafe { std::slice::from_raw_parts(list, count) }),
    }
}

pub extern "C-unwind" fn post_recv(qp: &IbvQp, list: *mut IbvRecvWr, refused: &mut *mut IbvRecvWr) -> c_int {
    post(qp, list, refused, POST_RECV, |pair, receive| {
        let tail = gather_list(receive.sg_list, receive.num_sge)?.as_bytes();
        if tail.len() > pair.terms.shape.tail_lens[RECEIVES] as usize {
            return Err(libc::EINVAL);
        }
        let request = WorkRequest { id: receive.wr_id, tail_len: tail.len() as u32, ..WorkRequest::default() };
        Ok((pair.push(RECEIVES, request, [tail].into_iter()).ok_or(libc::ENOMEM)?, receive.next))
    })
}

pub extern "C-unwind" fn post_send(qp: &IbvQp, list: *mut IbvSendWr, refused: &mut *mut IbvSendWr) -> c_int {
    post(qp, list, refused, POST_SEND, |pair, send| {
        let list = gather_list(send.sg_list, send.num_sge)?;
        let flags = send.send_flags as u8 | if pair.signals_all { send_flag::SIGNALED } else { 0 };
        let is_inline = flags & send_flag::INLINE != 0 && send.opcode < opcode::READ.into();
        let tail_len = if is_inline { list.iter().map(|entry| entry.len as usize).sum() } else { size_of_val(list) };
        let is_atomic = send.opcode > opcode::READ.into();
        let is_valid = send.opcode <= opcode::FETCH_AND_ADD.into()
            && qp.state >= qp_state::READY_TO_SEND
            && tail_len <= pair.terms.shape.tail_lens[SENDS] as usize
            && (!is_atomic
                || send.remote_addr % 8 == 0 && list.iter().map(|entry| u64::from(entry.len)).sum::<u64>() >= 8);
        if !is_valid {
            return Err(libc::EINVAL);
        }
        let request = WorkRequest {
            id: send.wr_id,
            remote_address: send.remote_addr,
            compare_or_add: send.compare_add_or_rkey,
            swap: send.swap,
            remote_key: if is_atomic { send.atomic_rkey } else { send.compare_add_or_rkey as u32 },
            immediate: send.imm_data,
            tail_len: tail_len as u32,
            opcode: send.opcode as u8,
            flags,
            reserved: 0,
        };
        // SAFETY: the entries of an inline request name the program's own bytes.
        let bytes = |entry: &GatherEntry| unsafe {
            std::slice::from_raw_parts(std::ptr::with_exposed_provenance(entry.address as usize), entry.len as usize)
        };
        let is_due = match is_inline {
            true => pair.push(SENDS, request, list.iter().filter(|entry| entry.len > 0).map(bytes)),
            false => pair.push(SENDS, request, [list.as_bytes()].into_iter()),
        };
        Ok((is_due.ok_or(libc::ENOMEM)?, send.next))
    })
}
