//! The messages between a switch and a setter. Other programs rely on them.
//! `docs/internals/setter-protocol.md` describes them.

mod convert;
mod socket;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) use convert::warning;
pub use socket::{DescriptorPolicy, ProtocolError, ProtocolReader, send};

pub const VERSION: u32 = 1;
const LONGEST_TEXT: usize = 1000;
/// No honest count gets there, and sums of such counts cannot overflow.
pub(crate) const LARGEST_COUNT: u64 = 1 << 59;

/// The first message in each direction, in every version.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
}

/// From a daemon to its child. It comes with a session's socket and a guest's connection.
#[derive(Serialize, Deserialize)]
pub struct Serve {
    pub number: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToSetter {
    /// Comes with the channel's descriptors.
    Welcome {
        offer: Offer,
        settings: Settings,
    },
    /// Answered with a report.
    Configure {
        settings: Settings,
    },
    /// Answered with a report.
    Query,
    Synced,
    /// The switch ends the session. Answered with `Closed`.
    Bye,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToSwitch {
    Presence {
        presence: PresenceName,
    },
    /// Answered with `Synced`, once earlier messages are in force and earlier frames are forwarded.
    Sync {
        mtu: Option<u16>,
    },
    Report {
        report: GuestReport,
    },
    Log {
        is_warning: bool,
        text: String,
    },
    /// The last message. `cause` is what the front end did wrong.
    Closed {
        report: GuestReport,
        cause: Option<String>,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Offer {
    /// Virtio feature bits.
    pub withheld: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Settings {
    pub mtu: Option<u16>,
    pub priority: PriorityName,
    pub send_rate: Option<SendRate>,
}

/// The guest's side of a port, since the session began.
#[derive(Clone, Serialize, Deserialize)]
pub struct GuestReport {
    pub state: StateName,
    /// The front end has hung up, and the setter is still busy with its last messages.
    pub is_leaving: bool,
    pub received: Counts,
    pub sent: Counts,
    pub backlog_frames: u32,
    /// Over the guest's running queues.
    #[serde(default)]
    pub interrupts: u64,
    #[serde(default)]
    pub times_full: u64,
    #[serde(default)]
    pub is_out_of_buffers: bool,
    /// While a front end is connected: its seconds, its features and its queue pairs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connection: Option<(u64, u64, u16)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counts {
    pub frames: u64,
    pub bytes: u64,
    pub drops: BTreeMap<String, u64>,
}

/// The other side's text as one short line, which cannot steer a terminal.
pub fn plain(text: &str) -> String {
    text.chars().take(LONGEST_TEXT).map(|it| if it == ' ' || it.is_ascii_graphic() { it } else { '?' }).collect()
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PresenceName {
    Absent,
    Sending,
    Receiving,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PriorityName {
    High,
    Normal,
    Low,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SendRate {
    BitsPerSecond(u64),
    FramesPerSecond(u64),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StateName {
    Waiting,
    Connected,
    Up,
    Faulted(String),
}
