//! What a switch says of itself. These are also the control protocol's rows, so other programs rely on every name.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use vuswitch_core::PortState;

/// A port, with its counters since it was added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortRow {
    /// Its name.
    pub name: String,
    /// What its spec starts with.
    pub socket: String,
    /// The keys that were given.
    pub settings: BTreeMap<String, String>,
    /// `waiting`, `connected`, `up` or `faulted`.
    pub state: String,
    /// Why it is faulted, or why its device is not open.
    pub fault: Option<String>,
    /// The value of its `link` key. The first release did not send it.
    #[serde(default)]
    pub link: String,
    /// `None` for the default one.
    pub network: Option<String>,
    /// For a port that is not a vhost-user one, its kind.
    pub strategy: String,
    /// Of an xdp port: `zero-copy` or `copy`.
    pub mode: Option<String>,
    /// The workers that read its queues.
    pub workers: Vec<u16>,
    /// Frames taken from it.
    pub rx_frames: u64,
    /// Bytes taken from it.
    pub rx_bytes: u64,
    /// Frames delivered to it.
    pub tx_frames: u64,
    /// Bytes delivered to it.
    pub tx_bytes: u64,
    /// Of `rx_frames`, those that direct receive has moved.
    pub direct_frames: u64,
    /// Frames that wait for its buffers.
    pub backlog_frames: usize,
    /// Frames that its `delay` or `receive-rate` holds back. The first release did not send it.
    #[serde(default)]
    pub delayed_frames: usize,
    /// Dropped frames, by reason.
    pub drops: BTreeMap<String, u64>,
    /// Frames that remap delivered to it by a swap, by path.
    pub swapped: BTreeMap<String, u64>,
    /// Frames that remap had to copy to it, by reason.
    pub copied: BTreeMap<String, u64>,
    /// Whatever its strategy, its device and its features count, apart from drops. The first release did not send it.
    #[serde(default)]
    pub stats: Vec<StatRow>,
    /// Of a `nat` port: the forwards that listen. The first release did not send it.
    #[serde(default)]
    pub forwards: Vec<ForwardRow>,
    /// What is connected to it. The first release did not send it.
    #[serde(default)]
    pub guest: Option<GuestRow>,
}

/// What is connected to a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GuestRow {
    /// Up to 8 of the MAC addresses that are learned at the port.
    pub addresses: Vec<String>,
    /// The one that the switch applies. A port without frames has none.
    pub mtu: Option<usize>,
    /// The virtio features that its driver has chosen.
    pub features: Vec<String>,
    /// Those that run.
    pub queue_pairs: usize,
    /// How long it has been connected.
    pub connected_seconds: u64,
}

/// A port of the host that leads to a guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ForwardRow {
    /// `tcp` or `udp`.
    pub protocol: String,
    /// Where it listens.
    pub host_address: IpAddr,
    /// The one that the host has chosen, if the key says 0.
    pub host_port: u16,
    /// An address, or a port's name.
    pub guest: String,
    /// Where it leads.
    pub guest_port: u16,
}

/// An address that a gateway has leased.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LeaseRow {
    /// The name of the `nat` port.
    pub gateway: String,
    /// The name of the guest's port.
    pub port: String,
    /// In lower case, with colons.
    pub mac: String,
    /// The leased one, and then those of IPv6 that the guest has chosen.
    pub addresses: Vec<IpAddr>,
    /// The host name that the guest has given.
    pub name: Option<String>,
    /// In seconds since 1970.
    pub expires: u64,
}

/// A counter of a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StatRow {
    /// What it counts.
    pub name: String,
    /// What tells it from the port's other counters of that name.
    pub labels: BTreeMap<String, String>,
    /// The count, which is never zero.
    pub value: u64,
}

/// An address in the table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AddressRow {
    /// In lower case, with colons.
    pub mac: String,
    /// `None` for the default one.
    pub network: Option<String>,
    /// 0 for none.
    pub vlan: u16,
    /// The name of the port that it is behind.
    pub port: String,
    /// The seconds since it was last seen.
    pub age: u32,
}

/// A worker, with how it has spent its life.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerRow {
    /// Its number.
    pub worker: u16,
    /// Where it ran last.
    pub cpu: usize,
    /// The time in which it moved frames.
    pub busy_seconds: f64,
    /// The time in which it polled queues that were empty.
    pub polling_seconds: f64,
    /// The rest of its time.
    pub asleep_seconds: f64,
    /// The queues that it reads.
    pub queues: Vec<QueueRow>,
}

/// A queue pair: the transmit queue that a worker reads, and the receive queue beside it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueRow {
    /// Its port's name.
    pub port: String,
    /// The pair's number.
    pub queue: u16,
    /// How the worker learns of its frames: `polling`, `kicks` or `throttled`.
    pub mode: String,
    /// Frames taken from it.
    pub frames: u64,
    /// Bytes taken from it.
    pub bytes: u64,
    /// The mean number of frames in a batch.
    pub batch_size: f64,
    /// Kicks from the guest.
    pub kicks: u64,
    /// Interrupts to the guest.
    pub interrupts: u64,
    /// Turns that were interrupted to serve queues with few frames.
    pub turns_cut_short: u64,
    /// Batches that found the receive ring full.
    pub times_full: u64,
}

/// Something that is wrong with a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// The port's name.
    pub port: String,
    /// For programs: the problem's name.
    pub problem: String,
    /// For people: the cause and the remedy.
    pub message: String,
}

impl Finding {
    /// Whether it only says that the port's VM is off.
    pub fn is_vm_off(&self) -> bool {
        self.problem == NOBODY_CONNECTED
    }
}

pub const NOBODY_CONNECTED: &str = "nobody_connected";

/// A state's name, and a fault's cause.
pub fn describe_state(state: PortState) -> (&'static str, Option<String>) {
    match state {
        PortState::Waiting => ("waiting", None),
        PortState::Connected => ("connected", None),
        PortState::Up => ("up", None),
        PortState::Faulted(cause) => ("faulted", Some(cause)),
    }
}
