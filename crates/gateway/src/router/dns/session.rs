//! A guest's TCP connection to the name server, whose queries are answered one after another.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::ops::ControlFlow::{Break, Continue};
use std::rc::Rc;

use vuswitch_core::Tick;

use super::lookup::Lookup;
use super::upstream::{framed, unframed};
use crate::router::context::RouterContext;
use crate::router::guest::GuestAccount;
use crate::router::host::{HostStream, Token};

/// Several times the longest query that makes sense.
const MOST_UNANSWERED: usize = 4096;

pub struct DnsSession {
    token: Token,
    guest: Rc<GuestAccount>,
    ends: [SocketAddr; 2],
    queries: Vec<u8>,
    lookup: Option<Lookup>,
    answers: VecDeque<u8>,
    /// No further query comes.
    is_closing: bool,
}

impl DnsSession {
    pub fn new(token: Token, guest: Rc<GuestAccount>, ends: [SocketAddr; 2]) -> Self {
        Self { token, guest, ends, queries: Vec::new(), lookup: None, answers: VecDeque::new(), is_closing: false }
    }

    pub fn wants_more(&self) -> bool {
        !self.is_closing && self.queries.len() < MOST_UNANSWERED
    }

    /// Answers what it can, and says when to try again.
    pub fn advance(&mut self, cx: &mut RouterContext) -> Tick {
        while self.answers.len() < MOST_UNANSWERED {
            if self.lookup.is_none() {
                let query = unframed(&self.queries);
                if query.is_none() && self.queries.len() < MOST_UNANSWERED {
                    break;
                }
                self.lookup =
                    query.and_then(|query| Lookup::new(query, self.guest.clone(), self.ends, self.token, true, cx.now));
                let used = query.filter(|_| self.lookup.is_some()).map_or(self.queries.len(), |query| 2 + query.len());
                self.queries.drain(..used);
            }
            match self.lookup.as_mut().map(|lookup| lookup.advance(cx)) {
                Some(Break(answer)) => self.answers.extend(framed(&answer)),
                Some(Continue(time)) => return time,
                None => self.is_closing = true,
            }
            self.lookup = None;
        }
        Tick::NEVER
    }
}

impl Read for DnsSession {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_done = self.is_closing && self.lookup.is_none() && unframed(&self.queries).is_none();
        if self.answers.is_empty() && !is_done { Err(ErrorKind::WouldBlock.into()) } else { self.answers.read(buffer) }
    }
}

impl Write for DnsSession {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match MOST_UNANSWERED - self.queries.len() {
            _ if self.is_closing => Ok(bytes.len()),
            0 => Err(ErrorKind::WouldBlock.into()),
            room => self.queries.write(&bytes[..bytes.len().min(room)]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl HostStream for DnsSession {
    fn take_error(&mut self) -> Option<io::Error> {
        None
    }

    fn shut_down(&mut self) {
        self.is_closing = true;
    }

    fn abort(&mut self) {}
}
