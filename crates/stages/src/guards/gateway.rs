//! What a gateway's network guards by default: the gateway's addresses, and those that it has leased.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use arc_swap::ArcSwap;
use vuswitch_core::packet::summary::{FrameSummary, IpSummary, PackedIp, VlanStack};
use vuswitch_core::{Frame, FrameGroup, MacAddr, Needs, Routes, Stage, StageContext};
use vuswitch_keys::Key;

use super::link_control::{LinkControl, SOURCE_MAC, TARGET_AT, interface_id_of};
use super::verdict::GuardDrop::*;
use super::verdict::{FrameJudge, GuardVerdict};
use crate::feature::{DropAdvice, Feature};

const GUEST_ABSENT: &str = "guest_absent";

/// Who may speak for a leased address.
#[derive(Clone)]
pub struct LeaseClaim {
    pub port: String,
    /// So may a guest that has this address, wherever it is.
    pub mac: Option<MacAddr>,
    /// In seconds since 1970.
    pub expires: u64,
}

#[derive(Default)]
pub struct GatewayClaims {
    own: Vec<PackedIp>,
    leased: HashMap<Ipv4Addr, LeaseClaim>,
    /// By the end of the IPv6 addresses that a guest makes of its MAC address.
    interfaces: HashMap<u64, LeaseClaim>,
}

pub type SharedClaims = Arc<ArcSwap<GatewayClaims>>;

impl GatewayClaims {
    /// Of two claims to one address, the later holds.
    pub fn new(own: impl Iterator<Item = IpAddr>, leased: impl Iterator<Item = (Ipv4Addr, LeaseClaim)>) -> Self {
        let mut claims = Self { own: own.map(PackedIp::from).collect(), ..Self::default() };
        for (address, claim) in leased {
            claims.interfaces.extend(claim.mac.map(|mac| (interface_id_of(&mac.0), claim.clone())));
            claims.leased.insert(address, claim);
        }
        claims
    }

    fn allows(&self, address: PackedIp, port: &str, mac: &[u8]) -> bool {
        let claim = match address.unpacked() {
            IpAddr::V4(address) => self.leased.get(&address),
            IpAddr::V6(_) => self.interfaces.get(&(address.0 as u64)),
        };
        let has_expired = |claim: &LeaseClaim| UNIX_EPOCH.elapsed().is_ok_and(|now| claim.expires <= now.as_secs());
        let yields =
            |claim: &LeaseClaim| claim.port == port || claim.mac.is_some_and(|it| it.0 == mac) || has_expired(claim);
        !self.own.contains(&address) && claim.is_none_or(yields)
    }
}

/// A port's part on the networks of gateways. It follows from the keys of all ports.
#[derive(Default)]
pub struct GatewayGuard {
    pub is_gateway: bool,
    /// The gateways that the port reaches, by the VLAN that its frames name for that, or 0 for none.
    pub gateways: Vec<(u16, SharedClaims)>,
}

impl Feature for GatewayGuard {
    const NAME: &'static str = "gateway";
    const KEYS: &'static [Key<Self>] = &[];
    const DROP_ADVICE: &'static [DropAdvice] = &[DropAdvice {
        reason: AddressLeased.name(),
        cause: "spoke for the gateway, or for another guest's lease",
        remedy: "give the guest another address, or if it is meant to do so, set router=on",
    }];
}

impl Stage for GatewayGuard {
    /// Cached routes join only ports that trust each other.
    fn needs(&self) -> Needs {
        if self.is_gateway || !self.gateways.is_empty() { Needs::RoutedFrames } else { Needs::Nothing }
    }

    fn ingress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        for (vlan, claims) in &self.gateways {
            let claims = claims.load();
            ClaimJudge { vlan: *vlan, claims: &claims, port: context.log.name(), last_source: None }
                .judge(frames, context);
        }
    }

    /// What a gateway still has for a guest that is gone must not be flooded to the others.
    fn routed(&mut self, frames: FrameGroup<'_>, routes: &Routes, context: &mut StageContext<'_>) {
        if self.is_gateway {
            let is_advertisement = |frame| matches!(FrameSummary::of(frame), Some(FrameSummary::Ip(packet)) if LinkControl::of(&packet) == Some(LinkControl::RouterAdvertisement));
            let unknown = frames.only(frames.set() & routes.flooded).select(|frame| !frame.start().is_for_a_group());
            context.drop(unknown.select(|frame| !is_advertisement(frame)).set(), GUEST_ABSENT);
        }
    }
}

struct ClaimJudge<'a> {
    vlan: u16,
    claims: &'a GatewayClaims,
    port: &'a str,
    last_source: Option<PackedIp>,
}

impl FrameJudge for ClaimJudge<'_> {
    #[inline(always)]
    fn usual(&mut self, packet: &IpSummary<'_>) -> GuardVerdict {
        if self.last_source != Some(packet.source) {
            if self.claims.own.contains(&packet.source) && packet.vlans == u32::from(self.vlan) {
                return Err(AddressLeased);
            }
            self.last_source = Some(packet.source).filter(|_| packet.vlans == u32::from(self.vlan));
        }
        Ok(())
    }

    #[inline(never)]
    fn unusual(&mut self, frame: Frame<'_>, summary: Option<FrameSummary<'_>>) -> GuardVerdict {
        use LinkControl::*;
        if !VlanStack::of(frame).may_be_ip_in(self.vlan) {
            return Ok(());
        }
        let speaks_for = |address| match self.claims.allows(address, self.port, &frame.head()[SOURCE_MAC]) {
            true => Ok(()),
            false => Err(AddressLeased),
        };
        let target = |body: &[u8]| PackedIp::v6(&body[TARGET_AT..]).ok_or(Uncheckable);
        match summary.ok_or(Uncheckable)? {
            FrameSummary::Arp { sender, .. } => speaks_for(sender),
            FrameSummary::Ip(packet) => match LinkControl::of(&packet) {
                Some(FromDhcpServer | RouterAdvertisement | Redirect) => Err(NotARouter),
                Some(NeighbourAdvertisement(body)) => speaks_for(packet.source).and(speaks_for(target(body)?)),
                Some(NeighbourSolicitation(_) | RouterSolicitation(_)) => speaks_for(packet.source),
                _ => self.usual(&packet),
            },
            FrameSummary::Other => Ok(()),
        }
    }
}
