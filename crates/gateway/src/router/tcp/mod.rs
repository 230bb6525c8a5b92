//! TCP: each connection of a guest ends in smoltcp, and its bytes go on through a socket of the host.

mod buffers;
mod connection;
pub mod flow;
mod send_window;
pub mod stack;
