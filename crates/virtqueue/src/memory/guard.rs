//! Survives the `SIGBUS` that touching a mapping raises once its file has shrunk.
//!
//! The handler puts zero pages over the whole mapping, so that the interrupted copy can
//! finish, and marks it. Its port notices the mark at the end of the batch, and stops.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

type Guarded = BTreeMap<usize, (usize, Arc<AtomicBool>)>;

/// The handler may take this lock: the signal is synchronous, and no thread touches a guarded
/// mapping while it holds the lock.
static GUARDED: Mutex<Guarded> = Mutex::new(BTreeMap::new());
/// How many live guards have fired, so that the data path has one word to check.
static FIRED: AtomicUsize = AtomicUsize::new(0);
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

fn guarded() -> MutexGuard<'static, Guarded> {
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct SigbusGuard {
    start: usize,
    has_fired: Arc<AtomicBool>,
}

impl SigbusGuard {
    pub fn new(start: usize, len: usize) -> Self {
        let has_fired = Arc::new(AtomicBool::new(false));
        guarded().insert(start, (len, has_fired.clone()));
        Self { start, has_fired }
    }

    /// Marks the mapping as lost, but leaves it in place.
    pub fn fire(&self) {
        mark(&self.has_fired);
    }

    #[inline]
    pub fn has_fired(&self) -> bool {
        self.has_fired.load(Relaxed)
    }
}

impl Drop for SigbusGuard {
    fn drop(&mut self) {
        guarded().remove(&self.start);
        FIRED.fetch_sub(self.has_fired().into(), Relaxed);
    }
}

#[inline(always)]
pub(super) fn any_has_fired() -> bool {
    FIRED.load(Relaxed) != 0
}

/// Installs the process-wide `SIGBUS` handler, without which a front end that shrinks its memory file
/// kills the process. Other `SIGBUS`es go where they went before. No thread may block the signal.
pub fn survive_shrinking_memory() {
    PREVIOUS.get_or_init(|| {
        // SAFETY: an all-zero `sigaction` is valid, and the handler has the signature of `SA_SIGINFO`.
        unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        }
    });
}

extern "C" fn handle(signal: libc::c_int, info: *mut libc::siginfo_t, context: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, whose address field `SIGBUS` fills in.
    if replace_mapping_at(unsafe { (*info).si_addr() }.addr()) {
        return;
    }
    match PREVIOUS.get().filter(|it| it.sa_flags & libc::SA_SIGINFO != 0 && it.sa_sigaction > libc::SIG_IGN) {
        Some(previous) => {
            type Handler = extern "C" fn(libc::c_int, *mut libc::siginfo_t, *mut libc::c_void);
            // SAFETY: with `SA_SIGINFO`, the field holds a function of this type.
            let previous = unsafe { std::mem::transmute::<usize, Handler>(previous.sa_sigaction) };
            previous(signal, info, context);
        }
        // SAFETY: restoring the default is always valid. The access then faults again, fatally.
        None => _ = unsafe { libc::signal(signal, libc::SIG_DFL) },
    }
}

fn mark(has_fired: &AtomicBool) {
    FIRED.fetch_add((!has_fired.swap(true, Relaxed)).into(), Relaxed);
}

fn replace_mapping_at(address: usize) -> bool {
    let guarded = guarded();
    let found = guarded.range(..=address).next_back().filter(|(start, (len, _))| address - **start < *len);
    let Some((&start, (len, has_fired))) = found else { return false };
    mark(has_fired);
    // Private pages would count against `ulimit -d`, and a refusal here kills the process.
    let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: the range is exactly a guarded mapping, which the lock keeps from being unmapped, and whose
    // users expect its bytes to change at any time.
    unsafe { mmap_anonymous(start as *mut _, *len, ProtFlags::READ | ProtFlags::WRITE, flags) }.is_ok()
}
