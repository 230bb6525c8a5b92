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
    #[serde(rename = "books")]
    pub counters: SavedCounters,
    #[serde(rename = "seat")]
    pub slot: Option<SavedSlot>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedCounters {
    /// Ingress and egress, before the session.
    pub before: [Counts; 2],
    /// Ingress and egress, by the setter's last report.
    pub reported: [Counts; 2],
    pub abandoned: Counts,
    pub unanswered: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedSlot {
    pub pid: i32,
    pub socket: SavedFd,
    pub number: u32,
    pub next_number: u32,
    pub epoch: Option<u32>,
}
