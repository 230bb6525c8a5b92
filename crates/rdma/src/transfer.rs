//! What one work request does between two guests.
//!
//! A long one takes several turns. Each reads and checks it anew, so a region that goes meanwhile is touched no more.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use vuswitch_guest_abi::verbs::{
    GatherEntry, LONGEST_MESSAGE, PairAttributes, WorkCompletion, WorkRequest, access, opcode, send_flag, status,
};
use vuswitch_virtqueue::GuestMemory;

use crate::adapter::{AdapterTables, EndedRequest};
use crate::queues::{PostedRequest, QueuePair, RECEIVES};
use crate::regions::CheckedBytes;

/// Soft RoCE's timers are no finer, and programs have come to rely on that.
const SHORTEST_TIMER: Duration = Duration::from_millis(4);

/// One guest's part in a request.
#[derive(Clone, Copy)]
pub struct TransferSide<'a> {
    pub address: Ipv4Addr,
    pub tables: &'a AdapterTables,
    pub memory: &'a GuestMemory,
}

pub enum TransferEnd {
    /// It ends with this status if it stays blocked for so long. `None` is for ever.
    Blocked(u8, Option<Duration>),
    /// So many of its bytes have moved.
    Partial(usize),
    Ended {
        status: u8,
        len: usize,
        responder: ResponderEnd,
    },
}

pub enum ResponderEnd {
    Unaffected,
    Received(EndedRequest),
    Failed,
}

fn failure(status: u8, responder: ResponderEnd) -> TransferEnd {
    TransferEnd::Ended { status, len: 0, responder }
}

/// Moves up to `limit` bytes of a pair's first request. Without a `responder`, the peer's guest is out of reach.
pub fn advance(
    requester: TransferSide<'_>,
    pair: &QueuePair,
    posted: &PostedRequest,
    responder: Option<TransferSide<'_>>,
    limit: usize,
) -> TransferEnd {
    let local = match local_bytes(requester, pair, posted) {
        Ok(local) => local,
        Err(status) => return failure(status, ResponderEnd::Unaffected),
    };
    let peer = responder.zip(pair.peer).and_then(|(side, (_, number))| Some((side, side.tables.pairs.get(&number)?)));
    let names_us = |peer: &QueuePair| peer.peer == Some((requester.address, pair.terms.number)) && !peer.has_failed;
    let Some((side, peer)) = peer.filter(|(_, peer)| names_us(peer)) else {
        return TransferEnd::Blocked(status::RETRY_EXCEEDED, retry_time(pair.attributes));
    };
    let request = posted.request;
    let takes_receive = matches!(request.opcode, opcode::WRITE_WITH_IMMEDIATE..=opcode::SEND_WITH_IMMEDIATE);
    let receive = (takes_receive && side.tables.can_complete(peer, side.memory, RECEIVES))
        .then(|| peer.first(side.memory, RECEIVES))
        .flatten();
    if takes_receive && receive.is_none() {
        let patience = rnr_time(pair.attributes.rnr_retries, peer.attributes.rnr_timer);
        return TransferEnd::Blocked(status::RNR_RETRY_EXCEEDED, patience);
    }
    let len = local.len();
    let response = Response { side, peer, request, receive, len, from: pair.terms.number };
    let remote = match response.remote_bytes() {
        Ok(remote) => remote,
        Err(end) => return end,
    };
    // They differ if either pair has been made anew in the middle of a message.
    let done = if pair.moved[0] == peer.moved[1] { pair.moved[0].min(len) } else { 0 };
    let part = limit.min(len - done);
    let outcome = match request.opcode {
        opcode::COMPARE_AND_SWAP | opcode::FETCH_AND_ADD => return response.atomic(&local, &remote),
        opcode::READ => remote.copy_to(&local, done, part),
        _ => local.copy_to(&remote, done, part),
    };
    match outcome {
        Err(_) => failure(status::REMOTE_OPERATION, ResponderEnd::Failed),
        Ok(()) if done + part < len => TransferEnd::Partial(done + part),
        Ok(()) => TransferEnd::Ended { status: status::SUCCESS, len, responder: response.ended(status::SUCCESS) },
    }
}

fn local_bytes<'a>(
    side: TransferSide<'a>,
    pair: &'a QueuePair,
    posted: &PostedRequest,
) -> Result<CheckedBytes<'a>, u8> {
    let WorkRequest { opcode, flags, .. } = posted.request;
    let tail = posted.tail().filter(|_| opcode <= opcode::FETCH_AND_ADD).ok_or(status::LOCAL_OPERATION)?;
    let is_answered = opcode >= opcode::READ;
    if flags & send_flag::INLINE != 0 && !is_answered {
        return Ok(CheckedBytes::inline(side.memory, &pair.pages, posted.tail_offset, tail.len()));
    }
    let access = if is_answered { access::LOCAL_WRITE } else { 0 };
    let bytes = side.tables.domain(pair, side.memory).check_list(tail, access).ok_or(status::LOCAL_PROTECTION)?;
    let lengths = if opcode > opcode::READ { 8..=LONGEST_MESSAGE } else { 0..=LONGEST_MESSAGE };
    if lengths.contains(&(bytes.len() as u64)) { Ok(bytes) } else { Err(status::LOCAL_LENGTH) }
}

