//! The system calls that each sandbox allows.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{BpfProgram, Error, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule};

/// Whether a setter gets its sockets handed to it, or must connect and accept by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SetterSockets {
    Given,
    Own,
}

/// The type byte of kvm-helper's ioctls, in place.
const KVM_HELPER: u64 = 0xb9 << 8;

const POLL_LOOP: &[c_long] = &[
    // Waiting for kicks. The io_uring exists already, and can only poll.
    SYS_io_uring_enter,
    SYS_epoll_ctl,
    SYS_epoll_pwait,
    SYS_epoll_pwait2,
    SYS_ppoll,
    #[cfg(target_arch = "x86_64")]
    SYS_poll,
    // Interrupts, and the wake-up that a signal handler sends.
    SYS_io_submit,
    SYS_io_getevents,
    SYS_io_destroy,
    SYS_write,
    SYS_sendto,
    // What a large guest's memory files hold, which bounds its page tables.
    SYS_fstat,
    // Time and turns.
    SYS_clock_gettime,
    SYS_clock_nanosleep,
    SYS_futex,
    SYS_getcpu,
    SYS_getrusage,
    SYS_restart_syscall,
    SYS_sched_getattr,
    SYS_sched_yield,
    // The allocator and the runtime.
    SYS_brk,
    SYS_close,
    SYS_exit,
    SYS_exit_group,
    SYS_getpid,
    SYS_getrandom,
    SYS_gettid,
    SYS_madvise,
    SYS_mremap,
    SYS_munmap,
    SYS_rt_sigaction,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_sigaltstack,
];

/// Frames to and from the descriptors of host ports.
const HOST_PORTS: &[c_long] =
    &[SYS_getsockopt, SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_writev];

/// The host's ends of paravirtual sockets, and their timeouts.
const SOCKETS: &[c_long] = &[SYS_shutdown, SYS_timerfd_settime];

const SETTER: &[c_long] = &[
    // Messages, and checks of the descriptors that come with them.
    SYS_recvmsg,
    SYS_sendmsg,
    SYS_shutdown,
    SYS_fstatfs,
    SYS_readlinkat,
    #[cfg(target_arch = "x86_64")]
    SYS_readlink,
    SYS_eventfd2,
    SYS_preadv2,
    // Interrupts through a pipe.
    SYS_pwritev2,
    // New threads. `clone3` has a filter of its own.
    SYS_clone3,
    SYS_rseq,
    SYS_sched_getaffinity,
    SYS_set_robust_list,
];

const GATEWAY: &[c_long] = &[
    SYS_accept4,
    SYS_connect,
    SYS_getsockopt,
    SYS_read,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_sendmsg,
    SYS_setsockopt,
    SYS_shutdown,
];

#[derive(Default)]
struct AllowedCalls(BTreeMap<c_long, Vec<SeccompRule>>);

impl AllowedCalls {
    fn of_poll_loop() -> Result<Self, Error> {
        let not_executable = || MaskedEq(PROT_EXEC as u64);
        Self::default()
            .with(POLL_LOOP)
            .with_if(SYS_mmap, 2, not_executable(), 0)?
            .with_if(SYS_mprotect, 2, not_executable(), 0)?
            .with_if(SYS_fcntl, 1, Eq, F_GETFD as u64)?
            .with_if(SYS_sched_setattr, 0, Eq, 0)?
            // For `abort`.
            .with_if(SYS_tgkill, 0, Eq, std::process::id().into())
    }

    fn with(mut self, calls: &[c_long]) -> Self {
        self.0.extend(calls.iter().map(|&call| (call, Vec::new())));
        self
    }

    fn with_if(mut self, call: c_long, argument: u8, test: SeccompCmpOp, value: u64) -> Result<Self, Error> {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
        self.0.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        Ok(self)
    }

    fn compile(self, listed: SeccompAction, others: SeccompAction) -> Result<BpfProgram, Error> {
        Ok(SeccompFilter::new(self.0, others, listed, std::env::consts::ARCH.try_into()?)?.try_into()?)
    }

    fn and_no_others(self) -> Result<BpfProgram, Error> {
        self.compile(SeccompAction::Allow, SeccompAction::Errno(EPERM as u32))
    }
}

pub fn of_worker() -> Result<BpfProgram, Error> {
    AllowedCalls::of_poll_loop()?
        .with(HOST_PORTS)
        .with(SOCKETS)
        .with_if(SYS_ioctl, 1, MaskedEq(0xff00), KVM_HELPER)?
        .and_no_others()
}

pub fn of_setter(sockets: SetterSockets) -> Result<[BpfProgram; 2], Error> {
    let mut calls = AllowedCalls::of_poll_loop()?
        .with(SETTER)
        .with_if(SYS_clone, 0, MaskedEq(CLONE_THREAD as u64), CLONE_THREAD as u64)?
        // Its own limits.
        .with_if(SYS_prlimit64, 0, Eq, 0)?
        .with_if(SYS_prctl, 0, Eq, PR_SET_NAME as u64)?
        .with_if(SYS_fcntl, 1, Eq, F_DUPFD_CLOEXEC as u64)?
        .with_if(SYS_fcntl, 1, Eq, F_GET_SEALS as u64)?;
    if sockets == SetterSockets::Own {
        calls = calls.with(&[SYS_accept4, SYS_connect]).with_if(SYS_socket, 0, Eq, AF_UNIX as u64)?;
    }
    // A filter cannot see the flags of `clone3`. On this error, the C library uses `clone`.
    let no_clone3 = AllowedCalls::default().with(&[SYS_clone3]);
    Ok([no_clone3.compile(SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow)?, calls.and_no_others()?])
}

pub fn of_gateway() -> Result<BpfProgram, Error> {
    let calls = AllowedCalls::of_poll_loop()?.with(GATEWAY);
    calls.with_if(SYS_socket, 0, Eq, AF_INET as u64)?.with_if(SYS_socket, 0, Eq, AF_INET6 as u64)?.and_no_others()
}
