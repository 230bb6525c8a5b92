//! Descriptors that stay open across an upgrade's `exec`, and are named by number in the saved state.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SavedFd(RawFd);

/// Lists the descriptors to keep. Their owners must live until the `exec`.
#[derive(Default)]
pub struct FdExporter(pub Vec<RawFd>);

impl FdExporter {
    pub fn keep(&mut self, fd: impl AsFd) -> SavedFd {
        self.0.push(fd.as_fd().as_raw_fd());
        SavedFd(fd.as_fd().as_raw_fd())
    }
}

/// The descriptors that were kept. Those that nobody claims close with it.
pub struct InheritedFds(pub BTreeMap<RawFd, OwnedFd>);

impl InheritedFds {
    pub fn claim(&mut self, SavedFd(number): SavedFd) -> io::Result<OwnedFd> {
        self.0.remove(&number).ok_or_else(|| io::Error::other(format!("descriptor {number} was not handed over")))
    }

    pub fn claim_all(&mut self, saved: impl IntoIterator<Item = SavedFd>) -> io::Result<Vec<OwnedFd>> {
        saved.into_iter().map(|fd| self.claim(fd)).collect()
    }
}
