//! Notices a guest whose memory is not shared.
//!
//! With `share=off`, QEMU sends a memory table that looks valid, but the guest's writes go to private
//! copies of its pages. The only sign is a kick for rings that, to us, were never touched.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use vuswitch_core::offload::Offloads;
use vuswitch_core::{Batch, Bells, Fault, PortLog, Source, Wake};
use vuswitch_virtio_net::QueueSetup;

/// `pair` is the receive and the transmit ring, and `source` reads the second.
pub(crate) fn watch(source: Box<dyn Source>, pair: [QueueSetup; 2], log: &PortLog) -> Box<dyn Source> {
    if !pair.iter().all(QueueSetup::looks_unused) {
        return source;
    }
    // Front ends start a ring with a kick of their own, which must not count. The worker looks at the ring
    // before it waits, so a real kick is not lost. If there is none, the read fails at once.
    crate::poller::clear(&pair[1].kick);
    Box::new(Watched { source, pair: Some(pair), log: log.clone() })
}

struct Watched {
    source: Box<dyn Source>,
    /// Until the first kick.
    pair: Option<[QueueSetup; 2]>,
    log: PortLog,
}

impl Wake for Watched {
    fn kick(&self) -> Arc<OwnedFd> {
        self.source.kick()
    }

    fn arm(&mut self) -> bool {
        self.source.arm()
    }

    fn disarm(&mut self) {
        if self.pair.take().is_some_and(|pair| pair.iter().all(QueueSetup::looks_unused)) {
            self.log.warn(format_args!(
                "the guest kicks, but its rings stay empty, so its memory is not shared; restart QEMU with \
                 -object memory-backend-memfd,id=ram,size=...,share=on -machine memory-backend=ram"
            ));
        }
        self.source.disarm();
    }

    fn notify(&mut self, bells: &mut Bells) {
        self.source.notify(bells);
    }
}

impl Source for Watched {
    fn requests(&self) -> Offloads {
        self.source.requests()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        self.source.take(into)
    }

    fn give_back(&mut self) {
        self.source.give_back();
    }
}
