//! The one way to stand between the core and a guest's transmit queue.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use vuswitch_core::offload::Offloads;
use vuswitch_core::{Batch, Fault, Interrupts, Notifications, Source};

/// Adds something to a transmit queue. Each method's default adds nothing.
pub trait SourceHook: Send + 'static {
    /// In place of [`Source::take`].
    #[inline]
    fn take<'m>(&'m mut self, source: &'m mut dyn Source, into: &mut Batch<'m>) -> Result<(), Fault> {
        source.take(into)
    }

    /// The core is finished with what was taken.
    fn before_give_back(&mut self) {}

    fn before_notify(&mut self, _: &mut Interrupts) {}

    /// Whether the worker may sleep although the source has frames. The hook must then signal its kick later.
    fn may_sleep(&mut self, _: &dyn Source) -> bool {
        false
    }

    /// The source's kick has woken the worker.
    fn kicked(&mut self) {}
}

/// A queue that has no hook pays nothing for this seam.
pub(crate) fn with_hook<H: SourceHook + ?Sized>(source: Box<dyn Source>, hook: Option<Box<H>>) -> Box<dyn Source> {
    match hook {
        Some(hook) => Box::new(HookedSource { source, hook }),
        None => source,
    }
}

struct HookedSource<H: ?Sized> {
    hook: Box<H>,
    source: Box<dyn Source>,
}

impl<H: SourceHook + ?Sized> Source for HookedSource<H> {
    fn requests(&self) -> Offloads {
        self.source.requests()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        self.hook.take(&mut *self.source, into)
    }

    fn give_back(&mut self) {
        self.hook.before_give_back();
        self.source.give_back();
    }
}

impl<H: SourceHook + ?Sized> Notifications for HookedSource<H> {
    fn kick(&self) -> Arc<OwnedFd> {
        self.source.kick()
    }

    fn arm(&mut self) -> bool {
        self.source.arm() || self.hook.may_sleep(&*self.source)
    }

    fn disarm(&mut self) {
        self.hook.kicked();
        self.source.disarm();
    }

    fn notify(&mut self, interrupts: &mut Interrupts) {
        self.hook.before_notify(interrupts);
        self.source.notify(interrupts);
    }
}
