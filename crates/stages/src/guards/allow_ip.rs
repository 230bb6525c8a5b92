//! `allow-ip` and `router`: the addresses that a port may speak for.

#[cfg(test)]
mod tests;

use std::ops::Range;

use vuswitch_core::packet::summary::{FrameSummary, IpSummary, PackedIp};
use vuswitch_core::{Frame, FrameGroup, Needs, Stage, StageContext};
use vuswitch_keys::rules::{self, IpNet};
use vuswitch_keys::{Key, values};

use super::link_control::{LinkControl, SOURCE_MAC, TARGET_AT, interface_id_of, is_link_local};
use super::verdict::GuardDrop::*;
use super::verdict::{FrameJudge, GuardVerdict};
use crate::feature::{DropAdvice, Feature};

pub const ALLOW_IP: &str = "allow-ip";
pub const ROUTER: &str = "router";

#[derive(Default)]
pub(crate) struct SourceGuard {
    allowed: Option<AddressRanges>,
    is_router: bool,
}

impl Feature for SourceGuard {
    const NAME: &'static str = "allow-ip";
    const KEYS: &'static [Key<Self>] = &[
        Key::new(
            ALLOW_IP,
            "PREFIX+PREFIX|none",
            "The only source addresses of the port's IP packets, ARP and neighbour discovery.",
            |guard: &mut Self, text| {
                guard.allowed = values::optional(text, rules::prefixes)?.as_deref().map(AddressRanges::of);
                Ok(())
            },
        )
        .restriction(),
        Key::new(
            ROUTER,
            "on|off",
            "Lets a port serve DHCP and advertise a router, despite allow-ip or a gateway.",
            |guard, text| {
                guard.is_router = values::switch(text)?;
                Ok(())
            },
        ),
    ];
    const DROP_ADVICE: &'static [DropAdvice] = &[
        DropAdvice {
            reason: IpNotAllowed.name(),
            cause: "had a source address that allow-ip does not list",
            remedy: "if the guest is honest, add its addresses to allow-ip=, a link-local one too",
        },
        DropAdvice {
            reason: NotARouter.name(),
            cause: "served DHCP, or advertised a router",
            remedy: "if the guest is meant to, set router=on",
        },
        // The filter of connections drops for this reason too.
        DropAdvice {
            reason: Uncheckable.name(),
            cause: "had headers that allow-ip=, allow-in=, allow-out= or a gateway's guard cannot check",
            remedy: "look at what is sent with `vuswitch capture`",
        },
    ];
}

impl Stage for SourceGuard {
    fn needs(&self) -> Needs {
        if self.allowed.is_some() { Needs::EveryFrame } else { Needs::Nothing }
    }

    fn ingress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        if let Some(allowed) = &self.allowed {
            SourceJudge { allowed, is_router: self.is_router, last_allowed: None }.judge(frames, context);
        }
    }
}

/// For each version of IP, the first and the last address of each prefix, in order and without overlaps.
struct AddressRanges([Vec<[PackedIp; 2]>; 2]);

impl AddressRanges {
    fn of(prefixes: &[IpNet]) -> Self {
        let mut ranges = [Vec::new(), Vec::new()];
        for prefix in prefixes {
            ranges[usize::from(prefix.addr().is_ipv4())].push([prefix.network().into(), prefix.broadcast().into()]);
        }
        for ranges in &mut ranges {
            // Of two prefixes that overlap, one holds the other.
            ranges.sort_by_key(|&[first, last]: &[PackedIp; 2]| (first, std::cmp::Reverse(last)));
            ranges.dedup_by(|later, earlier| later[1] <= earlier[1]);
        }
        Self(ranges)
    }

    #[inline(always)]
    fn contains(&self, address: PackedIp) -> bool {
        let ranges = &self.0[usize::from(address.is_v4())];
        ranges.get(ranges.partition_point(|&[_, last]| last < address)).is_some_and(|&[first, _]| first <= address)
    }
}

struct SourceJudge<'a> {
    allowed: &'a AddressRanges,
    is_router: bool,
    last_allowed: Option<PackedIp>,
}

