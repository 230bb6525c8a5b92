//! The child's start and its loop.

use std::cell::RefCell;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vuswitch_core::Tick;
use vuswitch_port_runtime::{MessageReader, Received};
use vuswitch_strategy_s2h::channel::{Channel, RingId};

use super::channel::{FrameReceiver, FrameSender};
use super::io::{ChildIo, MessageOutbox};
use super::routes::RouteSocket;
use super::sockets::SocketWatch;
use crate::forward::PortForward;
use crate::lease::unix_time;
use crate::protocol::{self, FromGateway, ToGateway};
use crate::router::{Moment, Router, RouterState, Token};

/// A router counts its own tokens from 1.
const MESSAGES: Token = Token(0);
const FRAMES: Token = Token(u64::MAX);
const LONGEST_MESSAGE: usize = 256 << 20;
/// For the channel and the like, and for a client that is accepted only to be refused.
const SPARE_DESCRIPTORS: usize = 32;

fn now() -> Moment {
    Moment { tick: Tick::now(), unix_time: unix_time() }
}

/// Serves the switch at the other end of standard input, until that hangs up or says to stop.
pub fn run_child() -> io::Result<()> {
    let reader = MessageReader::new(io::stdin().as_fd().try_clone_to_owned()?.into(), 4);
    let socket = reader.socket.clone();
    GatewayProcess::start(reader).and_then(GatewayProcess::run).inspect_err(|error| {
        // If this fails too, nobody is left to tell.
        let _ =
            (&*socket as &UnixStream).write_all(&protocol::encode(&FromGateway::Failed { cause: error.to_string() }));
    })
}

struct GatewayProcess {
    router: Router,
    watch: SocketWatch,
    reader: MessageReader,
    messages: Rc<RefCell<MessageOutbox>>,
    incoming: FrameReceiver,
    outgoing: Rc<RefCell<FrameSender>>,
}

impl GatewayProcess {
    fn start(mut reader: MessageReader) -> io::Result<Self> {
        vuswitch_sandbox::unblock_stop_signals()?;
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let descriptors = maximum.map_or(usize::MAX, |limit| limit as usize).saturating_sub(SPARE_DESCRIPTORS);
        let (setup, leases) = loop {
            retry_on_intr(|| poll(&mut [PollFd::new(&*reader.socket, PollFlags::IN)], None))?;
            match protocol::receive(&mut reader, LONGEST_MESSAGE)? {
                Received::Message(Ok(ToGateway::Start { setup, leases })) => break (setup, leases),
                Received::NothingYet => {}
                _ => return Err(io::Error::other("this command is for the switch, which starts it for a nat port")),
            }
        };
        // The switch ignores the ticket that it has answered last, which may be an earlier child's.
        let channel = Channel::resume(std::mem::take(&mut reader.descriptors), Tick::now().0 as u32)?;
        let open = || Ok((RouteSocket::open()?, epoll::create(CreateFlags::CLOEXEC)?));
        let ((routes, epoll), gaps) = vuswitch_sandbox::confine_gateway(open)?;

        let watch = SocketWatch(Rc::new(epoll));
        watch.add(&*reader.socket, MESSAGES, EventFlags::IN | EventFlags::OUT)?;
        // The same descriptor tells of room.
        watch.add(channel.frames_eventfd(RingId::ToSetter), FRAMES, EventFlags::IN)?;
        let messages = Rc::new(RefCell::new(MessageOutbox::new(reader.socket.clone())));
        let outgoing = Rc::new(RefCell::new(FrameSender::new(channel.clone())));
        let host = ChildIo { watch: watch.clone(), routes, frames: outgoing.clone(), messages: messages.clone() };
        let router = Router::new(Box::new(host), setup, leases, descriptors, now()).map_err(io::Error::other)?;
        messages.borrow_mut().push(&FromGateway::Ready { gaps });
        Ok(Self { router, watch, reader, messages, incoming: FrameReceiver::new(channel), outgoing })
    }

    fn run(mut self) -> io::Result<()> {
        let mut events = Vec::with_capacity(256);
        loop {
            let takes_frames = self.outgoing.borrow_mut().catch_up();
            if takes_frames {
                self.incoming.receive(|record, is_offloaded| {
                    if let Some((frame, port, is_uplink)) = protocol::split_trailer(record) {
                        self.router.receive(frame, port, is_uplink, is_offloaded);
                    }
                })?;
            }
            let state = self.router.step();
            self.outgoing.borrow_mut().signals.notify();
            self.messages.borrow_mut().flush();
            if state == RouterState::Ended {
                let mut messages = self.messages.borrow_mut();
                messages.push(&FromGateway::Ended);
                return messages.finish();
            }

            let timeout = self.prepare_to_wait(state).and_then(|timeout| Timespec::try_from(timeout).ok());
            retry_on_intr(|| epoll::wait(&self.watch.0, spare_capacity(&mut events), timeout.as_ref()))?;
            self.incoming.signals.disarm();
            self.outgoing.borrow_mut().signals.disarm();
            self.router.set_time(now());
            for event in events.drain(..) {
                match Token(event.data.u64()) {
                    MESSAGES if !self.obey()? => return Ok(()),
                    MESSAGES | FRAMES => {}
                    token => self.router.wake(token),
                }
            }
        }
    }

    /// Asks the switch for the signals that are needed, and says for how long to wait.
    fn prepare_to_wait(&mut self, state: RouterState) -> Option<Duration> {
        let mut outgoing = self.outgoing.borrow_mut();
        let takes_frames = outgoing.catch_up();
        if state == RouterState::Busy || takes_frames && !self.incoming.is_empty() {
            return Some(Duration::ZERO);
        }
        let needs_room = state == RouterState::Blocked || !takes_frames;
        if needs_room {
            outgoing.signals.arm();
        }
        if takes_frames {
            self.incoming.signals.arm();
        }
        let has_work = needs_room && outgoing.has_room() || takes_frames && !self.incoming.is_empty();
        // Looking for room may have sent what waited.
        outgoing.signals.notify();
        match state {
            _ if has_work => Some(Duration::ZERO),
            RouterState::Idle(until) if until != Tick::NEVER => Some(until - Tick::now()),
            _ => None,
        }
    }

    /// Says whether the switch is still there.
    fn obey(&mut self) -> io::Result<bool> {
        loop {
            match protocol::receive(&mut self.reader, LONGEST_MESSAGE)? {
                Received::Closed => return Ok(false),
                Received::NothingYet => return Ok(true),
                Received::Message(Ok(ToGateway::Listen { forward })) => {
                    let forward: PortForward = forward.parse().map_err(io::Error::other)?;
                    let is_udp = forward.host.is_udp;
                    let socket = self
                        .reader
                        .descriptors
                        .pop()
                        .ok_or(io::Error::other("it is out of descriptors; raise `ulimit -n`"))?;
                    self.router.listen(forward, |token| self.watch.forward(socket, is_udp, token))?;
                }
                Received::Message(Ok(ToGateway::Lanes { port, address })) => {
                    // Without its socket, the port sees a hang-up and tries again.
                    if let Some(socket) = self.reader.descriptors.pop() {
                        self.router.serve_lanes(&port, address, |token| self.watch.lanes(socket, token))?;
                    }
                }
                Received::Message(Ok(message)) => self.router.obey(message).map_err(io::Error::other)?,
                Received::Message(Err(_)) => {}
            }
        }
    }
}
