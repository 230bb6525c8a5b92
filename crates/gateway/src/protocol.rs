//! What a switch and its gateway's child say to each other.
//!
//! A child runs on through an upgrade, so these are stored forms, and a child ignores a message that it does not know.
//! Each message is JSON, behind its length as four little-endian bytes. Frames travel on a setter's channel. Those for
//! the child end with the name of their sender's port, a byte that is 1 for an uplink, and the name's length.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vuswitch_port_runtime::{MessageReader, Received};

use crate::lease::Lease;
use crate::refusal::Refusal;

const LENGTH: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToGateway {
    /// The first message, with the descriptors of the channel.
    Start {
        setup: RouterSetup,
        leases: Vec<Lease>,
    },
    /// It also ends the forwards that it does not list, and is answered by `Configured`.
    Configure {
        serial: u64,
        setup: RouterSetup,
    },
    /// With the socket of that forward.
    Listen {
        forward: String,
    },
    /// With a socket for the [lanes](crate::lane_protocol) of a vsock port.
    Lanes {
        port: String,
        address: Ipv4Addr,
    },
    Resolver(ResolverFiles),
    /// The leases up to this one are stored.
    Stored {
        serial: u64,
    },
    /// These ports have been removed.
    Forget {
        ports: Vec<String>,
    },
    /// A newer binary would take over, so say `Ended` once that costs nothing.
    Retire,
    /// Reset every connection, and say `Ended`.
    Stop,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouterSetup {
    /// The keys of the port.
    pub keys: BTreeMap<String, String>,
    pub mtu: Option<u16>,
    /// The ports on which the switch itself listens, each with whether it is one of UDP.
    pub own_listeners: Vec<(bool, u16)>,
    /// The UDP ports of the switch's tunnels, whose far ends trust whatever comes from this host.
    pub tunnel_ports: Vec<u16>,
    /// The only IPv4 address that a port's guard lets it use, by the port's name.
    pub guarded_addresses: BTreeMap<String, Ipv4Addr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResolverFiles {
    pub servers: Vec<SocketAddr>,
    /// By their names in lower case. `None`: they are as before.
    pub hosts: Option<BTreeMap<String, Vec<IpAddr>>>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromGateway {
    /// It is confined, but for the mechanisms that the kernel lacks.
    Ready {
        gaps: Vec<String>,
    },
    Failed {
        cause: String,
    },
    Configured {
        serial: u64,
    },
    /// Answered by `Stored`.
    Lease {
        serial: u64,
        lease: Lease,
    },
    /// Answered by `Resolver`.
    ReadResolver,
    Flow(FlowRecord),
    /// `latest` says what was asked for.
    Refused {
        port: Option<String>,
        reason: Refusal,
        count: u64,
        latest: String,
    },
    /// Since the last such message.
    Counted {
        connections: u64,
        unlogged: u64,
    },
    Ended,
}

/// A line of the flow log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowRecord {
    pub port: String,
    /// `tcp`, `udp`, `icmp` or `dns`.
    pub protocol: String,
    pub is_forwarded: bool,
    pub guest: SocketAddr,
    pub name: Option<String>,
    /// The far end.
    pub address: SocketAddr,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub seconds: f64,
    pub outcome: FlowOutcome,
    pub reason: Option<Refusal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FlowOutcome {
    Closed,
    Reset,
    /// The host could not connect.
    Failed,
    Refused,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = serde_json::to_vec(message).expect("messages have only text for keys");
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// The inner error is that of a message which is whole, but not understood.
pub fn receive<M: DeserializeOwned>(
    reader: &mut MessageReader,
    longest: usize,
) -> io::Result<Received<serde_json::Result<M>>> {
    let length_of = |start: &[u8]| match start.first_chunk().map(|&length| u32::from_le_bytes(length) as usize) {
        Some(length) if length > longest => Err(io::Error::other("a message is too long")),
        length => Ok(LENGTH + length.unwrap_or(0)),
    };
    Ok(match reader.receive(length_of)? {
        Received::Message(bytes) => Received::Message(serde_json::from_slice(&bytes[LENGTH..])),
        Received::NothingYet => Received::NothingYet,
        Received::Closed => Received::Closed,
    })
}

/// What follows a frame from this port.
pub fn trailer(port: &str, is_uplink: bool) -> Vec<u8> {
    [port.as_bytes(), &[is_uplink.into(), port.len() as u8]].concat()
}

/// A frame, its sender's port, and whether that is an uplink.
pub fn split_trailer(record: &[u8]) -> Option<(&[u8], &str, bool)> {
    let (rest, &[is_uplink, len]) = record.split_last_chunk()?;
    let (frame, port) = rest.split_at(rest.len().checked_sub(len.into())?);
    Some((frame, str::from_utf8(port).ok().filter(|port| !port.is_empty())?, is_uplink != 0))
}
