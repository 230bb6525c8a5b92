//! Tells the switch of connections and refusals, no more often than it can take.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use vuswitch_core::Tick;

use super::guest::GuestAccount;
use super::host::HostIo;
use crate::protocol::{FlowOutcome, FlowRecord, FromGateway};
use crate::refusal::Refusal;

const SPACING: Duration = Duration::from_millis(100);

/// A connection, as far as it has come.
#[derive(Clone)]
pub struct FlowSummary {
    pub protocol: &'static str,
    pub is_forwarded: bool,
    pub guest: SocketAddr,
    pub remote: SocketAddr,
    pub name: Option<Rc<str>>,
    pub started: Tick,
    pub sent: u64,
    pub received: u64,
}

impl FlowSummary {
    pub fn new(protocol: &'static str, guest: SocketAddr, remote: SocketAddr, now: Tick) -> Self {
        Self { protocol, is_forwarded: false, guest, remote, name: None, started: now, sent: 0, received: 0 }
    }
}

#[derive(Default)]
struct RefusalTally {
    count: u64,
    latest: String,
}

#[derive(Default)]
pub struct Journal {
    pub has_flow_log: bool,
    /// By the guest's port.
    refusals: BTreeMap<(Option<Rc<str>>, Refusal), RefusalTally>,
    connections: u64,
    unlogged: u64,
    next_report: Tick,
}

impl Journal {
    pub fn count_connection(&mut self) {
        self.connections += 1;
    }

    pub fn count_refusal(&mut self, guest: Option<&GuestAccount>, reason: Refusal, subject: String) {
        let RefusalTally { count, latest } =
            self.refusals.entry((guest.map(|guest| guest.port.clone()), reason)).or_default();
        *count += 1;
        *latest = subject;
    }

    pub fn log(
        &mut self,
        host: &mut dyn HostIo,
        guest: &GuestAccount,
        flow: &FlowSummary,
        end: Result<FlowOutcome, Refusal>,
        now: Tick,
    ) {
        if let Err(reason) = end {
            let subject = match &flow.name {
                Some(name) if flow.protocol == "dns" => name.to_string(),
                _ if flow.protocol == "icmp" => flow.remote.ip().to_string(),
                _ => format!("{}:{}", flow.protocol, flow.remote),
            };
            self.count_refusal(Some(guest), reason, subject);
        }
        if !self.has_flow_log {
            return;
        }
        let record = FlowRecord {
            port: guest.port.to_string(),
            protocol: flow.protocol.to_owned(),
            is_forwarded: flow.is_forwarded,
            guest: flow.guest,
            name: flow.name.as_deref().map(str::to_owned),
            address: flow.remote,
            bytes_sent: flow.sent,
            bytes_received: flow.received,
            seconds: (now - flow.started).as_millis() as f64 / 1e3,
            outcome: end.unwrap_or(FlowOutcome::Refused),
            reason: end.err(),
        };
        let is_logged = (end.is_ok() || guest.logged_refusals.spend(now)) && host.tell(FromGateway::Flow(record));
        self.unlogged += u64::from(!is_logged);
    }

    /// Sends the counts if it is time, and says when it next is.
    pub fn report(&mut self, host: &mut dyn HostIo, now: Tick) -> Tick {
        if self.refusals.is_empty() && self.connections + self.unlogged == 0 {
            return Tick::NEVER;
        }
        if now < self.next_report {
            return self.next_report;
        }
        for ((port, reason), RefusalTally { count, latest }) in std::mem::take(&mut self.refusals) {
            host.tell(FromGateway::Refused { port: port.as_deref().map(str::to_owned), reason, count, latest });
        }
        let [connections, unlogged] = [&mut self.connections, &mut self.unlogged].map(std::mem::take);
        host.tell(FromGateway::Counted { connections, unlogged });
        self.next_report = now + SPACING;
        Tick::NEVER
    }
}
