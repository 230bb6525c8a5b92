//! The port's side of its gateway, which lends it the host's sockets for lanes.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll;
use vuswitch_core::{Budget, TaskProgress, Tick, eventfd};
use vuswitch_gateway::lane_protocol::{LaneAnswer, LaneRequest, LaneSocket};
use vuswitch_port_runtime::lock;

use crate::connection::{CALLED, EndKind, GuestEnd, GuestPhase, Readiness, StreamKind, VsockAddress, VsockConnection};
use crate::device::{GATEWAY, GatewayChannel, VsockDevice};
use crate::directory::{CallOrigin, IncomingCall};
use crate::socket::{HostSocket, HostSocketState, watch_socket};

/// A child that hangs up at once is asked no more often.
const RETRY_TIME: Duration = Duration::from_secs(1);
/// Each of its messages takes a few system calls.
const MESSAGE_COST: usize = 8 << 10;

impl VsockDevice {
    /// For the port's thread, which may make sockets.
    pub(crate) fn open_gateway(&mut self) -> io::Result<()> {
        let place = self.directory.place_of(&self.member.access).filter(|_| self.gateway.is_none());
        let Some(gateway) = place.and_then(|place| place.gateway) else { return Ok(()) };
        let socket = gateway.open_lanes(&self.member.access.port, self.options.cid.into())?;
        self.use_gateway(gateway.name().to_owned(), socket)
    }

    pub(crate) fn use_gateway(&mut self, name: String, socket: LaneSocket) -> io::Result<()> {
        watch_socket(&self.epoll, &socket.0, GATEWAY)?;
        let (unsent, loans) = (VecDeque::new(), HashMap::new());
        self.gateway = Some(GatewayChannel { name, socket, is_readable: true, unsent, loans });
        self.lacks_gateway = false;
        Ok(())
    }

    /// Nobody judges its connections any more, so they end with it.
    pub(crate) fn close_gateway(&mut self) {
        let Some(gateway) = self.gateway.take() else { return };
        // A child of the switch that has not yet called `exec` may have it too.
        let _ = epoll::delete(&self.epoll, &gateway.socket);
        gateway.loans.into_values().for_each(|id| self.reset(id));
    }

    pub(crate) fn ask_gateway(&mut self, id: u64, request: LaneRequest) {
        if let Some(gateway) = &mut self.gateway {
            gateway.loans.insert(id, id);
            gateway.unsent.push_back(request);
            self.tell_gateway();
        }
    }

    /// A failure shows at the next read.
    pub(crate) fn tell_gateway(&mut self) {
        let Some(GatewayChannel { socket, unsent, .. }) = &mut self.gateway else { return };
        while unsent.pop_front_if(|request| socket.send(request, None).is_ok()).is_some() {}
    }

    pub(crate) fn hear_gateway(&mut self, budget: Budget, now: Tick, done: &mut TaskProgress) {
        if self.lacks_gateway && self.next_gateway <= now {
            self.next_gateway = now + RETRY_TIME;
            *lock(&self.errands.needs_gateway) = true;
            eventfd::signal(&self.errands.wakeup);
        }
        while let Some(gateway) = self.gateway.as_mut().filter(|gateway| gateway.is_readable && done.room(budget) > 0) {
            match gateway.socket.receive() {
                Ok((answer, socket)) => {
                    self.take_answer(answer, socket.filter(|fd: &OwnedFd| fd.as_raw_fd() < self.descriptor_ceiling));
                    done.step(MESSAGE_COST);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => gateway.is_readable = false,
                Err(_) => {
                    self.close_gateway();
                    self.lacks_gateway = true;
                }
            }
        }
    }

    fn take_answer(&mut self, answer: LaneAnswer, socket: Option<OwnedFd>) {
        let (loan, refusal) = match answer {
            LaneAnswer::Offer { id, from, port } => return self.take_offer(id, socket, from, port),
            LaneAnswer::Socket { id } if self.take_socket(id, socket).is_some() => return,
            LaneAnswer::Socket { id } => (id, "the switch is short of file descriptors".to_owned()),
            LaneAnswer::Declined { id, reason } => (id, reason),
        };
        let Some(&id) = self.gateway.as_ref().and_then(|gateway| gateway.loans.get(&loan)) else { return };
        if let Some((connection, side)) = self.table.get(id) {
            lock(&connection).ends[1 - side].refuse(&refusal);
        }
        self.reset(id);
    }

    fn take_socket(&mut self, id: u64, fd: Option<OwnedFd>) -> Option<()> {
        let (connection, _) = self.table.get(id)?;
        let mut connection = lock(&connection);
        let end = Some(&mut connection.ends[CALLED]).filter(|end| matches!(end.kind, EndKind::Asking))?;
        let fd = fd.filter(|fd| watch_socket(&self.epoll, fd, id).is_ok())?;
        end.kind =
            EndKind::Socket(HostSocket::new(fd, HostSocketState { loan: Some(id), ..HostSocketState::default() }));
        end.state.readiness = Readiness::Admitted;
        self.table.poll(id);
        Some(())
    }

    fn take_offer(&mut self, loan: u64, fd: Option<OwnedFd>, from: SocketAddrV4, port: u16) {
        let Some(gateway) = &mut self.gateway else { return };
        let Some((fd, permit)) = fd.zip(self.member.permit(CallOrigin::Host)) else {
            return gateway.unsent.push_back(LaneRequest::Returned { id: loan });
        };
        let client = HostSocket::new(fd, HostSocketState { loan: Some(loan), ..HostSocketState::default() });
        let guest =
            GuestEnd::boxed(&self.member.access, VsockAddress::default(), GuestPhase::Offered, self.member.window());
        let ends = [EndKind::Socket(client), EndKind::Guest(guest)];
        let connection = VsockConnection::share(StreamKind::Bytes, ends, vec![permit]);
        gateway.loans.insert(loan, lock(&connection).id);
        self.take_call(IncomingCall { connection, lane: Some((from, port)) });
    }
}
