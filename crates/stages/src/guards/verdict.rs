//! Applies a guard's judgement to a batch.

use vuswitch_core::packet::summary::{FrameSummary, IpSummary};
use vuswitch_core::{Frame, FrameGroup, FrameSet, StageContext};

/// What reading a frame costs: by the short cut, and in full.
const USUAL_COST: u64 = 64;
const UNUSUAL_COST: u64 = 512;

/// Why a guard drops a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GuardDrop {
    Uncheckable,
    IpNotAllowed,
    NotARouter,
    InNotAllowed,
    OutNotAllowed,
    AddressLeased,
}

impl GuardDrop {
    const ALL: [Self; 6] = [
        Self::Uncheckable,
        Self::IpNotAllowed,
        Self::NotARouter,
        Self::InNotAllowed,
        Self::OutNotAllowed,
        Self::AddressLeased,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Uncheckable => "uncheckable",
            Self::IpNotAllowed => "ip_not_allowed",
            Self::NotARouter => "not_a_router",
            Self::InNotAllowed => "in_not_allowed",
            Self::OutNotAllowed => "out_not_allowed",
            Self::AddressLeased => "address_leased",
        }
    }
}

pub(super) type GuardVerdict = Result<(), GuardDrop>;

pub(super) trait FrameJudge {
    /// For a packet that [`IpSummary::of_usual`] reads.
    fn usual(&mut self, packet: &IpSummary<'_>) -> GuardVerdict;

    /// For any other frame.
    fn unusual(&mut self, frame: Frame<'_>, summary: Option<FrameSummary<'_>>) -> GuardVerdict;

    #[inline(always)]
    fn verdict(&mut self, frame: Frame<'_>, cost: &mut u64) -> GuardVerdict {
        if let Some(packet) = IpSummary::of_usual(frame) {
            return self.usual(&packet);
        }
        *cost += UNUSUAL_COST;
        self.unusual(frame, FrameSummary::of(frame))
    }

    /// Drops the frames that may not pass.
    #[inline(always)]
    fn judge(&mut self, frames: FrameGroup<'_>, context: &mut StageContext<'_>) {
        let mut dropped = [FrameSet::EMPTY; GuardDrop::ALL.len()];
        let mut cost = frames.len() as u64 * USUAL_COST;
        for (bit, frame) in frames.with_bits() {
            if let Err(reason) = self.verdict(frame, &mut cost) {
                dropped[reason as usize] |= bit;
            }
        }
        context.charge(cost);
        for (frames, reason) in dropped.into_iter().zip(GuardDrop::ALL) {
            if !frames.is_empty() {
                context.drop(frames, reason.name());
            }
        }
    }
}
