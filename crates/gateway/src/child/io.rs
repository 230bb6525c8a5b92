//! The real host, as a router sees it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;

use rustix::net::{SendFlags, send};
use rustix::rand::{GetRandomFlags, getrandom};
use vuswitch_core::offload::Offload;

use super::channel::FrameSender;
use super::routes::RouteSocket;
use super::sockets::SocketWatch;
use crate::protocol::{FromGateway, encode};
use crate::router::{DatagramKind, HostDatagrams, HostIo, HostStream, Token};

/// Beyond this, lines of the flow log are left out.
const MOST_UNSENT: usize = 8 << 20;

/// Messages for the switch, which is never waited for.
pub struct MessageOutbox {
    socket: Arc<UnixStream>,
    unsent: VecDeque<u8>,
}

impl MessageOutbox {
    pub fn new(socket: Arc<UnixStream>) -> Self {
        Self { socket, unsent: VecDeque::new() }
    }

    pub fn push(&mut self, message: &FromGateway) {
        self.unsent.extend(encode(message));
    }

    pub fn flush(&mut self) {
        while !self.unsent.is_empty()
            && let Ok(len) = send(&self.socket, self.unsent.as_slices().0, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
        {
            self.unsent.drain(..len);
        }
        if self.unsent.is_empty() {
            self.unsent.shrink_to(4096);
        }
    }

    /// Sends the rest, however long that takes.
    pub fn finish(&mut self) -> io::Result<()> {
        (&*self.socket).write_all(self.unsent.make_contiguous())
    }
}

pub struct ChildIo {
    pub watch: SocketWatch,
    pub routes: RouteSocket,
    pub frames: Rc<RefCell<FrameSender>>,
    pub messages: Rc<RefCell<MessageOutbox>>,
}

impl HostIo for ChildIo {
    fn connect(&mut self, token: Token, to: SocketAddr) -> io::Result<Box<dyn HostStream>> {
        self.watch.connect(token, to)
    }

    fn open(&mut self, token: Token, kind: DatagramKind, is_v4: bool) -> io::Result<Rc<dyn HostDatagrams>> {
        self.watch.open(token, kind, is_v4)
    }

    fn connect_datagrams(&mut self, to: SocketAddr) -> io::Result<Box<dyn HostStream>> {
        self.watch.connect_datagrams(to)
    }

    fn is_own(&mut self, address: IpAddr) -> io::Result<bool> {
        self.routes.is_own(address)
    }

    fn transmit(&mut self, offload: Offload, frame: [&[u8]; 2]) {
        self.frames.borrow_mut().send(offload, frame);
    }

    fn has_room(&mut self) -> bool {
        self.frames.borrow_mut().has_room()
    }

    fn tell(&mut self, message: FromGateway) -> bool {
        let mut outbox = self.messages.borrow_mut();
        let is_needed =
            matches!(message, FromGateway::Configured { .. } | FromGateway::Lease { .. } | FromGateway::ReadResolver);
        let is_sent = is_needed || outbox.unsent.len() < MOST_UNSENT;
        if is_sent {
            outbox.push(&message);
        }
        is_sent
    }

    fn random(&mut self) -> u64 {
        let mut bytes = [0; 8];
        getrandom(&mut bytes, GetRandomFlags::empty()).expect("the kernel gives a few random bytes to anybody");
        u64::from_ne_bytes(bytes)
    }
}
