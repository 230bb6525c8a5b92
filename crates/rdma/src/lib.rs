//! The RDMA engine: it carries out the work requests of reliable connections between guests of one switch.
//!
//! A guest's soft RoCE driver keeps the control path, and its agent tells the engine of regions and queues. No guest is
//! trusted: each request is copied, and checked whole before any byte moves.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod adapter;
mod engine;
mod queues;
mod regions;
mod saved;
mod transfer;

pub use adapter::Adapter;
pub use engine::{Engine, Siblings};
pub use saved::SavedEngine;
