//! Checked views of headers, which are read from private copies. Each offset is named once, here.

pub mod ethernet;
pub(crate) mod ip;
pub(crate) mod transport;

pub use ethernet::MacAddr;
