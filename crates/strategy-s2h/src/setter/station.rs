//! One port of a setter. Front ends and switches come and go, each without regard to the other.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vuswitch_core::{Fault, PortHandle, PortQueues, PortSettings, SwitchCore, Traffic};
use vuswitch_port_runtime::{InheritedFds, Link, Progress, SocketProtocol};
use vuswitch_vhost_port::{FeatureOffer, VhostConnection};

use super::Setter;
use super::copier::CountingCopier;
use super::gate::{Gate, Gatekeeper};
use super::wire::{Board, Role};
use crate::lock;
use crate::protocol::Report;

pub(super) struct Station {
    pub number: u32,
    pub switch: SwitchCore,
    pub guest: PortHandle,
    pub uplink: PortHandle,
    pub gate: Arc<Gate>,
    pub board: Arc<Board>,
    /// As the last switch named it.
    pub offer: Mutex<FeatureOffer>,
    /// Held by the session that runs.
    pub turn: Mutex<()>,
    /// The guest's frames received and sent when the last session began.
    before: Mutex<[Traffic; 2]>,
    /// A copy of the connection that the setter was handed, while that lasts.
    handed: Mutex<Option<UnixStream>>,
}

impl Station {
    pub fn new(Setter { switch, board }: &Setter, number: u32) -> io::Result<Arc<Self>> {
        // The guest's own port applies the MTU.
        let unlimited = PortSettings { mtu: Some(u16::MAX), ..PortSettings::default() };
        let guest = switch.add_port("guest", PortSettings::default()).map_err(io::Error::other)?;
        let uplink = switch.add_port("uplink", unlimited).map_err(io::Error::other)?;
        let gate = Arc::new(Gate::new(board.clone()));
        let for_log = gate.clone();
        guest.log().divert(Arc::new(move |is_warning, text| for_log.line.log(is_warning, text)));
        // The gate has said why an uplink stops.
        uplink.log().divert(Arc::new(|_, _| {}));
        lock(&board.roles).extend([
            (guest.id(), Role::Guest { gate: gate.clone(), uplink: uplink.id() }),
            (uplink.id(), Role::Uplink { guest: guest.id() }),
        ]);
        let (offer, turn, before, handed) = Default::default();
        Ok(Arc::new(Self {
            number,
            switch: switch.clone(),
            guest,
            uplink,
            gate,
            board: board.clone(),
            offer,
            turn,
            before,
            handed,
        }))
    }

    pub fn count_afresh(&self) {
        let report = self.guest.report();
        *lock(&self.before) = [report.ingress, report.egress];
    }

    pub fn report(&self) -> Report {
        let (report, [received, sent]) = (self.guest.report(), *lock(&self.before));
        let sinks = || report.sinks.iter().map(|(_, sink)| sink);
        Report {
            state: report.state.clone().into(),
            is_leaving: false,
            is_out_of_buffers: report.is_out_of_buffers,
            received: report.ingress.since(&received).into(),
            sent: report.egress.since(&sent).into(),
            backlog_frames: report.backlog_frames as u32,
            interrupts: sinks().chain(report.sources.iter().map(|(.., source)| source)).map(|it| it.interrupts).sum(),
            times_full: sinks().map(|sink| sink.times_full).sum(),
        }
    }

    fn connect(&self, socket: UnixStream, mut queues: PortQueues) -> VhostConnection<CountingCopier> {
        queues.observe(Gatekeeper(self.gate.clone()));
        VhostConnection::new(socket, queues, *lock(&self.offer), CountingCopier(self.gate.clone()))
    }

    /// Takes on a connection. The result serves it to its end, and says what the front end did wrong.
    pub fn hand(self: &Arc<Self>, socket: UnixStream) -> io::Result<impl FnOnce() -> Result<(), Fault> + use<>> {
        *lock(&self.handed) = Some(socket.try_clone()?);
        let (station, queues) = (self.clone(), self.guest.connect());
        Ok(move || {
            let outcome = serve(station.connect(socket, queues));
            *lock(&station.handed) = None;
            outcome
        })
    }

    /// Makes the connection that was handed end, as if its front end had hung up.
    pub fn dismiss(&self) {
        lock(&self.handed).iter().for_each(|socket| drop(socket.shutdown(Shutdown::Read)));
    }

    /// Whether the connection that was handed is ending, or has ended.
    pub fn is_leaving(&self) -> bool {
        let has_hung_up = |socket| poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default()));
        lock(&self.handed).as_ref().is_none_or(|socket| has_hung_up(socket) == Ok(1))
    }
}

fn serve(mut connection: VhostConnection<CountingCopier>) -> Result<(), Fault> {
    while connection.advance()? == Progress::Open {
        // After a signal there is nothing to read, and the loop waits again.
        let _ = poll(&mut [PollFd::new(&connection, PollFlags::IN)], None);
    }
    Ok(())
}

impl Drop for Station {
    fn drop(&mut self) {
        lock(&self.board.roles).retain(|&port, _| port != self.guest.id() && port != self.uplink.id());
    }
}

/// Serves the front ends that come to a socket of the setter's own.
pub(super) struct Host(pub Arc<Station>);

impl SocketProtocol for Host {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(self.0.connect(connection, queues)))
    }

    /// A setter is never upgraded.
    fn resume(&mut self, _: serde_json::Value, _: &mut InheritedFds, _: PortQueues) -> io::Result<Box<dyn Link>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
