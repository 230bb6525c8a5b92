//! The guards of a port, which judge its frames by their IP headers.

mod allow_ip;
mod connections;
mod filter;
mod flow;
mod flow_table;
pub mod gateway;
mod link_control;
#[cfg(test)]
mod test_frames;
mod verdict;

pub(crate) use allow_ip::{ALLOW_IP, ROUTER, SourceGuard};
pub(crate) use filter::ConnectionFilter;
