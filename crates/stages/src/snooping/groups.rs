//! The groups that one port has joined, and when to ask it again.
//!
//! Queries follow the groups' traffic, so a port that is sent none needs no timer.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vuswitch_core::Tick;

use super::packets::{Interest, QUERY_INTERVAL_SECONDS, TagStack, needs_joining};

/// How long answers are waited for. It is three times what a query allows, for guests that are slow.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(3);
/// The least time between two queries.
pub(super) const QUERY_GAP: Duration = Duration::from_secs(1);
pub(super) const QUERY_INTERVAL: Duration = Duration::from_secs(QUERY_INTERVAL_SECONDS as u64);
/// A group is given up when this many queries in a row, each an interval after the last, have had no answer for it.
const MOST_UNANSWERED: u8 = 2;
pub(super) const MOST_GROUPS: usize = 4096;
const MOST_VLANS: usize = 4096;

#[derive(Default)]
pub(super) struct JoinedGroups {
    vlans: BTreeMap<TagStack, VlanGroups>,
    /// Of all VLANs together.
    count: usize,
}

#[derive(Default)]
struct VlanGroups {
    groups: BTreeMap<IpAddr, Membership>,
    /// `None` until the port is first asked.
    asked: Option<Tick>,
    /// The next query, of those that age the groups.
    next_round: Tick,
    /// The first query is repeated, in case it was lost.
    owes_query: bool,
    /// Every group passes until then, because the port's are not all known.
    open_until: Tick,
    /// The first host that reported.
    host: Option<[u8; 6]>,
    has_several_hosts: bool,
}

#[derive(Clone, Copy, Default)]
struct Membership {
    unanswered: u8,
    /// Somebody has left. It ends at this time, which is `NEVER` until the others are asked.
    ends: Option<Tick>,
}

/// What becomes of a packet for a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct GroupVerdict {
    pub passes: bool,
    /// The port must be sent queries in the packet's VLAN.
    pub asks: bool,
}

impl JoinedGroups {
    /// `None` if there is no room for another.
    fn vlan(vlans: &mut BTreeMap<TagStack, VlanGroups>, tags: TagStack) -> Option<&mut VlanGroups> {
        if vlans.len() < MOST_VLANS { Some(vlans.entry(tags).or_default()) } else { vlans.get_mut(&tags) }
    }

    /// Says whether this is the first time, and so whether queries must be sent.
    pub fn ask_first(&mut self, tags: TagStack, now: Tick) -> bool {
        Self::vlan(&mut self.vlans, tags).is_some_and(|vlan| vlan.ask_first(now))
    }

    /// `false`: there is no room for the group, so the port gets all of them for a while.
    pub fn note(&mut self, tags: TagStack, host: [u8; 6], group: IpAddr, interest: Interest) -> bool {
        let Some(vlan) = Self::vlan(&mut self.vlans, tags) else { return false };
        vlan.has_several_hosts |= *vlan.host.get_or_insert(host) != host;
        if !needs_joining(group) {
            return true;
        }
        match (interest, vlan.groups.get_mut(&group)) {
            (Interest::Joined, Some(membership)) => *membership = Membership::default(),
            (Interest::Joined, None) if self.count < MOST_GROUPS => {
                vlan.groups.insert(group, Membership::default());
                self.count += 1;
            }
            (Interest::Joined, None) => {
                vlan.open_until = Tick::NEVER;
                return false;
            }
            (Interest::Left, Some(_)) if !vlan.has_several_hosts => {
                vlan.groups.remove(&group);
                self.count -= 1;
            }
            (_, Some(membership)) => membership.ends = membership.ends.or(Some(Tick::NEVER)),
            (_, None) => {}
        }
        true
    }