impl FrameJudge for SourceJudge<'_> {
    #[inline(always)]
    fn usual(&mut self, packet: &IpSummary<'_>) -> GuardVerdict {
        if self.last_allowed != Some(packet.source) {
            own(self.allowed.contains(packet.source))?;
            self.last_allowed = Some(packet.source);
        }
        Ok(())
    }

    #[inline(never)]
    fn unusual(&mut self, frame: Frame<'_>, summary: Option<FrameSummary<'_>>) -> GuardVerdict {
        match summary.ok_or(Uncheckable)? {
            FrameSummary::Ip(packet) => match LinkControl::of(&packet) {
                Some(message) => self.link_control(&packet, message, &frame.head()[SOURCE_MAC]),
                None => self.usual(&packet),
            },
            // A probe, or the announcement of a guest that has migrated, claims no address.
            FrameSummary::Arp { is_request, sender } => {
                own(self.allowed.contains(sender) || is_request && is_unspecified(sender))
            }
            FrameSummary::Other => Ok(()),
        }
    }
}

impl SourceJudge<'_> {
    fn link_control(&self, packet: &IpSummary<'_>, message: LinkControl<'_>, mac: &[u8]) -> GuardVerdict {
        use LinkControl::*;
        let source = packet.source;
        let is_listed = self.allowed.contains(source);
        let is_own = |address: PackedIp| self.allowed.contains(address) || address == link_local_of(mac);
        let is_unconfigured = is_unspecified(source) || is_link_local(source.0);
        let target = |body: &[u8]| PackedIp::v6(&body[TARGET_AT..]).ok_or(Uncheckable);
        match message {
            FromDhcpServer | RouterAdvertisement | Redirect if !self.is_router => Err(NotARouter),
            FromDhcpServer | RouterAdvertisement | Redirect => own(is_listed || is_link_local(source.0)),
            ToDhcpServer(_) if self.is_router => own(is_listed || is_unconfigured),
            // Further fragments or segments could say something else.
            _ if packet.fragment.is_some() => Err(Uncheckable),
            ToDhcpServer([]) => Err(Uncheckable),
            ToDhcpServer(start) if source.is_v4() => own(is_listed || is_unconfigured).and(self.bootp(start, mac)),
            ToDhcpServer(_) => own(is_listed || is_link_local(source.0)),
            Membership => own(is_listed || is_unconfigured && message.is_regular(packet)),
            // A router notes the link-layer address in its options, so the source must not be known for another's.
            RouterSolicitation(body) => {
                let has_options = body.len() > TARGET_AT;
                own(is_own(source) || is_unconfigured && !(has_options && is_made_from_a_mac(source)))
            }
            NeighbourSolicitation(body) if is_unspecified(source) => {
                let tentative = target(body)?;
                own(is_own(tentative) || is_link_local(tentative.0))
            }
            NeighbourSolicitation(_) => own(is_own(source)),
            NeighbourAdvertisement(body) => own(is_own(source) && is_own(target(body)?)),
        }
    }

    /// A client asks for its own lease, and gives up no other.
    fn bootp(&self, start: &[u8], mac: &[u8]) -> GuardVerdict {
        const CLIENT_IP: Range<usize> = 12..16;
        const RELAY_IP: Range<usize> = 24..28;
        const CLIENT_MAC: Range<usize> = 28..34;
        let client_mac = start.get(CLIENT_MAC).ok_or(Uncheckable)?;
        if start[RELAY_IP] != [0; 4] {
            return Err(NotARouter);
        }
        let client = PackedIp::v4(&start[CLIENT_IP]).ok_or(Uncheckable)?;
        own(client_mac == mac && (is_unspecified(client) || self.allowed.contains(client)))
    }
}

#[inline(always)]
fn own(is_own: bool) -> GuardVerdict {
    if is_own { Ok(()) } else { Err(IpNotAllowed) }
}

fn is_unspecified(address: PackedIp) -> bool {
    address.unpacked().is_unspecified()
}

fn link_local_of(mac: &[u8]) -> PackedIp {
    PackedIp(0xfe80 << 112 | u128::from(interface_id_of(mac)))
}

fn is_made_from_a_mac(address: PackedIp) -> bool {
    (address.0 >> 24) as u16 == 0xfffe
}
