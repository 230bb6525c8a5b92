//! `allow-in` and `allow-out`: the connections that may be opened to a port's guest, and by it.

#[cfg(test)]
mod tests;

use std::any::Any;

use vuswitch_core::packet::summary::{FrameSummary, IpSummary};
use vuswitch_core::packet::transport::{TCP, UDP};
use vuswitch_core::{Fault, Frame, FrameGroup, Needs, PortHandle, Stage, StageContext, StatCounter, Tick};
use vuswitch_keys::rules::{RuleList, Service};
use vuswitch_keys::{Key, values};

use super::connections::{ConnectionTable, FlowPhase};
use super::flow::{FlowEnd, FlowKey, FlowStep};
use super::link_control::LinkControl;
use super::verdict::GuardDrop::*;
use super::verdict::{FrameJudge, GuardVerdict};
use crate::feature::{DropAdvice, Feature};

/// What it costs to look in every table, and to try one rule.
const SEARCH_COST: u64 = 512;
const RULE_COST: u64 = 16;

#[derive(Default)]
pub(crate) struct ConnectionFilter {
    rules: FilterRules,
    /// From the first frame on.
    connections: Option<Box<ConnectionTable>>,
    /// How many connections each end has opened.
    opened: [StatCounter; 2],
}

/// What each end may open, if its key is set.
#[derive(Default, PartialEq)]
struct FilterRules([Option<RuleList>; 2]);

impl FilterRules {
    fn of(&self, opener: FlowEnd) -> &RuleList {
        self.0[opener as usize].as_ref().unwrap_or(&RuleList::All)
    }

    fn restricts(&self, opener: FlowEnd) -> bool {
        matches!(self.of(opener), RuleList::Only(_))
    }

    fn allows(&self, opener: FlowEnd, key: &FlowKey) -> bool {
        self.of(opener).allows(key.remote(), key.service(opener))
    }
}

impl Feature for ConnectionFilter {
    const NAME: &'static str = "filter";
    const KEYS: &'static [Key<Self>] = &[
        Key::new(
            "allow-in",
            "RULES|none",
            "The connections that may be opened to the guest.",
            |it: &mut Self, text| {
                it.rules.0[FlowEnd::Remote as usize] = values::optional(text, str::parse)?;
                Ok(())
            },
        )
        .restriction(),
        Key::new("allow-out", "RULES|none", "The connections that the guest may open.", |it: &mut Self, text| {
            it.rules.0[FlowEnd::Guest as usize] = values::optional(text, str::parse)?;
            Ok(())
        })
        .restriction(),
    ];
    const DROP_ADVICE: &'static [DropAdvice] = &[
        DropAdvice {
            reason: InNotAllowed.name(),
            cause: "for its guest belonged to no connection that is allowed",
            remedy: "if they are wanted, add a rule to allow-in=",
        },
        DropAdvice {
            reason: OutNotAllowed.name(),
            cause: "from its guest belonged to no connection that is allowed",
            remedy: "if they are wanted, add a rule to allow-out=",
        },
    ];

    fn attach(&mut self, port: &PortHandle) {
        if self.needs() != Needs::Nothing {
            self.opened = ["out", "in"].map(|direction| port.counter("connections", &[("direction", direction)]));
        }
    }
}

impl Stage for ConnectionFilter {
    fn needs(&self) -> Needs {
        if self.rules.0.iter().any(Option::is_some) { Needs::EveryFrame } else { Needs::Nothing }
    }

    fn ingress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        self.filter::<true>(frames, context);
    }

    fn egress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        self.filter::<false>(frames, context);
    }

    fn save(&self) -> Option<Vec<u8>> {
        Some(self.connections.as_ref()?.save(Tick::now().seconds()))
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), Fault> {
        let restored = self.connections.insert(Box::default()).restore(saved, Tick::now().seconds());
        self.apply_rules();
        restored
    }

    fn inherit(&mut self, previous: Box<dyn Stage>) -> Result<(), Fault> {
        let previous: Box<Self> = (previous as Box<dyn Any>).downcast().map_err(|_| "another stage has its name")?;
        self.connections = previous.connections.filter(|_| self.needs() != Needs::Nothing);
        if self.rules != previous.rules {
            self.apply_rules();
        }
        Ok(())
    }
}

impl ConnectionFilter {
    fn filter<const FROM_GUEST: bool>(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        let mut judge = FlowJudge::<FROM_GUEST> {
            rules: &self.rules,
            connections: self.connections.get_or_insert_default(),
            now: context.now.seconds(),
            opened: &self.opened,
            cost: 0,
        };
        judge.judge(frames, context);
        context.charge(judge.cost);
    }

    fn apply_rules(&mut self) {
        if let Some(connections) = &mut self.connections {
            connections.apply_rules(|opener, key| self.rules.allows(opener, key), Tick::now().seconds());
        }
    }
}

/// Judges the frames of one direction.
struct FlowJudge<'a, const FROM_GUEST: bool> {
    rules: &'a FilterRules,
    connections: &'a mut ConnectionTable,
    now: u32,
    opened: &'a [StatCounter; 2],
    cost: u64,
}

