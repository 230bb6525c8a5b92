//! The remap strategy: a frame that has pages of a swap area to itself is delivered by exchanging
//! them for the receiver's, through `kvm-helper`. Every other frame is copied.
//!
//! An area is mapped like any other memory. That mapping always shows the guest's present pages, so
//! rings may lie in it. Touching it slows a page's next swap, though, so buffers are reached through
//! the helper's view, under a lease that keeps the page from changing hands meanwhile.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod area;
mod counters;
mod delivery;
mod mover;
mod transmit;
mod uapi;
mod view;

use vuswitch_core::PortHandle;
use vuswitch_vhost_port::{GuestMapper, InProcess};

use mover::Swapper;

/// The shortest frame that is swapped, unless a port says otherwise.
pub const DEFAULT_SWAP_FROM: u16 = 1024;

/// This process maps the guest, and bytes move by a swap of their pages.
///
/// `swap_from` is the shortest frame that reaches the port that way. Pages pass uncleared between ports that name
/// the same `tenant`.
pub fn strategy(port: &PortHandle, swap_from: u16, tenant: Option<&str>) -> Box<dyn GuestMapper> {
    Box::new(InProcess(Swapper::new(port, swap_from, tenant)))
}

pub fn is_helper_loaded() -> bool {
    view::HelperDevice::find().is_some()
}
