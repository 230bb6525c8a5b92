//! A port that gets only the multicast groups that it has joined. The switch is its querier. See RFC 4541.

mod groups;
mod packets;
#[cfg(test)]
mod tests;

use std::any::Any;

use serde::{Deserialize, Serialize};
use vuswitch_core::{Fault, Frame, FrameGroup, FrameSet, Needs, PortHandle, Stage, StageContext, StatCounter, Tick};
use vuswitch_keys::{Key, values};

use crate::feature::{DropAdvice, Feature};
use groups::{JoinedGroups, MOST_GROUPS, SavedVlanGroups};
use packets::{MulticastPacket, UNTAGGED, needs_joining, queries};

const NOT_JOINED: &str = "not_joined";
const OTHERS_REPORT: &str = "others_report";
/// What the sender is charged for one group of a report or of traffic, and for a pair of queries.
const LOOKUP_COST: u64 = 256;
const QUERY_COST: u64 = 4096;

#[derive(Default)]
pub(crate) struct Snooping {
    is_on: bool,
    is_receiving: bool,
    groups: JoinedGroups,
    queries: StatCounter,
    /// A private copy of the frame that is being read.
    frame: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct SavedSnooping {
    is_receiving: bool,
    vlans: Vec<SavedVlanGroups>,
}

impl Feature for Snooping {
    const NAME: &'static str = "snooping";
    const KEYS: &'static [Key<Self>] = &[Key::new(
        "snooping",
        "on|off",
        "The port gets only the multicast groups that it has joined, and the link-local ones.",
        |stage, text| {
            stage.is_on = values::switch(text)?;
            Ok(())
        },
    )];
    const DROP_ADVICE: &'static [DropAdvice] = &[DropAdvice {
        reason: NOT_JOINED,
        cause: "for it were for multicast groups that it has not joined",
        remedy: "if it needs them, as a multicast router does, set snooping=off",
    }];

    fn attach(&mut self, port: &PortHandle) {
        if self.is_on {
            self.queries = port.counter("multicast_queries", &[]);
        }
    }
}

impl Snooping {
    fn copy(&mut self, frame: Frame<'_>, context: &mut StageContext<'_>) {
        self.frame.resize(frame.len(), 0);
        frame.write_to(self.frame.as_mut_slice().into());
        context.charge(frame.len() as u64);
    }
}

impl Stage for Snooping {
    fn needs(&self) -> Needs {
        if self.is_on { Needs::RoutedFrames } else { Needs::Nothing }
    }

    fn ingress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        for frame in frames.into_iter().filter(|frame| frame.start().is_for_a_group()) {
            let Some(packet) = MulticastPacket::of(frame.head()).filter(|packet| packet.may_be_message) else {
                continue;
            };
            let host = frame.head()[6..].first_chunk().copied().unwrap_or_default();
            self.copy(frame, context);
            let mut has_room = true;
            packet.read_report(&self.frame, |group, interest| {
                has_room &= self.groups.note(packet.tags, host, group, interest);
                context.charge(LOOKUP_COST);
            });
            if !has_room {
                context.log.info(format_args!("it has joined over {MOST_GROUPS} multicast groups, so it gets all"));
            }
        }
    }

    fn egress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        if !self.is_receiving {
            return;
        }
        let mut unwanted = FrameSet::EMPTY;
        let mut reports = FrameSet::EMPTY;
        let mut last = None;
        for (bit, frame) in frames.with_bits().filter(|(_, frame)| frame.start().is_for_a_group()) {
            let Some(packet) = MulticastPacket::of(frame.head()).filter(|packet| needs_joining(packet.group)) else {
                continue;
            };
            if packet.may_be_message {
                self.copy(frame, context);
                if packet.silences_members(&self.frame) {
                    reports |= bit;
                    continue;
                }
            }
            let flow = (packet.tags, packet.group);
            let passes = match last {
                Some((last_flow, passes)) if last_flow == flow => passes,
                _ => {
                    let verdict = self.groups.judge(packet.tags, packet.group, context.now);
                    context.charge(LOOKUP_COST);
                    if verdict.asks {
                        self.queries.add(1);
                        context.charge(QUERY_COST);
                        context.send_to_port(queries(packet.tags));
                    }
                    verdict.passes
                }
            };
            last = Some((flow, passes));
            if !passes {
                unwanted |= bit;
            }
        }
        context.drop(unwanted, NOT_JOINED);
        context.drop(reports, OTHERS_REPORT);
    }

    fn set_receiving(&mut self, is_receiving: bool, now: Tick) -> Vec<Vec<u8>> {
        if self.is_receiving && !is_receiving {
            // Whoever comes next may be another guest.
            self.groups = JoinedGroups::default();
        }
        self.is_receiving = is_receiving;
        if !is_receiving || !self.groups.ask_first(UNTAGGED, now) {
            return Vec::new();
        }
        self.queries.add(1);
        queries(UNTAGGED).into()
    }

    fn save(&self) -> Option<Vec<u8>> {
        let saved = self.is_on.then(|| SavedSnooping { is_receiving: self.is_receiving, vlans: self.groups.save() })?;
        serde_json::to_vec(&saved).ok()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), Fault> {
        let saved: SavedSnooping = serde_json::from_slice(saved)?;
        self.is_receiving = saved.is_receiving;
        self.groups = JoinedGroups::restore(saved.vlans);
        Ok(())
    }

    fn inherit(&mut self, previous: Box<dyn Stage>) -> Result<(), Fault> {
        let previous: Self = *(previous as Box<dyn Any>).downcast().map_err(|_| "another stage has its name")?;
        if self.is_on && previous.is_on {
            *self = previous;
        }
        Ok(())
    }
}
