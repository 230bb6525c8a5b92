//! The functions that this library stands in for, and their way of failing.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use rustix::io::Errno;

pub type CallResult<T> = Result<T, Errno>;

/// Calls the next definition of a function. Its arguments must have the types that the function declares.
macro_rules! next {
    (@any $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => { call_at!(address_of!($name), ($($argument),*)) };
}

macro_rules! address_of {
    ($name:ident) => {{
        static ADDRESS: std::sync::atomic::AtomicPtr<std::ffi::c_void> =
            std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
        $crate::next::resolve(&ADDRESS, concat!(stringify!($name), "\0"))
    }};
}

macro_rules! call_at {
    ($address:expr, ($($argument:expr),*)) => {{
        let address: *mut std::ffi::c_void = $address;
        // SAFETY: each caller passes what the program has passed to its wrapper, or values of its own that are valid
        // for the call. A thread that is cancelled unwinds through it.
        let function = unsafe {
            std::mem::transmute::<*mut std::ffi::c_void, extern "C-unwind" fn($(next!(@any $argument)),*) -> _>(address)
        };
        function($($argument),*)
    }};
}

/// `name` ends with a zero byte.
#[inline]
pub fn resolve(cache: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    let known = cache.load(Relaxed);
    if !known.is_null() {
        return known;
    }
    let name = CStr::from_bytes_with_nul(name.as_bytes()).unwrap_or_default();
    let found = keeping_errno(|| {
        if !name.to_bytes().starts_with(b"ibv_") {
            // SAFETY: the name is a C string.
            return unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) };
        }
        // A program may have loaded that library out of sight of `RTLD_NEXT`.
        // SAFETY: the names are C strings, and whoever calls such a function has loaded the library.
        unsafe { libc::dlsym(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY), name.as_ptr()) }
    });
    cache.store(found, Relaxed);
    found
}

pub fn errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

pub fn set_errno(number: c_int) {
    // SAFETY: the place is this thread's own.
    unsafe { *libc::__errno_location() = number };
}

pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let before = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    let result = work();
    set_errno(before);
    result
}

/// As the C library returns it.
pub fn to_c<T: From<i8>>(result: CallResult<T>) -> T {
    result.unwrap_or_else(|error| {
        set_errno(error.raw_os_error());
        (-1).into()
    })
}

pub fn from_c(result: isize) -> CallResult<usize> {
    usize::try_from(result).map_err(|_| errno())
}

pub fn borrow(fd: c_int) -> BorrowedFd<'static> {
    // SAFETY: it is used only within the call in which the program has passed it. A bad one fails with `EBADF`.
    unsafe { BorrowedFd::borrow_raw(fd.max(-2) & c_int::MAX) }
}
