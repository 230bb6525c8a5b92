//! Carries the signals that stop or reload the switch across an upgrade.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use nix::sys::signal::{SigSet, Signal, raise};

const SIGNALS: [Signal; 3] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM];

/// For each signal, whether it has come and has not been acted on.
static HAS_COME: LazyLock<[Arc<AtomicBool>; 3]> = LazyLock::new(Default::default);

pub fn note_signals() -> io::Result<()> {
    let register =
        |(signal, flag): (Signal, &Arc<AtomicBool>)| signal_hook::flag::register(signal as _, flag.clone()).map(drop);
    SIGNALS.into_iter().zip(&*HAS_COME).try_for_each(register)
}

/// Call before a reload.
pub fn forget_hang_up() {
    HAS_COME[0].store(false, SeqCst);
}

/// Keeps the signals waiting for this thread, while the process has no handlers for them.
pub(super) fn defer_signals(is_deferred: bool) {
    let signals = SigSet::from_iter(SIGNALS);
    // This fails only for arguments that are not valid.
    let _ = if is_deferred { signals.thread_block() } else { signals.thread_unblock() };
}

/// Has the signals that a handler has swallowed wait again, as `exec` keeps only those. They must be deferred.
pub(super) fn repeat_signals() {
    SIGNALS.into_iter().zip(&*HAS_COME).filter(|(_, it)| it.load(SeqCst)).for_each(|(signal, _)| _ = raise(signal));
}
