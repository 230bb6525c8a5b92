//! Runs a port's stages.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use arrayvec::ArrayVec;

use super::further_receivers::{CopiedPortCount, FurtherReceivers};
use crate::sync::lock;
use crate::{Needs, Pacer, Routes, Stage, StageContext, Stages, Tick};

/// In the order of egress.
pub(crate) type Pacers<'a> = ArrayVec<&'a mut dyn Pacer, 8>;

#[derive(Clone, Copy)]
pub(super) enum StageHook<'a> {
    Ingress,
    Routed(&'a Routes),
    /// Both of the next two, for a port without pacers.
    Egress,
    BeforePacing,
    AfterPacing,
}

pub(crate) struct Pipeline {
    /// The most that any stage needs.
    needs: AtomicU8,
    stages: Mutex<Stages>,
    pub further_receivers: FurtherReceivers,
}

impl Pipeline {
    pub fn new(copied_ports: CopiedPortCount) -> Self {
        Self { needs: 0.into(), stages: Mutex::default(), further_receivers: FurtherReceivers::new(copied_ports) }
    }

    #[inline(always)]
    pub fn needs(&self, least: Needs) -> bool {
        self.needs.load(Relaxed) >= least as u8
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut Stages) -> R) -> R {
        let mut stages = lock(&self.stages);
        let result = change(&mut stages);
        self.needs.store(stages.iter().map(|(_, stage)| stage.needs() as u8).max().unwrap_or(0), Relaxed);
        self.further_receivers.set(stages.iter().flat_map(|(_, stage)| stage.further_receivers()).copied().collect());
        result
    }

    /// Returns the frames that the stages send the port.
    pub fn set_receiving(&self, is_receiving: bool, now: Tick) -> Vec<Vec<u8>> {
        active(&mut lock(&self.stages)).flat_map(|stage| stage.set_receiving(is_receiving, now)).collect()
    }

    /// Calls the hook of each stage that is not idle, with the frames that those before it have kept.
    pub(super) fn run(&self, hook: StageHook<'_>, context: &mut StageContext<'_>) {
        let mut stages = lock(&self.stages);
        match hook {
            StageHook::Ingress => active(&mut stages).for_each(|stage| stage.ingress(context.kept_frames(), context)),
            StageHook::Routed(routes) => {
                active(&mut stages).for_each(|stage| stage.routed(context.kept_frames(), routes, context));
            }
            StageHook::Egress => {
                egress(&mut stages, context);
                departing(&mut stages, context);
            }
            StageHook::BeforePacing => egress(&mut stages, context),
            StageHook::AfterPacing => departing(&mut stages, context),
        }
    }

    pub fn with_pacers<R>(&self, work: impl FnOnce(Pacers<'_>) -> R) -> R {
        work(lock(&self.stages).iter_mut().rev().filter_map(|(_, stage)| stage.pacer()).collect())
    }
}

fn active(stages: &mut Stages) -> impl DoubleEndedIterator<Item = &mut Box<dyn Stage>> {
    stages.iter_mut().map(|(_, stage)| stage).filter(|stage| stage.needs() != Needs::Nothing)
}

fn egress(stages: &mut Stages, context: &mut StageContext<'_>) {
    for stage in active(stages).rev() {
        stage.egress(context.kept_frames(), context);
    }
}

fn departing(stages: &mut Stages, context: &mut StageContext<'_>) {
    for stage in active(stages).rev() {
        stage.departing(context.kept_frames(), context);
    }
}
