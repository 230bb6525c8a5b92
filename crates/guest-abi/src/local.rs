//! What programs ask of their guest's agent. Each message is one packet of JSON, with any descriptors.

use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

use crate::agent::{LaneProtocol, PortAbilities};
use crate::verbs::VerbsRequest;

/// An abstract name, so that programs in other network namespaces do not find it.
pub const AGENT_SOCKET: &str = "vuswitch-guest/1";
/// Nanoseconds, for the library.
pub const SPIN_VARIABLE: &str = "VUSWITCH_GUEST_SPIN";
/// The agent tells a listener of a lane by connecting to it from here.
pub const MARKER_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 118, 117, 1);
/// At the start of a lane's [`GUEST_AREA`](crate::lane::GUEST_AREA), so many bytes say why it has gone plain.
pub const PLAIN_REASON_LEN: usize = 64;
pub const LONGEST_PACKET: usize = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProgramRequest {
    /// Answered by `Lane` with the lane's memory, and a vsock that is connecting.
    Connect {
        protocol: LaneProtocol,
        to: SocketAddrV4,
    },
    /// With a listener. `is_proven`: its program is known to accept through the library.
    Listen {
        is_proven: bool,
    },
    Withdraw,
    /// With a connection from the marker's address. Answered like `Connect`.
    Claim,
    /// With a lane's vsock, which the program has inherited. Answered by `Lane` with the memory.
    Adopt,
    /// Tells `status` of something that stays with the guest's kernel.
    Note {
        what: String,
        path: String,
        reason: String,
    },
    /// Answered by `Status`, and then by a `Row` for each connection.
    Status,
    /// With an RDMA device's context. Answered by `Abilities`. `Verbs` requests follow on the same connection.
    OpenEngine,
    /// With the eventfd of a completion queue that has a channel. The answer has a new queue's memory.
    Verbs(VerbsRequest),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentReply {
    Done,
    Declined { reason: String },
    Lane(LaneEnds),
    Abilities(PortAbilities),
    Status(Result<PortAbilities, String>),
    Row(StatusRow),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LaneEnds {
    pub protocol: LaneProtocol,
    pub local: SocketAddrV4,
    pub peer: SocketAddrV4,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatusRow {
    pub pid: i32,
    pub program: String,
    pub connection: String,
    /// `lane`, `vsock`, `nic`, `engine` or `rxe`.
    pub path: String,
    pub reason: String,
}
