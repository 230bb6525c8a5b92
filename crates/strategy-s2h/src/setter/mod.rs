//! The setter's side: a switch whose ports come in pairs, a guest's and its uplink.

mod copier;
mod gate;
mod homes;
mod line;
mod routes;
mod session;
mod station;
mod wire;

use std::io;
use std::sync::Arc;

use vuswitch_core::SwitchCore;

pub use homes::{Embedded, run_child, run_external};
use wire::{Board, Wire};

/// The poll loop that all of a setter's guests share.
#[derive(Clone)]
struct Setter {
    switch: SwitchCore,
    board: Arc<Board>,
}

impl Setter {
    fn start() -> io::Result<Self> {
        let board = Arc::new(Board::default());
        let switch = SwitchCore::new(Wire(board.clone()));
        switch.add_worker(None).map_err(io::Error::other)?;
        Ok(Self { switch, board })
    }
}
