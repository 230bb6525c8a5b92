//! Why a gateway does not do what a guest asks.

use serde::{Deserialize, Serialize};

/// This is a stored form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    HostNotAllowed,
    DestinationNotAllowed,
    NameNotAllowed,
    ReservedAddress,
    TunnelPort,
    ConnectionQuota,
    MemoryQuota,
    NoFreeAddress,
    PingNotPermitted,
    NoNameServer,
    ForwardUnanswered,
}

impl Refusal {
    /// Its name, what was refused, and the remedy.
    pub(crate) fn describe(self) -> [&'static str; 3] {
        match self {
            Self::HostNotAllowed => {
                ["host_not_allowed", "connections to the host", "if they are wanted, list their ports in allow-host="]
            }
            Self::DestinationNotAllowed => [
                "destination_not_allowed",
                "connections to destinations that are not listed",
                "if they are wanted, add them to allow-to=",
            ],
            Self::NameNotAllowed => [
                "name_not_allowed",
                "queries for names that are not listed",
                "if they are wanted, add them to allow-to=",
            ],
            Self::ReservedAddress => [
                "reserved_address",
                "connections to link-local, metadata or other reserved addresses",
                "a link-local or metadata address is reached only if allow-to= names it",
            ],
            Self::TunnelPort => [
                "tunnel_port",
                "datagrams for the port of the switch's tunnels, whose far ends would take them for its own",
                "give the guest's tunnel another port, or name that address and port in allow-to=",
            ],
            Self::ConnectionQuota => [
                "connection_quota",
                "connections beyond the guest's quota",
                "have the guest open fewer, or raise the switch's `ulimit -n`",
            ],
            Self::MemoryQuota => [
                "memory_quota",
                "connections or packets beyond the guest's quota of memory",
                "have the guest close connections that are stalled",
            ],
            Self::NoFreeAddress => [
                "no_free_address",
                "requests for a lease, because its pool or the port's share of it is used up",
                "use a larger subnet=, or remove the ports of guests that are gone",
            ],
            Self::PingNotPermitted => [
                "ping_not_permitted",
                "pings, because the host does not let it send any",
                "widen the sysctl net.ipv4.ping_group_range to the switch's group, or to 65534 if the switch is root",
            ],
            Self::NoNameServer => [
                "no_name_server",
                "queries, because none of the host's name servers answered",
                "check the host's /etc/resolv.conf",
            ],
            Self::ForwardUnanswered => [
                "forward_unanswered",
                "forwarded connections, because no guest answers at their address",
                "start the guest and let it take a lease, or mend forward=",
            ],
        }
    }
}
