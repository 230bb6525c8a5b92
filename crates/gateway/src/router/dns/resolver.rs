//! What the host's resolver files say. The switch reads them when asked, so that an idle gateway needs no timer.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use vuswitch_core::Tick;

use crate::protocol::{FromGateway, ResolverFiles};
use crate::router::host::{HostIo, Token};

const FRESH: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct HostResolver {
    /// The one that answered last comes first.
    pub servers: Vec<SocketAddr>,
    pub hosts: BTreeMap<String, Vec<IpAddr>>,
    fresh_until: Tick,
    is_asked: bool,
    waiting: Vec<Token>,
}

impl HostResolver {
    pub fn is_fresh(&self, now: Tick) -> bool {
        now < self.fresh_until
    }

    /// Has the files read, and the token woken then.
    pub fn refresh(&mut self, token: Token, host: &mut dyn HostIo) {
        // Those that wait also have a timer.
        if self.waiting.len() < 4096 {
            self.waiting.push(token);
        }
        if !std::mem::replace(&mut self.is_asked, true) {
            host.tell(FromGateway::ReadResolver);
        }
    }

    /// Returns who waits for them.
    pub fn update(&mut self, mut files: ResolverFiles, now: Tick) -> Vec<Token> {
        files.servers.sort_by_key(|server| Some(server) != self.servers.first());
        self.servers = files.servers;
        if let Some(hosts) = files.hosts {
            self.hosts = hosts;
        }
        self.fresh_until = now + FRESH;
        self.is_asked = false;
        std::mem::take(&mut self.waiting)
    }

    pub fn prefer(&mut self, server: SocketAddr) {
        self.servers.sort_by_key(|&other| other != server);
    }
}
