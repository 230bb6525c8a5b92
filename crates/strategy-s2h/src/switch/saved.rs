//! A session, as one version of the switch hands it to the next. The setter notices nothing but a pause.
//! Later versions must read this form.

use serde::{Deserialize, Serialize};
use vuswitch_port_runtime::SavedFd;

use crate::protocol::Counts;

#[derive(Serialize, Deserialize)]
pub(super) struct SavedLink {
    pub socket: SavedFd,
    /// The part of a message that has come so far.
    pub bytes: Vec<u8>,
    pub channel: [SavedFd; 4],
    pub last_ticket: u32,
    pub is_sending: bool,
    pub is_receiving: bool,
    pub mtu: Option<u16>,
    pub books: SavedBooks,
    pub seat: Option<SavedSeat>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedBooks {
    /// Received and sent, before the session.
    pub before: [Counts; 2],
    /// Received and sent, by the setter's last word.
    pub reported: [Counts; 2],
    pub abandoned: Counts,
    pub unanswered: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedSeat {
    pub pid: i32,
    pub socket: SavedFd,
    pub number: u32,
    pub next_number: u32,
    pub epoch: Option<u32>,
}
