//! The calls by which a descriptor leaves this library's sight. Each first takes its connection off the lane.
//!
//! Some of them take any number of arguments, so each wrapper is a few instructions that call a hook, and then jump to
//! the real function with every register as it was.

use std::arch::naked_asm;
use std::ffi::{c_int, c_long, c_uint, c_void};

use rustix::io::{FdFlags, fcntl_getfd};

use crate::descriptors::forget_range;
use crate::next::{borrow, keeping_errno};
use crate::replace::leave_lane;
use crate::table::{self, mark};

/// The first six integer arguments of a call.
type CallArguments = [c_long; 6];

/// `r11` has a function that takes the arguments, and returns where to jump.
#[unsafe(naked)]
extern "C" fn hook_and_jump() {
    // `rax` counts a variadic call's vector registers. The stack is aligned at the call, and is as before at the jump.
    naked_asm!(
        "sub rsp, 184",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        "mov [rsp + 48], rax",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups [rsp + 56 + 16 * \\n], xmm\\n",
        ".endr",
        "mov rdi, rsp",
        "call r11",
        "mov r11, rax",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups xmm\\n, [rsp + 56 + 16 * \\n]",
        ".endr",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "mov rdx, [rsp + 16]",
        "mov rcx, [rsp + 24]",
        "mov r8, [rsp + 32]",
        "mov r9, [rsp + 40]",
        "mov rax, [rsp + 48]",
        "add rsp, 184",
        "jmp r11",
    )
}

macro_rules! before {
    ($hook:ident: $($name:ident),+) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            extern "C" fn hook(arguments: &CallArguments) -> *mut c_void {
                keeping_errno(|| $hook(arguments));
                address_of!($name)
            }
            naked_asm!("lea r11, [rip + {}]", "jmp {}", sym hook, sym hook_and_jump)
        }
    )+};
}

before!(start_program: execve, execv, execvp, execvpe, execl, execlp, execle, fexecve, execveat);
before!(start_program: posix_spawn, posix_spawnp, system, popen);
before!(use_second: posix_spawn_file_actions_adddup2);
before!(use_first: fdopen, dprintf, vdprintf, __dprintf_chk, __vdprintf_chk, sendfile, sendfile64);
before!(use_first: preadv2, pwritev2, preadv64v2, pwritev64v2);
before!(use_first_and_third: splice);
before!(use_request: aio_read, aio_write, aio_read64, aio_write64);
before!(system_call: syscall);

pub fn escape(fd: c_long) {
    if table::has(fd as c_int, mark::CARRIED | mark::FRESH) {
        table::unmark(fd as c_int, mark::FRESH);
        leave_lane(fd as c_int, "its program uses it by a call that lanes lack");
    }
}

fn start_program(_: &CallArguments) {
    let is_inherited = |fd: &c_int| fcntl_getfd(borrow(*fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC));
    for fd in table::marked().filter(|&fd| table::has(fd, mark::CARRIED)).filter(is_inherited) {
        leave_lane(fd, "its program has started another with it");
    }
}

fn use_first(arguments: &CallArguments) {
    escape(arguments[0]);
}

fn use_second(arguments: &CallArguments) {
    escape(arguments[1]);
}

fn use_first_and_third(arguments: &CallArguments) {
    escape(arguments[0]);
    escape(arguments[2]);
}

fn use_request(arguments: &CallArguments) {
    // SAFETY: the program has passed a control block, which starts with its descriptor.
    escape(unsafe { std::ptr::with_exposed_provenance::<c_int>(arguments[0] as usize).read() }.into());
}

fn system_call(arguments @ &[number, first, second, third, ..]: &CallArguments) {
    match number {
        libc::SYS_close => table::forget(first as c_int),
        libc::SYS_close_range => forget_range(first as c_uint, second as c_uint, third as c_uint),
        libc::SYS_execve | libc::SYS_execveat => start_program(arguments),
        libc::SYS_dup2 | libc::SYS_dup3 => {
            escape(first);
            table::forget(second as c_int);
        }
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_preadv2
        | libc::SYS_dup => escape(first),
        libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendmmsg
        | libc::SYS_pwritev2
        | libc::SYS_sendfile => escape(first),
        libc::SYS_splice => [first, third].into_iter().for_each(escape),
        _ => {}
    }
}
