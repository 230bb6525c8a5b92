//! A virtio-net device behind the protocol.

use std::io;

use vhost::vhost_user::message::VhostUserProtocolFeatures as Protocol;
use vuswitch_core::{Fault, PortQueues};
use vuswitch_virtio_net::{ByteMover, ControlQueue, Features, NicQueues, QueueSetup, SourceHook};
use vuswitch_virtqueue::Backing;

use crate::device::VirtioDevice;
use crate::offer::{FRONT_ENDS_OWN, FeatureOffer};

/// `M` is how frames get into its guest's buffers.
pub struct VhostNic<M> {
    queues: NicQueues<M>,
    offer: FeatureOffer,
}

impl<M: ByteMover + Clone> VhostNic<M> {
    pub fn new(queues: PortQueues, offer: FeatureOffer, mover: M) -> Self {
        Self { queues: NicQueues::new(queues, mover), offer }
    }
}

impl<M: ByteMover + Clone> VirtioDevice for VhostNic<M> {
    fn core(&self) -> &PortQueues {
        &self.queues.core
    }

    fn core_mut(&mut self) -> &mut PortQueues {
        &mut self.queues.core
    }

    fn features(&self) -> Features {
        self.offer.features()
    }

    fn front_ends_features(&self) -> Features {
        FRONT_ENDS_OWN
    }

    fn protocol_features(&self, may_lack_vmm: bool) -> Protocol {
        self.offer.protocol_features(may_lack_vmm)
    }

    fn config_space(&self) -> Vec<u8> {
        const LINK_UP: u16 = 1;
        const PAIRS: u16 = 1;
        const ETHERNET_MTU: u16 = 1500;
        // The driver chooses its own address (5.1.4). It must not find the MTU invalid: Linux then negotiates again,
        // and User-Mode Linux loses the feature with which it stops rings.
        let mtu = self.core().port().settings().mtu.unwrap_or(ETHERNET_MTU);
        [&[0; 6][..], &LINK_UP.to_le_bytes(), &PAIRS.to_le_bytes(), &mtu.to_le_bytes()].concat()
    }

    fn start(
        &mut self,
        setup: QueueSetup,
        files: &mut dyn Iterator<Item = Backing<'_>>,
        hook: Option<Box<dyn SourceHook>>,
    ) -> Result<(), Fault> {
        Ok(self.queues.start(setup, files, hook)?)
    }

    fn start_control(&mut self, setup: QueueSetup) -> Result<Box<dyn ControlQueue>, Fault> {
        Ok(self.queues.start_control(setup)?)
    }

    fn fail(&mut self, number: u16, cause: Fault) {
        self.queues.fail(number, cause);
    }

    fn inject(&mut self, frame: Vec<u8>) -> io::Result<()> {
        self.queues.inject(frame)
    }

    fn position(&self, number: u16) -> Option<u16> {
        self.queues.position(number)
    }

    fn pause(&mut self, number: u16) -> Option<u16> {
        self.queues.pause(number)
    }

    fn stop(&mut self, number: u16) {
        self.queues.stop(number);
    }

    fn are_all_stopped(&self) -> bool {
        self.queues.are_all_stopped()
    }
}
