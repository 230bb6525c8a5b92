//! What the switch and `vuswitch-guest` agree on. A guest keeps its tools through the switch's upgrades, so all of
//! this is a stored form, and any other change than a new field with a default takes a new [`VERSION`].
//!
//! This crate is internal to vuswitch and makes no promise of stability.

pub mod agent;
pub mod lane;
pub mod local;
pub mod rings;
pub mod verbs;

use std::ops::Deref;

pub const VERSION: u32 = 1;
pub const PAGE: usize = 4096;

/// Pinned memory: each run of adjacent pages, as the number of its first and their count.
pub type PageRuns = Vec<[u64; 2]>;

/// Keeps what one side writes off the cache lines of the other.
#[derive(Default)]
#[repr(C, align(64))]
pub struct CacheLine<T>(pub T);

impl<T> Deref for CacheLine<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}
