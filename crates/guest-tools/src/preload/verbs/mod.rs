//! Wraps libibverbs. Soft RoCE keeps the control path, and a reliable connection's requests go to the switch's engine.
//!
//! A queue pair is announced when it is made. As it becomes ready to receive, it takes the engine if its peer has been
//! announced too, and otherwise leaves for soft RoCE with the receives that it has.

mod completions;
mod context;
mod devices;
mod pairs;
mod queues;
mod regions;
mod types;
