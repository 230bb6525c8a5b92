//! One port of a setter. Front ends and switches come and go, each without regard to the other.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vuswitch_core::{Fault, PortHandle, PortQueues, PortSettings, SwitchCore, Traffic};
use vuswitch_port_runtime::{Link, Progress, SocketProtocol, lock};
use vuswitch_vhost_port::{FeatureOffer, VhostConnection, VhostNic};

use super::backpressure::{Backpressure, BackpressureHook};
use super::copier::CountingCopier;
use super::forwarder::{SetterForwarder, SetterPortRole};
use super::shared::SetterShared;
use crate::protocol::GuestReport;

/// The poll loop that all of a setter's guests share.
#[derive(Clone)]
pub(super) struct SetterCore {
    pub switch: SwitchCore,
    pub shared: Arc<SetterShared>,
    forwarder: SetterForwarder,
}

impl SetterCore {
    pub fn start() -> io::Result<Self> {
        let forwarder = SetterForwarder::default();
        let switch = SwitchCore::new(forwarder.clone());
        switch.add_worker(None).map_err(io::Error::other)?;
        Ok(Self { switch, shared: Arc::default(), forwarder })
    }
}

pub(super) struct SetterPort {
    pub number: u32,
    pub setter: SetterCore,
    pub guest: PortHandle,
    pub uplink: PortHandle,
    pub backpressure: Arc<Backpressure>,
    /// As the last switch named it.
    pub offer: Mutex<FeatureOffer>,
    /// Held by the session that runs.
    pub session_lock: Mutex<()>,
    /// The guest's ingress and egress when the last session began.
    before: Mutex<[Traffic; 2]>,
    /// A copy of the connection that the setter was given, while that lasts.
    connection: Mutex<Option<UnixStream>>,
}

impl SetterPort {
    pub fn new(setter: &SetterCore, number: u32) -> io::Result<Arc<Self>> {
        let SetterCore { switch, shared, forwarder } = setter;
        // The guest's own port applies the MTU.
        let unlimited = PortSettings { mtu: Some(u16::MAX), ..PortSettings::default() };
        let guest = switch.add_port("guest", PortSettings::default()).map_err(io::Error::other)?;
        let uplink = switch.add_port("uplink", unlimited).map_err(io::Error::other)?;
        let backpressure = Arc::new(Backpressure::new(shared.clone()));
        let for_log = backpressure.clone();
        guest.log().divert(Arc::new(move |is_warning, text| for_log.control.log(is_warning, text)));
        // The back-pressure has said why an uplink stops.
        uplink.log().divert(Arc::new(|_, _| {}));
        lock(&forwarder.roles).extend([
            (guest.id(), SetterPortRole::Guest { backpressure: backpressure.clone(), uplink: uplink.id() }),
            (uplink.id(), SetterPortRole::Uplink { guest: guest.id() }),
        ]);
        Ok(Arc::new(Self {
            number,
            setter: setter.clone(),
            guest,
            uplink,
            backpressure,
            offer: Mutex::default(),
            session_lock: Mutex::default(),
            before: Mutex::default(),
            connection: Mutex::default(),
        }))
    }

    pub fn reset_counters(&self) {
        let report = self.guest.report();
        *lock(&self.before) = [report.ingress, report.egress];
    }

    pub fn report(&self) -> GuestReport {
        let report = self.guest.report();
        let [ingress, egress] = *lock(&self.before);
        let sinks = || report.sinks.iter().map(|(_, sink)| sink);
        GuestReport {
            state: report.state.clone().into(),
            is_leaving: false,
            connection: report.connection.map(|it| (it.age.as_secs(), it.features, it.queue_pairs as u16)),
            is_out_of_buffers: report.is_out_of_buffers,
            received: report.ingress.since(&ingress).into(),
            sent: report.egress.since(&egress).into(),
            backlog_frames: report.backlog_frames as u32,
            interrupts: sinks().chain(report.sources.iter().map(|(.., source)| source)).map(|it| it.interrupts).sum(),
            times_full: sinks().map(|sink| sink.times_full).sum(),
        }
    }

    fn connect(&self, socket: UnixStream, mut queues: PortQueues) -> VhostConnection<VhostNic<CountingCopier>> {
        queues.observe(BackpressureHook(self.backpressure.clone()));
        VhostConnection::new(
            socket,
            VhostNic::new(queues, *lock(&self.offer), CountingCopier(self.backpressure.clone())),
        )
    }

    /// Takes on a connection. The result serves it to its end, and says what the front end did wrong.
    pub fn accept(self: &Arc<Self>, socket: UnixStream) -> io::Result<impl FnOnce() -> Result<(), Fault> + use<>> {
        *lock(&self.connection) = Some(socket.try_clone()?);
        let port = self.clone();
        let queues = self.guest.connect();
        Ok(move || {
            let outcome = serve(port.connect(socket, queues));
            *lock(&port.connection) = None;
            outcome
        })
    }

    /// Makes the connection that was given end, as if its front end had hung up.
    pub fn disconnect(&self) {
        if let Some(socket) = &*lock(&self.connection) {
            let _ = socket.shutdown(Shutdown::Read);
        }
    }

    /// Whether the connection that was given is ending, or has ended.
    pub fn is_leaving(&self) -> bool {
        let has_hung_up = |socket| poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default()));
        lock(&self.connection).as_ref().is_none_or(|socket| has_hung_up(socket) == Ok(1))
    }
}

fn serve(mut connection: VhostConnection<VhostNic<CountingCopier>>) -> Result<(), Fault> {
    while connection.advance()? == Progress::Open {
        // After a signal there is nothing to read, and the loop waits again.
        let _ = poll(&mut [PollFd::new(&connection, PollFlags::IN)], None);
    }
    Ok(())
}

impl Drop for SetterPort {
    fn drop(&mut self) {
        lock(&self.setter.forwarder.roles).retain(|&port, _| port != self.guest.id() && port != self.uplink.id());
    }
}

/// Serves the front ends that come to a socket of the setter's own.
pub(super) struct ExternalSetterProtocol(pub Arc<SetterPort>);

impl SocketProtocol for ExternalSetterProtocol {
    fn attach(&mut self, connection: UnixStream, queues: PortQueues) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(self.0.connect(connection, queues)))
    }
}
