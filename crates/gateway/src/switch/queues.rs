//! The queues between a switch and its gateway.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use arc_swap::ArcSwap;
use vuswitch_core::offload::Offloads;
use vuswitch_core::{Delivered, Fault, FrameGroup, Interrupts, Notifications, PortId, PortQueues, Sink};
use vuswitch_strategy_s2h::channel::{Channel, RingId};
use vuswitch_strategy_s2h::queues::{ChannelSide, RingSink, RingSource};

use crate::protocol::trailer;

/// A port that may send to a gateway.
pub struct SenderPort<'a> {
    pub id: PortId,
    pub name: &'a str,
    pub is_uplink: bool,
}

/// By their ports' numbers, what follows their frames. Clones are the same.
#[derive(Clone, Default)]
pub struct SenderTrailers(Arc<ArcSwap<Vec<Vec<u8>>>>);

impl SenderTrailers {
    pub fn set<'a>(&self, ports: impl Iterator<Item = SenderPort<'a>>) {
        let mut trailers = Vec::new();
        for SenderPort { id, name, is_uplink } in ports {
            trailers.resize(trailers.len().max(id.index() + 1), Vec::new());
            trailers[id.index()] = trailer(name, is_uplink);
        }
        self.0.store(Arc::new(trailers));
    }
}

pub fn start(queues: &mut PortQueues, channel: &Arc<Channel>, trailers: SenderTrailers) {
    queues.start_sink(0, Box::new(GatewaySink { ring: RingSink::new(channel.clone(), RingId::ToSetter), trailers }));
    queues.start_source(1, Box::new(RingSource::new(channel.clone(), RingId::ToSwitch, GatewaySide)));
}

struct GatewaySide;

impl ChannelSide for GatewaySide {
    fn share_core(&self, _: &Channel, _: &mut Interrupts) {}
}

struct GatewaySink {
    ring: RingSink,
    trailers: SenderTrailers,
}

impl Notifications for GatewaySink {
    fn kick(&self) -> Arc<OwnedFd> {
        self.ring.kick()
    }

    fn arm(&mut self) -> bool {
        self.ring.arm()
    }

    fn disarm(&mut self) {
        self.ring.disarm();
    }

    fn notify(&mut self, interrupts: &mut Interrupts) {
        self.ring.notify(interrupts);
    }
}

impl Sink for GatewaySink {
    fn accepts(&self) -> Offloads {
        Offloads::all() - Offloads::USO
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        self.deliver_from(&[], group, done)
    }

    fn deliver_from(&mut self, senders: &[PortId], group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        /// The child ignores a frame that has it.
        const NOBODY: &[u8] = &[0, 0];
        let trailers = self.trailers.0.load();
        self.ring.deliver_with(group, done, |place| {
            let trailer = senders.get(place).or(senders.last()).and_then(|sender| trailers.get(sender.index()));
            trailer.filter(|trailer| !trailer.is_empty()).map_or(NOBODY, Vec::as_slice)
        })
    }
}
