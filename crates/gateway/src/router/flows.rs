//! All flows, with their timers and their turns. Guests take turns, and each guest's flows take its turns.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use vuswitch_core::Tick;

use super::context::{GuestFlowKey, NextTurn, RouterContext};
use super::datagrams::DatagramFlow;
use super::dns::lookup::Lookup;
use super::guest::{GuestAccount, SocketPermit};
use super::host::Token;
use super::tcp::flow::TcpFlow;
use crate::protocol::FlowOutcome;

pub enum GuestFlow {
    Tcp(TcpFlow),
    Datagrams(DatagramFlow),
    /// A query over UDP, with the name server's address.
    Query {
        lookup: Lookup,
        server: SocketAddr,
        _permit: SocketPermit,
    },
}

impl GuestFlow {
    fn turn(&mut self, key: &GuestFlowKey, cx: &mut RouterContext) -> NextTurn {
        match self {
            Self::Tcp(flow) => flow.turn(cx),
            Self::Datagrams(flow) => flow.turn(cx),
            Self::Query { lookup, server, .. } => match lookup.advance(cx) {
                Continue(time) => NextTurn::At(time),
                Break(answer) => {
                    cx.output.udp(key.mac, *server, key.guest, &answer);
                    NextTurn::Never
                }
            },
        }
    }

    /// Ends what the keys no longer allow, and says whether the flow goes on.
    pub fn review(&mut self, cx: &mut RouterContext) -> bool {
        match self {
            Self::Tcp(flow) => flow.review(cx),
            Self::Datagrams(flow) => flow.review(cx),
            Self::Query { .. } => true,
        }
    }

    pub fn abort(&mut self, cx: &mut RouterContext) {
        match self {
            Self::Tcp(flow) => flow.abort(Ok(FlowOutcome::Reset), cx),
            Self::Datagrams(flow) => flow.abort(cx),
            Self::Query { .. } => {}
        }
    }
}

pub struct ScheduledFlow {
    pub flow: GuestFlow,
    pub key: GuestFlowKey,
    pub guest: Rc<GuestAccount>,
    /// Its entry among the timers, which may be earlier than it needs.
    timer: Tick,
    is_ready: bool,
}

#[derive(Default)]
pub struct GuestFlows {
    entries: HashMap<Token, Box<ScheduledFlow>>,
    by_key: HashMap<GuestFlowKey, Token>,
    timers: BTreeSet<(Tick, Token)>,
    /// Those that have a flow that is ready.
    ready_guests: VecDeque<Rc<GuestAccount>>,
}

impl GuestFlows {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_ready_flows(&self) -> bool {
        !self.ready_guests.is_empty()
    }

    pub fn find(&mut self, key: &GuestFlowKey) -> Option<(Token, &mut GuestFlow)> {
        let token = *self.by_key.get(key)?;
        Some((token, &mut self.entries.get_mut(&token)?.flow))
    }

    /// The flow gets a turn. Queries may share their key, and are not found by it.
    pub fn insert(&mut self, token: Token, key: GuestFlowKey, guest: Rc<GuestAccount>, flow: GuestFlow) {
        if !matches!(flow, GuestFlow::Query { .. }) {
            self.by_key.insert(key, token);
        }
        self.entries.insert(token, Box::new(ScheduledFlow { flow, key, guest, timer: Tick::NEVER, is_ready: false }));
        self.schedule(token);
    }

    pub fn abort(&mut self, token: Token, cx: &mut RouterContext) {
        if let Some(mut entry) = self.remove(token) {
            entry.flow.abort(cx);
        }
    }

    /// Makes room for a new client of a UDP forward, at the cost of the idlest among the oldest.
    pub fn end_idle_client(&mut self, guest: &GuestAccount, cx: &mut RouterContext) {
        const CANDIDATES: usize = 64;
        let last_used = |token: &Token| match &self.entries.get(token)?.flow {
            GuestFlow::Datagrams(flow) => flow.last_used(),
            _ => None,
        };
        let idlest = guest.forwarded_clients.borrow().iter().copied().take(CANDIDATES).min_by_key(last_used);
        if let Some(token) = idlest {
            self.abort(token, cx);
        }
    }

    pub fn remove(&mut self, token: Token) -> Option<Box<ScheduledFlow>> {
        let entry = self.entries.remove(&token)?;
        self.timers.remove(&(entry.timer, token));
        entry.guest.forwarded_clients.borrow_mut().remove(&token);
        if self.by_key.get(&entry.key) == Some(&token) {
            self.by_key.remove(&entry.key);
        }
        Some(entry)
    }

    /// Removes the flows that `keeps` has ended.
    pub fn retain(&mut self, mut keeps: impl FnMut(&mut ScheduledFlow) -> bool) {
        let ended: Vec<_> =
            self.entries.iter_mut().filter_map(|(&token, entry)| (!keeps(entry)).then_some(token)).collect();
        for token in ended {
            self.remove(token);
        }
    }

    /// One of the flow's sockets may be ready.
    pub fn wake(&mut self, token: Token) {
        match self.entries.get_mut(&token).map(|entry| &mut entry.flow) {
            Some(GuestFlow::Tcp(flow)) => flow.wake(),
            Some(GuestFlow::Datagrams(flow)) => flow.wake(),
            _ => {}
        }
        self.schedule(token);
    }

    pub fn schedule(&mut self, token: Token) {
        let Some(entry) = self.entries.get_mut(&token).filter(|entry| !entry.is_ready) else { return };
        entry.is_ready = true;
        let mut ready = entry.guest.ready.borrow_mut();
        if ready.is_empty() {
            self.ready_guests.push_back(entry.guest.clone());
        }
        ready.push_back(token);
    }

    /// Schedules the flows whose time has come.
    pub fn run_timers(&mut self, now: Tick) {
        while self.next_timer() <= now
            && let Some((_, token)) = self.timers.pop_first()
        {
            if let Some(entry) = self.entries.get_mut(&token) {
                entry.timer = Tick::NEVER;
            }
            self.schedule(token);
        }
    }

    pub fn next_timer(&self) -> Tick {
        self.timers.first().map_or(Tick::NEVER, |&(time, _)| time)
    }

    /// Gives the next flow its turn.
    pub fn turn(&mut self, cx: &mut RouterContext) {
        let Some(guest) = self.ready_guests.pop_front() else { return };
        let mut ready = guest.ready.borrow_mut();
        let token = std::iter::from_fn(|| ready.pop_front()).find(|token| self.entries.contains_key(token));
        self.ready_guests.extend((!ready.is_empty()).then(|| guest.clone()));
        drop(ready);
        let Some((token, entry)) = token.and_then(|token| Some((token, self.entries.get_mut(&token)?))) else { return };
        entry.is_ready = false;
        // A fault that one guest's segments bring out in the TCP stack must end no other's connection.
        match catch_unwind(AssertUnwindSafe(|| entry.flow.turn(&entry.key, cx))) {
            Ok(NextTurn::Soon) => self.schedule(token),
            Ok(NextTurn::At(time)) if time < entry.timer => {
                self.timers.remove(&(entry.timer, token));
                self.timers.insert((time, token));
                entry.timer = time;
            }
            Ok(NextTurn::At(_)) => {}
            Ok(NextTurn::Never) | Err(_) => drop(self.remove(token)),
        }
    }
}
