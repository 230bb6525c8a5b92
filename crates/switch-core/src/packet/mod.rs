//! Checked views of headers, which are read from private copies. Each offset is named once, here.

pub mod ethernet;
pub(crate) mod ip;
pub mod summary;
#[cfg(test)]
mod tests;
pub mod transport;

pub use ethernet::MacAddr;
