//! Waiting for conditions.

use std::thread;
use std::time::{Duration, Instant};

/// How long a wait lasts before it fails. It is generous, because the machine may be loaded.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Waits until `holds` returns true, and panics naming `what` after [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    eventually_some(what, || holds().then_some(()));
}

/// Waits until `look` finds something, and panics naming `what` after [`PATIENCE`].
#[track_caller]
pub fn eventually_some<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, what, look)
}

/// Waits until `look` finds something, and panics naming `what` after `limit`.
#[track_caller]
pub fn within<T>(limit: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_micros(50);
    loop {
        // Read first, so that a stall of this process still leaves one more look.
        let late = start.elapsed() > limit;
        if let Some(found) = look() {
            return found;
        }
        assert!(!late, "waited {limit:?} in vain for this: {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(20));
    }
}
