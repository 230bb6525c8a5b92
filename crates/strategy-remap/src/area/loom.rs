//! Workers that lease and claim one slot, in every order that the memory model allows.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread;

use super::AreaSlot;

/// Loom fails a model in which a write to `page` is not ordered with every other access to it.
#[derive(Default)]
struct SlotWithPage {
    slot: AreaSlot,
    /// The identity of the page that the slot really holds.
    page: UnsafeCell<u32>,
}

impl SlotWithPage {
    fn read_page(&self) -> u32 {
        // SAFETY: loom runs one thread at a time, and panics before an access that races.
        self.page.with(|page| unsafe { *page })
    }

    fn copy(&self) {
        self.slot.lease();
        assert_eq!(self.slot.identity.load(Relaxed), self.read_page());
        self.slot.end_lease();
    }

    /// `false`: the slot had another lease.
    fn swap(&self) -> bool {
        self.slot.lease();
        let is_claimed = self.slot.claim();
        if is_claimed {
            let next = self.slot.identity.load(Relaxed) + 1;
            // SAFETY: as in `read_page`.
            self.page.with_mut(|page| unsafe { *page = next });
            self.slot.identity.store(next, Relaxed);
            self.slot.end_claim();
        }
        self.slot.end_lease();
        is_claimed
    }
}

/// Runs `other` against a swap. It says whether it swapped too.
fn check_swap_against(other: fn(&SlotWithPage) -> bool) {
    loom::model(move || {
        let shared = Arc::new(SlotWithPage::default());
        let theirs = shared.clone();
        let worker = thread::spawn(move || other(&theirs));
        let swaps = u32::from(shared.swap()) + u32::from(worker.join().unwrap());
        assert_eq!(shared.read_page(), swaps);
        assert!(shared.swap(), "a lease or a claim is left over");
    });
}

#[test]
fn a_page_is_never_swapped_while_another_worker_copies_it() {
    check_swap_against(|shared| {
        shared.copy();
        false
    });
}

#[test]
fn two_workers_never_swap_one_page_at_once() {
    check_swap_against(SlotWithPage::swap);
}
