//! Completion queues and their channels. Each has the engine's entries and events beside soft RoCE's.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use vuswitch_guest_abi::verbs::{ARMED_FOR_ALL, ARMED_FOR_SOLICITED, EntryLayout, VerbsRequest, WorkCompletion};

use super::context::{ByAddress, EngineContext, context_of, lock};
use super::queues::ProgramCompletions;
use super::types::{IbvChannel, IbvContext, IbvCq, IbvCqInitEx, IbvWc, POLL_CQ, REQ_NOTIFY_CQ, WC_WITH_IMM};
use crate::mapping::FileMapping;
use crate::next::{CallResult, borrow, errno, to_c};
use crate::spin::{may_block, restarts};

/// What an event of a channel's epoll is about, if not a completion queue at that address.
const OF_DRIVER: u64 = 0;
const OF_AGENT: u64 = 1;

/// The program gets a channel whose descriptor is an epoll, in place of the driver's.
struct MergedChannel {
    /// The address of the driver's.
    inner: usize,
    epoll: OwnedFd,
}

static CHANNELS: ByAddress<MergedChannel> = ByAddress::new();

fn inner(channel: *mut IbvChannel) -> *mut IbvChannel {
    CHANNELS.get(channel).map_or(channel, |merged| std::ptr::with_exposed_provenance_mut(merged.inner))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_create_comp_channel(context: *mut IbvContext) -> *mut IbvChannel {
    let inner: *mut IbvChannel = next!(ibv_create_comp_channel(context));
    // SAFETY: libibverbs returns a channel, or nothing.
    let (Some(engine), Some(&IbvChannel { fd, .. })) = (context_of(context), unsafe { inner.as_ref() }) else {
        return inner;
    };
    let merge = || -> CallResult<OwnedFd> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, borrow(fd), EventData::new_u64(OF_DRIVER), EventFlags::IN)?;
        epoll::add(&epoll, &engine.agent.0, EventData::new_u64(OF_AGENT), EventFlags::RDHUP | EventFlags::ONESHOT)?;
        rustix::io::ioctl_fionbio(borrow(fd), true)?;
        Ok(epoll)
    };
    // The queues of a channel that is not merged stay on soft RoCE.
    let Ok(epoll) = merge() else { return inner };
    let channel = Box::into_raw(Box::new(IbvChannel { context, fd: epoll.as_raw_fd(), refcnt: 0 }));
    CHANNELS.set(channel, Some(MergedChannel { inner: inner.expose_provenance(), epoll }));
    channel
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_destroy_comp_channel(channel: *mut IbvChannel) -> c_int {
    let result: c_int = next!(ibv_destroy_comp_channel(inner(channel)));
    if result == 0 && CHANNELS.set(channel, None).is_some() {
        // SAFETY: `ibv_create_comp_channel` has boxed it, and the program is done with it.
        drop(unsafe { Box::from_raw(channel) });
    }
    result
}

