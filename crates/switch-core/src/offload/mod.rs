//! Checksum and segmentation offloads: holding a request against its frame, and doing it for receivers that cannot.

mod check;
mod checksum;
mod convert;
mod headers;
mod merge;
#[cfg(test)]
mod tests;

pub(crate) use check::has_plain_checksum;
pub(crate) use check::payload_on_wire;
pub use check::{may_pass_unfinished, validate_frame};
pub use convert::Converter;
pub use merge::{PlainHeaders, merge_segments, offload_within, unfinished_offload};

pub use crate::frame::offload::{Offload, Offloads};
