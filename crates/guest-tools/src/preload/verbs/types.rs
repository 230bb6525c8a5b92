//! The structures of `<infiniband/verbs.h>`, as far as they are used here. Their layout is libibverbs' ABI.

use std::ffi::{c_int, c_void};

use vuswitch_guest_abi::verbs::GatherEntry;

pub const POLL_CQ: usize = 11;
pub const REQ_NOTIFY_CQ: usize = 12;
pub const ALLOC_MW: usize = 7;
pub const POST_SEND: usize = 25;
pub const POST_RECV: usize = 26;
/// It lies so many words before the context.
pub const CREATE_CQ_EX: usize = 15;

pub const RELIABLE_CONNECTION: u32 = 2;

pub mod qp_state {
    pub const RESET: u32 = 0;
    pub const READY_TO_RECEIVE: u32 = 2;
    pub const READY_TO_SEND: u32 = 3;
    pub const ERROR: u32 = 6;
}

pub mod qp_mask {
    pub const STATE: i32 = 1 << 0;
    pub const ACCESS: i32 = 1 << 3;
    pub const TIMEOUT: i32 = 1 << 9;
    pub const RETRIES: i32 = 1 << 10;
    pub const RNR_RETRIES: i32 = 1 << 11;
    pub const RNR_TIMER: i32 = 1 << 15;
}

#[repr(C)]
pub struct IbvContext {
    pub device: *mut c_void,
    pub ops: [*mut c_void; 32],
    pub cmd_fd: c_int,
}

#[repr(C)]
pub struct IbvPd {
    pub context: *mut IbvContext,
    pub handle: u32,
}

#[repr(C)]
pub struct IbvMr {
    pub context: *mut IbvContext,
    pub pd: *mut IbvPd,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct IbvChannel {
    pub context: *mut IbvContext,
    pub fd: c_int,
    pub refcnt: c_int,
}

#[repr(C)]
pub struct IbvCq {
    pub context: *mut IbvContext,
    pub channel: *mut IbvChannel,
    pub cq_context: *mut c_void,
    pub handle: u32,
    pub cqe: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IbvCqInitEx {
    pub cqe: u32,
    pub cq_context: *mut c_void,
    pub channel: *mut IbvChannel,
}

#[repr(C)]
pub struct IbvQp {
    pub context: *mut IbvContext,
    pub qp_context: *mut c_void,
    pub pd: *mut IbvPd,
    pub completion_queues: [*mut IbvCq; 2],
    pub srq: *mut c_void,
    pub handle: u32,
    pub qp_num: u32,
    pub state: u32,
    pub qp_type: u32,
}

/// For sends and then receives.
#[repr(C)]
pub struct IbvQpCap {
    pub max_wr: [u32; 2],
    pub max_sge: [u32; 2],
    pub max_inline_data: u32,
}

#[repr(C)]
pub struct IbvQpInit {
    pub pointers: [*mut c_void; 4],
    pub cap: IbvQpCap,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[repr(C, align(8))]
pub struct IbvAhAttr {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub rest: [u8; 11],
}

#[repr(C)]
pub struct IbvQpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub paths_and_numbers: [u32; 5],
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: IbvQpCap,
    pub ah_attr: IbvAhAttr,
    pub alt_ah_attr: IbvAhAttr,
    pub keys_and_limits: [u8; 8],
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
}

#[repr(C)]
pub struct IbvRecvWr {
    pub wr_id: u64,
    pub next: *mut Self,
    pub sg_list: *const GatherEntry,
    pub num_sge: c_int,
}

#[repr(C)]
pub struct IbvSendWr {
    pub wr_id: u64,
    pub next: *mut Self,
    pub sg_list: *const GatherEntry,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    /// The key of a read or a write lies where an atomic has its first operand.
    pub compare_add_or_rkey: u64,
    pub swap: u64,
    pub atomic_rkey: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct IbvWc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub rest: [u8; 8],
}

pub const WC_WITH_IMM: u32 = 2;

const _: () = assert!(size_of::<IbvWc>() == 48 && std::mem::offset_of!(IbvQpAttr, min_rnr_timer) == 128);