/// A request, as its responder sees it.
struct Response<'a> {
    side: TransferSide<'a>,
    peer: &'a QueuePair,
    request: WorkRequest,
    receive: Option<PostedRequest>,
    len: usize,
    from: u32,
}

impl<'a> Response<'a> {
    fn remote_bytes(&self) -> Result<CheckedBytes<'a>, TransferEnd> {
        let domain = self.side.tables.domain(self.peer, self.side.memory);
        let (access, len) = match self.request.opcode {
            opcode::WRITE | opcode::WRITE_WITH_IMMEDIATE => (access::REMOTE_WRITE, self.len as u32),
            opcode::READ => (access::REMOTE_READ, self.len as u32),
            opcode::COMPARE_AND_SWAP | opcode::FETCH_AND_ADD => (access::REMOTE_ATOMIC, 8),
            _ => {
                let list = self.receive.as_ref().and_then(PostedRequest::tail);
                return match list.and_then(|list| domain.check_list(list, access::LOCAL_WRITE)) {
                    Some(bytes) if bytes.len() >= self.len => Ok(bytes),
                    Some(_) => Err(failure(status::REMOTE_INVALID_REQUEST, self.ended(status::LOCAL_LENGTH))),
                    None => Err(failure(status::REMOTE_OPERATION, self.ended(status::LOCAL_PROTECTION))),
                };
            }
        };
        if self.peer.attributes.access & access == 0 {
            return Err(failure(status::REMOTE_INVALID_REQUEST, ResponderEnd::Failed));
        }
        let entry = GatherEntry { address: self.request.remote_address, len, key: self.request.remote_key };
        domain.check([entry], access).ok_or(failure(status::REMOTE_ACCESS, ResponderEnd::Failed))
    }

    fn atomic(&self, local: &CheckedBytes<'_>, remote: &CheckedBytes<'_>) -> TransferEnd {
        let WorkRequest { compare_or_add, swap, remote_address, .. } = self.request;
        let Some(word) = remote.word().filter(|_| remote_address % 8 == 0) else {
            return failure(status::REMOTE_INVALID_REQUEST, ResponderEnd::Failed);
        };
        let former = match self.request.opcode {
            opcode::FETCH_AND_ADD => word.fetch_add(compare_or_add, SeqCst),
            _ => word.compare_exchange(compare_or_add, swap, SeqCst, SeqCst).unwrap_or_else(|found| found),
        };
        let status =
            local.write(0, former.to_ne_bytes()[..].into()).map_or(status::LOCAL_PROTECTION, |()| status::SUCCESS);
        TransferEnd::Ended { status, len: 8, responder: ResponderEnd::Unaffected }
    }

    fn ended(&self, status: u8) -> ResponderEnd {
        let Some(receive) = &self.receive else { return ResponderEnd::Unaffected };
        let WorkRequest { opcode, flags, immediate, .. } = self.request;
        let has_immediate = opcode != opcode::SEND;
        let entry = WorkCompletion {
            id: receive.request.id,
            len: self.len as u32,
            immediate: if has_immediate { immediate } else { 0 },
            pair: self.peer.terms.number,
            source_pair: self.from,
            status,
            opcode: if opcode == opcode::WRITE_WITH_IMMEDIATE { opcode::RECEIVED_WRITE } else { opcode::RECEIVED },
            has_immediate: has_immediate.into(),
            ..WorkCompletion::default()
        };
        ResponderEnd::Received(EndedRequest {
            entry,
            is_signaled: true,
            is_solicited: flags & send_flag::SOLICITED != 0,
        })
    }
}

/// How long a requester waits for a peer that does not answer.
fn retry_time(PairAttributes { timeout, retries, .. }: PairAttributes) -> Option<Duration> {
    let one = Duration::from_nanos(4096 << timeout.min(31)).max(SHORTEST_TIMER);
    (timeout != 0).then(|| one * (u32::from(retries) + 1))
}

/// How long it waits for a receive. The timer's codes stand for 1, 2, 3, 4, 6, 8, 12 and so on, times 10 µs.
fn rnr_time(retries: u8, timer: u8) -> Option<Duration> {
    const FOR_EVER: u8 = 7;
    let code = if timer.is_multiple_of(32) { 32 } else { u32::from(timer % 32) };
    let units = if code % 2 == 0 { 1 << (code / 2) } else { (3 << (code / 2)) / 2 };
    (retries < FOR_EVER).then(|| Duration::from_micros(10 * units).max(SHORTEST_TIMER) * retries.into())
}