impl<const FROM_GUEST: bool> FrameJudge for FlowJudge<'_, FROM_GUEST> {
    #[inline(always)]
    fn usual(&mut self, packet: &IpSummary<'_>) -> GuardVerdict {
        let key = FlowKey::of(packet, Self::FROM);
        let step = FlowStep::of(packet);
        if step == FlowStep::Carry && self.connections.refresh(&self.connections.hashed(key), Self::FROM, self.now) {
            return Ok(());
        }
        self.track(key, step)
    }

    #[inline(never)]
    fn unusual(&mut self, _: Frame<'_>, summary: Option<FrameSummary<'_>>) -> GuardVerdict {
        match summary {
            Some(FrameSummary::Ip(packet)) if !packet.is_source_routed => self.packet(&packet),
            Some(FrameSummary::Arp { .. }) => Ok(()),
            _ if !self.rules.restricts(Self::FROM) => Ok(()),
            Some(FrameSummary::Other) => Self::REFUSED,
            _ => Err(Uncheckable),
        }
    }
}

impl<const FROM_GUEST: bool> FlowJudge<'_, FROM_GUEST> {
    const FROM: FlowEnd = if FROM_GUEST { FlowEnd::Guest } else { FlowEnd::Remote };
    const REFUSED: GuardVerdict = Err(if FROM_GUEST { OutNotAllowed } else { InNotAllowed });

    fn packet(&mut self, packet: &IpSummary<'_>) -> GuardVerdict {
        let Some(fragment) = packet.fragment else { return self.with_header(packet) };
        let fragments = self.connections.hashed(FlowKey::of_fragments(packet, Self::FROM, fragment.id));
        if fragment.offset == 0 {
            self.with_header(packet)?;
            self.connections.expect_fragments(&fragments, Self::FROM, fragment.len, self.now);
        } else if !self.connections.is_expected(&fragments, Self::FROM, fragment, self.now) {
            // Its ports are not known, so only a rule without any can allow it.
            let has_ports = matches!(packet.protocol, TCP | UDP);
            let service = if has_ports { Service::Other } else { fragments.key.service(Self::FROM) };
            return self.by_rules(&fragments.key, service);
        }
        Ok(())
    }

    fn with_header(&mut self, packet: &IpSummary<'_>) -> GuardVerdict {
        let is_link_control = LinkControl::of(packet).is_some_and(|message| message.is_regular(packet));
        if is_link_control || self.is_related_error(packet) { Ok(()) } else { self.usual(packet) }
    }

    /// Whether it tells a packet's sender what became of it, and that packet belongs to a connection.
    fn is_related_error(&mut self, packet: &IpSummary<'_>) -> bool {
        let Some(quoted) = packet.quoted().filter(|quoted| quoted.source == packet.destination) else { return false };
        let flow = self.connections.hashed(FlowKey::of(&quoted, Self::FROM.other()));
        self.connections.find(&flow, self.now).is_some_and(|known| known.phase != FlowPhase::Ended)
    }

    #[inline(never)]
    fn track(&mut self, key: FlowKey, step: FlowStep) -> GuardVerdict {
        self.cost += SEARCH_COST;
        let flow = self.connections.hashed(key);
        let known = if step == FlowStep::Alone { None } else { self.connections.find(&flow, self.now) };
        if let Some(known) = known {
            let has_ended = known.phase == FlowPhase::Ended;
            let is_anew = step == FlowStep::Open && (known.opener != Self::FROM || has_ended || known.is_closed());
            if !is_anew && has_ended {
                return if known.opener == FlowEnd::Guest { Err(OutNotAllowed) } else { Err(InNotAllowed) };
            }
            if !is_anew {
                self.connections.advance(&flow, known, Self::FROM, step, self.now);
                return Ok(());
            }
        }
        self.by_rules(&key, key.service(Self::FROM))?;
        match known {
            Some(known) if known.phase == FlowPhase::Established => return Ok(()),
            Some(known) => self.connections.forget(known),
            None if !matches!(step, FlowStep::Open | FlowStep::Carry) => return Ok(()),
            None => {}
        }
        let opener = self.opener(&key, step);
        self.connections.open(&flow, opener, Self::FROM, self.now);
        self.opened[opener as usize].add(1);
        Ok(())
    }

    /// A TCP connection that is first seen under way, as after a restart, belongs to the rule that names it.
    fn opener(&mut self, key: &FlowKey, step: FlowStep) -> FlowEnd {
        let other = Self::FROM.other();
        if step == FlowStep::Open || key.protocol() != TCP || self.rules.restricts(Self::FROM) {
            return Self::FROM;
        }
        self.cost += self.rules.of(other).rules().len() as u64 * RULE_COST;
        if self.rules.restricts(other) && self.rules.allows(other, key) { other } else { Self::FROM }
    }

    fn by_rules(&mut self, key: &FlowKey, service: Service) -> GuardVerdict {
        let rules = self.rules.of(Self::FROM);
        self.cost += rules.rules().len() as u64 * RULE_COST;
        if rules.allows(key.remote(), service) { Ok(()) } else { Self::REFUSED }
    }
}
