//! The names by which one guest has learned addresses.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use vuswitch_core::Tick;

const MOST_ANSWERS: usize = 8192;
/// Sites of one CDN share their addresses.
const MOST_NAMES_OF_ONE: usize = 64;
const SHORTEST_MEMORY: Duration = Duration::from_secs(60);

/// What an answer led to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Resolved {
    Address(IpAddr),
    /// Some resolvers ask for the target of a CNAME by itself.
    Alias(Rc<str>),
}

#[derive(Default)]
pub struct ResolvedNames {
    /// Each name with its end. The latest is last.
    names: HashMap<Resolved, Vec<(Rc<str>, Tick)>>,
    /// The keys of `names`, in the order in which they make way.
    order: VecDeque<Resolved>,
    count: usize,
    pub last_expiry: Tick,
}

impl ResolvedNames {
    pub fn add(&mut self, resolved: Resolved, name: &Rc<str>, time_to_live: Duration, now: Tick) {
        let mut expires = now + time_to_live.max(SHORTEST_MEMORY);
        let names = self.names.entry(resolved).or_insert_with_key(|key| {
            self.order.push_back(key.clone());
            Vec::new()
        });
        let same = names.iter().position(|(known, _)| known == name);
        if let Some(index) = same.or((names.len() == MOST_NAMES_OF_ONE).then_some(0)) {
            let (_, before) = names.remove(index);
            expires = expires.max(same.map_or(expires, |_| before));
            self.count -= 1;
        }
        names.push((name.clone(), expires));
        self.count += 1;
        self.last_expiry = self.last_expiry.max(expires);
        if self.count > MOST_ANSWERS {
            self.make_room(now);
        }
    }

    fn make_room(&mut self, now: Tick) {
        self.names.values_mut().for_each(|names| names.retain(|&(_, expires)| now < expires));
        self.names.retain(|_, names| !names.is_empty());
        self.order.retain(|key| self.names.contains_key(key));
        self.count = self.names.values().map(Vec::len).sum();
        while self.count > MOST_ANSWERS * 3 / 4
            && let Some(names) = self.order.pop_front().and_then(|oldest| self.names.remove(&oldest))
        {
            self.count -= names.len();
        }
    }

    /// The latest comes first.
    pub fn of(&self, resolved: &Resolved, now: Tick) -> Vec<Rc<str>> {
        let names = self.names.get(resolved).into_iter().flatten().rev();
        names.filter(|&&(_, expires)| now < expires).map(|(name, _)| name.clone()).collect()
    }
}
