//! One turn of a guest's end: its handshake, its bytes in both directions, and its end.

mod context;
mod receive;
mod send;
mod signals;

pub use context::{StreamFailure, StreamTurn, TurnTools};
pub use signals::StreamFate;
