//! Stands in for `words.rs` under loom: each array of a ring is made of loom's atomics, found by its guest address.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(crate) use loom::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use crate::{GuestMemory, RingError};

// Loom runs all the threads of a model on the test's own thread, so they share these.
thread_local! {
    static ARRAYS: RefCell<BTreeMap<u64, Box<dyn Any>>> = RefCell::default();
    static HAS_FENCES: Cell<bool> = const { Cell::new(true) };
}

/// Call at the start of each execution. Leaving out the device's fences shows that a model can fail.
pub(super) fn reset(has_fences: bool) {
    ARRAYS.take();
    HAS_FENCES.set(has_fences);
}

pub(super) fn has_fences() -> bool {
    HAS_FENCES.get()
}

pub(crate) fn fence(order: Ordering) {
    if has_fences() {
        loom::sync::atomic::fence(order);
    }
}

pub(crate) struct Words<T>(Arc<[T]>);

impl<T: Default + 'static> Words<T> {
    pub fn new(_: &Arc<GuestMemory>, address: u64, count: usize) -> Result<Self, RingError> {
        let zeroes = || Box::new((0..count).map(|_| T::default()).collect::<Arc<[T]>>()) as Box<dyn Any>;
        let words = ARRAYS
            .with_borrow_mut(|arrays| arrays.entry(address).or_insert_with(zeroes).downcast_ref::<Arc<[T]>>().cloned());
        words.filter(|words| words.len() == count).map(Self).ok_or(RingError::BadRingAddress(address))
    }
}

impl<T> Deref for Words<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}
