//! Finds the answer to one query of a guest.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;
use std::time::Duration;

use vuswitch_core::Tick;

use super::local::{self, DOMAIN};
use super::message::{DnsQuery, ResponseCode};
use super::upstream::UpstreamQuery;
use crate::refusal::Refusal;
use crate::router::context::RouterContext;
use crate::router::guest::{GuestAccount, SocketClass, SocketPermit};
use crate::router::host::Token;
use crate::router::journal::FlowSummary;
use crate::router::names::Resolved;

/// How long the switch may take to read the resolver's files, before the last reading is used.
const FILES_TIME: Duration = Duration::from_millis(500);
/// How long a server has, before the next is asked too.
const SERVER_TIME: Duration = Duration::from_millis(700);
/// The guest's resolver usually waits five seconds.
const LOOKUP_TIME: Duration = Duration::from_millis(4500);

/// `Continue` has the time at which to try again, unless the token is woken before.
pub type LookupProgress = ControlFlow<Vec<u8>, Tick>;

pub struct Lookup {
    query: DnsQuery,
    guest: Rc<GuestAccount>,
    token: Token,
    is_tcp: bool,
    summary: FlowSummary,
    /// The listed name on whose behalf it is asked.
    origin: Rc<str>,
    phase: LookupPhase,
}

enum LookupPhase {
    New,
    AwaitingFiles,
    Relaying(Relay),
}

struct Relay {
    /// From the last to the next.
    unasked: Vec<SocketAddr>,
    asked: Vec<(UpstreamQuery, SocketPermit)>,
    next_server: Tick,
    /// A server's own failure, which stands unless another does better.
    failure: Option<Vec<u8>>,
}

impl Lookup {
    /// `None` for what is no query.
    pub fn new(
        message: &[u8],
        guest: Rc<GuestAccount>,
        ends: [SocketAddr; 2],
        token: Token,
        is_tcp: bool,
        now: Tick,
    ) -> Option<Self> {
        let query = DnsQuery::parse(message)?;
        let origin = query.name.clone();
        let summary = FlowSummary { name: Some(origin.clone()), ..FlowSummary::new("dns", ends[0], ends[1], now) };
        Some(Self { query, guest, token, is_tcp, summary, origin, phase: LookupPhase::New })
    }

    pub fn advance(&mut self, cx: &mut RouterContext) -> LookupProgress {
        if matches!(self.phase, LookupPhase::New) {
            self.begin(cx)?;
        }
        if matches!(self.phase, LookupPhase::AwaitingFiles) {
            let give_up = self.summary.started + FILES_TIME;
            if !cx.resolver.is_fresh(cx.now) && cx.now < give_up {
                return Continue(give_up);
            }
            if let Some(answer) = local::of_the_host(&self.query, cx) {
                return Break(self.noted(answer, cx));
            }
            let unasked = cx.resolver.servers.iter().rev().copied().collect();
            self.phase =
                LookupPhase::Relaying(Relay { unasked, asked: Vec::new(), next_server: cx.now, failure: None });
        }
        match self.relay(cx) {
            Ok(Continue(time)) => Continue(time),
            // Without the server's authority nobody caches this, and the guest of that name may start any moment.
            Ok(Break(answer)) if self.is_internal() && !ResponseCode::Success.is_in(&answer) => {
                Break(self.no_such_name())
            }
            Ok(Break(answer)) => Break(self.noted(answer, cx)),
            Err(Refusal::NoNameServer) if self.is_internal() => Break(self.no_such_name()),
            Err(reason) => Break(self.refuse(reason, cx)),
        }
    }

    fn is_internal(&self) -> bool {
        self.query.name.ends_with(DOMAIN)
    }

    fn no_such_name(&self) -> Vec<u8> {
        self.query.answer(ResponseCode::NoSuchName, &[])
    }

    fn refuse(&self, reason: Refusal, cx: &mut RouterContext) -> Vec<u8> {
        cx.log(&self.guest, &self.summary, Err(reason));
        let code = if reason == Refusal::NameNotAllowed { ResponseCode::Refused } else { ResponseCode::ServerFailure };
        self.query.answer(code, &[])
    }

    /// Answers what needs neither files nor servers.
    fn begin(&mut self, cx: &mut RouterContext) -> ControlFlow<Vec<u8>> {
        if let Some(answer) = local::of_the_link(&self.query, cx) {
            return Break(answer);
        }
        let aliased = self.guest.names.borrow().of(&Resolved::Alias(self.query.name.clone()), cx.now);
        match [self.query.name.clone()].into_iter().chain(aliased).find(|name| cx.settings.allow_to.may_resolve(name)) {
            Some(origin) => self.origin = origin,
            // Resolvers try their search domain on any name, which is nothing to report.
            None if self.is_internal() => return Break(self.no_such_name()),
            None => return Break(self.refuse(Refusal::NameNotAllowed, cx)),
        }
        if !cx.resolver.is_fresh(cx.now) {
            cx.resolver.refresh(self.token, &mut *cx.output.host);
        }
        self.phase = LookupPhase::AwaitingFiles;
        Continue(())
    }

    fn relay(&mut self, cx: &mut RouterContext) -> Result<LookupProgress, Refusal> {
        let LookupPhase::Relaying(relay) = &mut self.phase else { return Err(Refusal::NoNameServer) };
        cx.buffer.resize(1 << 16, 0);
        let mut index = 0;
        while let Some((upstream, _)) = relay.asked.get_mut(index) {
            match upstream.poll(&self.query, &mut cx.buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => index += 1,
                Ok(answer) if ResponseCode::Success.is_in(&answer) || ResponseCode::NoSuchName.is_in(&answer) => {
                    cx.resolver.prefer(upstream.server);
                    return Ok(Break(answer));
                }
                failure => {
                    relay.failure = failure.ok().or(relay.failure.take());
                    relay.asked.remove(index);
                    relay.next_server = cx.now;
                }
            }
        }
        while relay.next_server <= cx.now
            && let Some(server) = relay.unasked.pop()
        {
            let permit = self.guest.permit(SocketClass::Query)?;
            if let Ok(upstream) =
                UpstreamQuery::start(&self.query, server, self.is_tcp, self.token, &mut *cx.output.host)
            {
                relay.asked.push((upstream, permit));
                relay.next_server = cx.now + SERVER_TIME;
            }
        }
        let end = self.summary.started + LOOKUP_TIME;
        if relay.asked.is_empty() || end <= cx.now {
            return relay.failure.take().map(Break).ok_or(Refusal::NoNameServer);
        }
        Ok(Continue(if relay.unasked.is_empty() { end } else { end.min(relay.next_server) }))
    }

    fn noted(&self, answer: Vec<u8>, cx: &RouterContext) -> Vec<u8> {
        let mut names = self.guest.names.borrow_mut();
        for (resolved, time_to_live) in self.query.resolved_by(&answer) {
            names.add(resolved, &self.origin, time_to_live, cx.now);
        }
        answer
    }
}