fn announce(engine: &EngineContext, cq: &IbvCq) -> Option<ProgramCompletions> {
    let event = match CHANNELS.get(cq.channel) {
        Some(channel) => {
            let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE).ok()?;
            let data = EventData::new_u64(std::ptr::from_ref(cq).expose_provenance() as u64);
            epoll::add(&channel.epoll, &event, data, EventFlags::IN).ok()?;
            Some(event)
        }
        None if cq.channel.is_null() => None,
        None => return None,
    };
    let layout = EntryLayout::of_completions((cq.cqe as u32).next_power_of_two())?;
    let memory =
        engine.ask(VerbsRequest::AddQueue { queue: cq.handle, entries: layout.count }, event.as_ref().map(AsFd::as_fd));
    let memory = FileMapping::new(memory.ok()??, layout.end()).ok()?;
    Some(ProgramCompletions {
        number: cq.handle,
        memory,
        layout,
        event,
        unacknowledged: 0.into(),
        polling: Default::default(),
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_create_cq(
    context: *mut IbvContext,
    entries: c_int,
    cq_context: *mut c_void,
    channel: *mut IbvChannel,
    vector: c_int,
) -> Option<&'static mut IbvCq> {
    let cq: Option<&mut IbvCq> = next!(ibv_create_cq(context, entries, cq_context, inner(channel), vector));
    let cq = cq?;
    cq.channel = channel;
    if let Some(engine) = context_of(context) {
        engine.completions.set(cq, announce(&engine, cq));
    }
    Some(cq)
}

/// Such a queue is read past this library, so its pairs stay on soft RoCE.
pub extern "C-unwind" fn create_cq_ex(context: *mut IbvContext, attributes: *mut IbvCqInitEx) -> *mut c_void {
    let Some(engine) = context_of(context) else { return std::ptr::null_mut() };
    // SAFETY: the program passes its attributes, which are put back as they were.
    let exchange = |channel| unsafe { std::mem::replace(&mut (*attributes).channel, channel) };
    let given = exchange(std::ptr::null_mut());
    exchange(inner(given));
    let cq = call_at!(engine.provider(engine.ops.len() - 1), (context, attributes));
    exchange(given);
    cq
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_destroy_cq(cq: *mut IbvCq) -> c_int {
    // SAFETY: the program passes a queue, which lives until the real call succeeds.
    let exchange = |channel| unsafe { std::mem::replace(&mut (*cq).channel, channel) };
    // SAFETY: as above.
    let (engine, channel) = unsafe { (context_of((*cq).context), (*cq).channel) };
    // First, since another thread may be given the address as soon as it is free.
    let ours = engine.as_ref().and_then(|engine| engine.completions.set(cq, None));
    exchange(inner(channel));
    let result: c_int = next!(ibv_destroy_cq(cq));
    if result != 0 {
        exchange(channel);
        engine.zip(ours).into_iter().for_each(|(engine, ours)| engine.completions.restore(cq, ours));
        return result;
    }
    let Some((engine, ours)) = engine.zip(ours) else { return 0 };
    if let Some((channel, event)) = CHANNELS.get(channel).zip(ours.event.as_ref()) {
        let _ = epoll::delete(&channel.epoll, event);
    }
    let _ = engine.ask(VerbsRequest::RemoveQueue { queue: ours.number }, None);
    0
}

pub extern "C-unwind" fn poll_cq(cq: &IbvCq, room: c_int, list: *mut IbvWc) -> c_int {
    let Some(engine) = context_of(cq.context) else { return -1 };
    let mut found = 0;
    if let Some(ours) = engine.completions.get(cq) {
        let polling = lock(&ours.polling);
        while found < room
            && let Some(WorkCompletion { id, len, immediate, pair, source_pair, status, opcode, has_immediate, .. }) =
                ours.pop()
        {
            let completion = IbvWc {
                wr_id: id,
                status: status.into(),
                opcode: opcode.into(),
                byte_len: len,
                imm_data: immediate,
                qp_num: pair,
                src_qp: source_pair,
                wc_flags: if has_immediate == 0 { 0 } else { WC_WITH_IMM },
                ..IbvWc::default()
            };
            // SAFETY: the program's list has room for that many.
            unsafe { list.add(found as usize).write(completion) };
            found += 1;
        }
        drop(polling);
        if found == 0 {
            engine.watch_agent();
        }
    }
    let of_driver: c_int = call_at!(engine.provider(POLL_CQ), (cq, room - found, list.wrapping_add(found as usize)));
    if found == 0 { of_driver } else { found + of_driver.max(0) }
}

pub extern "C-unwind" fn req_notify_cq(cq: &IbvCq, only_solicited: c_int) -> c_int {
    let Some(engine) = context_of(cq.context) else { return libc::EINVAL };
    if let Some(ours) = engine.completions.get(cq) {
        let arm = |armed| {
            Some(if only_solicited == 0 || armed == ARMED_FOR_ALL { ARMED_FOR_ALL } else { ARMED_FOR_SOLICITED })
        };
        let _ = ours.header().armed.fetch_update(SeqCst, SeqCst, arm);
    }
    call_at!(engine.provider(REQ_NOTIFY_CQ), (cq, only_solicited))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut IbvChannel,
    cq: &mut *mut IbvCq,
    cq_context: &mut *mut c_void,
) -> c_int {
    // SAFETY: the program passes a channel.
    let Some((merged, engine)) = CHANNELS.get(channel).zip(context_of(unsafe { (*channel).context })) else {
        return next!(ibv_get_cq_event(channel, cq, cq_context));
    };
    let epoll = merged.epoll.as_raw_fd();
    loop {
        let mut event = MaybeUninit::<libc::epoll_event>::uninit();
        match next!(epoll_wait(
            epoll,
            event.as_mut_ptr(),
            1 as c_int,
            if may_block(epoll, 0) { -1 } else { 0 } as c_int
        )) {
            0i32 => return to_c(Err(Errno::AGAIN)),
            1.. => {}
            _ if errno() == Errno::INTR && restarts() => continue,
            failure => return failure,
        }
        // SAFETY: the kernel has written one.
        match unsafe { event.assume_init() }.u64 {
            OF_DRIVER => match next!(ibv_get_cq_event(inner(channel), &raw mut *cq, &raw mut *cq_context)) {
                ..0i32 if errno() == Errno::AGAIN => {}
                result => return result,
            },
            OF_AGENT => {
                engine.is_lost.store(true, SeqCst);
                engine.flush_if_lost();
            }
            address => {
                let found = std::ptr::with_exposed_provenance_mut::<IbvCq>(address as usize);
                let take = |ours: &ProgramCompletions| {
                    ours.event.as_ref().is_some_and(|it| rustix::io::read(it, &mut [0; 8]).is_ok())
                };
                let Some(ours) = engine.completions.get(found).filter(|ours| take(ours)) else { continue };
                ours.unacknowledged.fetch_add(1, SeqCst);
                *cq = found;
                // SAFETY: the queue has not been destroyed.
                *cq_context = unsafe { (*found).cq_context };
                return 0;
            }
        }
    }
}

/// The driver waits at the end for as many as it has sent itself.
#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_ack_cq_events(cq: &IbvCq, count: c_uint) {
    let ours = context_of(cq.context).and_then(|engine| engine.completions.get(cq));
    let before = ours
        .and_then(|it| it.unacknowledged.fetch_update(SeqCst, SeqCst, |left| Some(left.saturating_sub(count))).ok());
    next!(ibv_ack_cq_events(cq, count.saturating_sub(before.unwrap_or(0))))
}