    /// For a group that needs joining.
    pub fn judge(&mut self, tags: TagStack, group: IpAddr, now: Tick) -> GroupVerdict {
        let Some(vlan) = Self::vlan(&mut self.vlans, tags) else { return GroupVerdict { passes: true, asks: false } };
        let mut asks = vlan.ask_first(now);
        if now >= vlan.next_round {
            self.count -= vlan.start_round(now);
            asks = true;
        }
        let may_ask = asks || vlan.asked.is_some_and(|asked| now - asked >= QUERY_GAP);
        asks |= may_ask && vlan.owes_query && vlan.asked != Some(now);
        let mut membership = vlan.groups.get_mut(&group);
        if let Some(Membership { ends: Some(ends @ Tick::NEVER), .. }) = membership.as_deref_mut().filter(|_| may_ask) {
            *ends = now + ANSWER_TIME;
            asks = true;
        }
        let is_member = membership.is_some_and(|membership| membership.ends.is_none_or(|ends| now < ends));
        if asks && vlan.asked != Some(now) {
            vlan.asked = Some(now);
            vlan.owes_query = false;
        }
        GroupVerdict { passes: is_member || now < vlan.open_until, asks }
    }
}

impl VlanGroups {
    fn ask_first(&mut self, now: Tick) -> bool {
        let is_first = self.asked.is_none();
        if is_first {
            self.asked = Some(now);
            self.next_round = now + QUERY_INTERVAL;
            self.owes_query = true;
            self.open_until = self.open_until.max(now + ANSWER_TIME);
        }
        is_first
    }

    /// Returns how many groups have ended.
    fn start_round(&mut self, now: Tick) -> usize {
        let before = self.groups.len();
        self.groups.retain(|_, membership| {
            membership.unanswered = membership.unanswered.saturating_add(1);
            membership.unanswered <= MOST_UNANSWERED && membership.ends.is_none_or(|ends| now < ends)
        });
        self.next_round = now + QUERY_INTERVAL;
        // The answers show whether the groups fit now.
        self.open_until = self.open_until.min(now + ANSWER_TIME);
        before - self.groups.len()
    }
}

/// A VLAN's groups across an upgrade. Times are nanoseconds of the monotonic clock.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedVlanGroups {
    tags: [u32; 2],
    /// Each with its count of unanswered queries, and its end.
    groups: Vec<(IpAddr, u8, Option<u64>)>,
    asked: Option<u64>,
    next_round: u64,
    owes_query: bool,
    open_until: u64,
    host: Option<[u8; 6]>,
    has_several_hosts: bool,
}

impl JoinedGroups {
    pub fn save(&self) -> Vec<SavedVlanGroups> {
        let save_group = |(&group, it): (&IpAddr, &Membership)| (group, it.unanswered, it.ends.map(|ends| ends.0));
        let save_vlan = |(&tags, vlan): (&TagStack, &VlanGroups)| SavedVlanGroups {
            tags,
            groups: vlan.groups.iter().map(save_group).collect(),
            asked: vlan.asked.map(|asked| asked.0),
            next_round: vlan.next_round.0,
            owes_query: vlan.owes_query,
            open_until: vlan.open_until.0,
            host: vlan.host,
            has_several_hosts: vlan.has_several_hosts,
        };
        self.vlans.iter().map(save_vlan).collect()
    }

    pub fn restore(saved: Vec<SavedVlanGroups>) -> Self {
        let restore_group =
            |(group, unanswered, ends): (_, _, Option<u64>)| (group, Membership { unanswered, ends: ends.map(Tick) });
        let restore_vlan = |saved: SavedVlanGroups| {
            let vlan = VlanGroups {
                groups: saved.groups.into_iter().map(restore_group).collect(),
                asked: saved.asked.map(Tick),
                next_round: Tick(saved.next_round),
                owes_query: saved.owes_query,
                open_until: Tick(saved.open_until),
                host: saved.host,
                has_several_hosts: saved.has_several_hosts,
            };
            (saved.tags, vlan)
        };
        let vlans: BTreeMap<_, _> = saved.into_iter().map(restore_vlan).collect();
        Self { count: vlans.values().map(|vlan| vlan.groups.len()).sum(), vlans }
    }
}
