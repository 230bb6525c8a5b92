//! `vuswitch` with a fourth strategy: `fourth-strategy run --strategy staged --port a.sock --port b.sock`.
//!
//! It gathers a batch's bytes in a private buffer and then scatters them, as the driver of a copy engine would that
//! can reach one guest at a time. That is slower than the copy strategy; it is here to show the seam.

use std::process::ExitCode;

use vuswitch::{Strategy, Transfer};

#[derive(Default)]
struct Staged {
    stage: Vec<u8>,
}

impl Strategy for Staged {
    fn deliver(&mut self, transfers: &[Transfer<'_>]) {
        let total = transfers.iter().map(|transfer| transfer.source().len()).sum();
        self.stage.resize(self.stage.len().max(total), 0);

        let mut rest = &mut self.stage[..];
        for source in transfers.iter().map(Transfer::source) {
            let place = rest.split_off_mut(..source.len()).expect("the stage holds them all");
            // SAFETY: the source is mapped during this call, and `place` is private memory of the same length.
            unsafe { place.as_mut_ptr().copy_from_nonoverlapping(source.cast(), place.len()) };
        }

        let mut rest = &self.stage[..];
        for destination in transfers.iter().map(Transfer::destination) {
            let place = rest.split_off(..destination.len()).expect("the stage holds them all");
            // SAFETY: the destination is mapped during this call, and `place` is private memory of the same length.
            unsafe { place.as_ptr().copy_to_nonoverlapping(destination.cast(), place.len()) };
        }
    }
}

fn main() -> ExitCode {
    vuswitch::run_command_line_with("staged", Staged::default)
}
