//! A port that gets copies of other ports' frames, and takes no other part.

use vuswitch_core::{FrameGroup, Needs, PortId, Stage, StageContext};
use vuswitch_keys::Key;

use crate::feature::{DropAdvice, Feature};

const SENT_BY_MIRROR: &str = "sent_by_mirror";

/// A port's part in mirroring. It follows from the `mirror` keys of all ports.
#[derive(Default)]
pub struct Mirroring {
    pub is_mirror: bool,
    /// The ports that get copies of this one's frames.
    pub mirrors: Vec<PortId>,
}

impl Feature for Mirroring {
    const NAME: &'static str = "mirror";
    /// Its key names other ports, so it is declared with the policy.
    const KEYS: &'static [Key<Self>] = &[];
    const DROP_ADVICE: &'static [DropAdvice] = &[DropAdvice {
        reason: SENT_BY_MIRROR,
        cause: "from it were dropped, because a mirror only receives",
        remedy: "take the addresses off its guest's interface, or set mirror=none",
    }];
}

impl Stage for Mirroring {
    fn needs(&self) -> Needs {
        if self.is_mirror || !self.mirrors.is_empty() { Needs::EveryFrame } else { Needs::Nothing }
    }

    fn ingress(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        if self.is_mirror {
            context.drop(frames.set(), SENT_BY_MIRROR);
        }
    }

    fn further_receivers(&self) -> &[PortId] {
        &self.mirrors
    }
}
