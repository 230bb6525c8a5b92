//! How a port is scheduled and limited.

use crate::WorkerId;

/// The MTU of a port for which neither its settings nor its front end name one.
pub const DEFAULT_MTU: u16 = 9000;

/// A port's scheduling class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    High,
    #[default]
    Normal,
    Low,
}

/// All of it can change while the port runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortSettings {
    pub mtu: Option<u16>,
    pub priority: Priority,
    pub send_rate: Option<Rate>,
    /// The worker that must read the port's queues.
    pub worker: Option<WorkerId>,
    /// A wire to or from the port cuts through, where its ends can.
    pub cuts_through: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    BitsPerSecond(u64),
    FramesPerSecond(u64),
}
