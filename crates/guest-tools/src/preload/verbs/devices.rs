//! Takes over the context of a soft RoCE device that has the guest's address.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;

use socket2::{Domain, SockAddr, Socket, Type};
use vuswitch_guest_abi::agent::{DOORBELL_PORT, HOST_CID};
use vuswitch_guest_abi::local::{AgentReply, ProgramRequest};
use vuswitch_guest_abi::verbs::VerbsRequest;

use super::completions::{create_cq_ex, poll_cq, req_notify_cq};
use super::context::{ByAddress, CONTEXTS, EngineContext};
use super::pairs::{address_of_gid, post_recv, post_send};
use super::regions::alloc_mw;
use super::types::{ALLOC_MW, CREATE_CQ_EX, IbvContext, POLL_CQ, POST_RECV, POST_SEND, REQ_NOTIFY_CQ};
use crate::agent::note;
use crate::local_socket::LocalSocket;
use crate::next::{borrow, keeping_errno};

const MOST_GIDS: u8 = 64;

fn adopt(context: &mut IbvContext) -> Option<()> {
    let name: *const c_char = next!(ibv_get_device_name(context.device));
    // SAFETY: libibverbs gives a C string that lives as long as the device.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    std::fs::read_to_string(format!("/sys/class/infiniband/{name}/node_desc")).ok().filter(|it| it.trim() == "rxe")?;
    let agent = LocalSocket::to_agent().ok()?;
    agent.send(&ProgramRequest::OpenEngine, &[borrow(context.cmd_fd)]).ok()?;
    let (AgentReply::Abilities(abilities), _) = agent.receive().ok()? else { return None };
    let address = abilities.address;
    if !(0..MOST_GIDS).any(|index| address_of_gid(context, index) == Some(address)) {
        note(
            format!("rdma on {name}"),
            "rxe",
            &format!("the device lacks the address {address}, which is its port's cid="),
        );
        return None;
    }
    // An answer may mean that memory is free again, so it is waited for however long it takes.
    agent.set_patience(None).ok()?;
    let doorbell = Socket::new(Domain::VSOCK, Type::STREAM, None).ok()?;
    doorbell.connect(&SockAddr::vsock(HOST_CID, DOORBELL_PORT)).ok()?;

    // SAFETY: every context of this library's age lies at the end of a `verbs_context`.
    let extended = unsafe { &mut *std::ptr::from_mut(context).cast::<*mut c_void>().sub(CREATE_CQ_EX) };
    let mut ops = [extended.expose_provenance(); 33];
    ops[..32].copy_from_slice(&context.ops.map(<*mut c_void>::expose_provenance));
    let engine = EngineContext {
        address,
        agent,
        doorbell: doorbell.into(),
        ops,
        completions: ByAddress::new(),
        pairs: ByAddress::new(),
        closed_domains: Default::default(),
        is_lost: false.into(),
        last_look: 0.into(),
        asking: Default::default(),
    };
    CONTEXTS.set(context, Some(engine));
    context.ops[POLL_CQ] = poll_cq as *mut c_void;
    context.ops[REQ_NOTIFY_CQ] = req_notify_cq as *mut c_void;
    context.ops[POST_SEND] = post_send as *mut c_void;
    context.ops[POST_RECV] = post_recv as *mut c_void;
    context.ops[ALLOC_MW] = alloc_mw as *mut c_void;
    *extended = create_cq_ex as *mut c_void;
    Some(())
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_open_device(device: *mut c_void) -> Option<&'static mut IbvContext> {
    let context: Option<&mut IbvContext> = next!(ibv_open_device(device));
    let context = context?;
    keeping_errno(|| adopt(context));
    Some(context)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_close_device(context: *mut IbvContext) -> c_int {
    if let Some(engine) = CONTEXTS.set(context, None) {
        let _ = engine.ask(VerbsRequest::RemoveAll, None);
        engine.is_lost.store(true, SeqCst);
    }
    next!(ibv_close_device(context))
}
