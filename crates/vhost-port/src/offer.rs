//! The features that a port offers.

use vhost::vhost_user::message::VhostUserProtocolFeatures as Protocol;
use vuswitch_virtio_net::Features as F;

const ECN: F = F::all_of(&[F::HOST_ECN, F::GUEST_ECN]);
const TSO: F = F::all_of(&[F::HOST_TSO4, F::HOST_TSO6, F::GUEST_TSO4, F::GUEST_TSO6, ECN]);
const USO: F = F::all_of(&[F::HOST_USO, F::GUEST_USO]);

/// What `disable=` can withhold. Each name takes with it the features that depend on it.
const OPTIONAL: [(&str, F); 12] = [
    ("announce", F::GUEST_ANNOUNCE),
    ("csum", F::all_of(&[F::CSUM, F::GUEST_CSUM, TSO, USO])),
    ("ecn", ECN),
    ("event-idx", F::EVENT_IDX),
    ("in-order", F::IN_ORDER),
    ("indirect", F::INDIRECT_DESC),
    ("mergeable", F::MRG_RXBUF),
    ("mq", F::MQ),
    ("mtu", F::MTU),
    ("packed", F::RING_PACKED),
    ("tso", TSO),
    ("uso", USO),
];

/// The VMM serves the control queue and the status field itself, but some offer them only if we do.
const ALWAYS: F = F::all_of(&[F::STATUS, F::CTRL_VQ, F::LOG_ALL, F::ANY_LAYOUT, F::PROTOCOL_FEATURES, F::VERSION_1]);

/// Bits that are the VMM's own business, and harmless if it passes them on: the MAC address, the
/// control queue's commands and the link speed.
pub(crate) const FRONT_ENDS_OWN: F = F(1 << 2 | 1 << 5 | 1 << 18 | 1 << 19 | 1 << 20 | 1 << 23 | 1 << 63);

/// The features that a port offers: by default, all that work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeatureOffer {
    pub withheld: F,
}

impl FeatureOffer {
    /// The names that `without` knows.
    pub fn optional_features() -> impl Iterator<Item = &'static str> {
        OPTIONAL.into_iter().map(|(name, _)| name)
    }

    /// `None`: no feature has that name.
    pub fn without(self, name: &str) -> Option<Self> {
        let (_, features) = OPTIONAL.into_iter().find(|&(known, _)| known == name)?;
        Some(Self { withheld: self.withheld | features })
    }

    pub fn features(self) -> F {
        OPTIONAL.into_iter().fold(ALWAYS, |all, (_, features)| all | features) & !self.withheld
    }

    /// `may_lack_vmm` adds what User-Mode Linux needs. QEMU's NIC prints a warning if it is offered `CONFIG`.
    pub(crate) fn protocol_features(self, may_lack_vmm: bool) -> Protocol {
        let mut protocol = Protocol::MQ
            | Protocol::LOG_SHMFD
            | Protocol::RARP
            | Protocol::REPLY_ACK
            | Protocol::RESET_DEVICE
            | Protocol::CONFIGURE_MEM_SLOTS
            | Protocol::STATUS;
        protocol.set(Protocol::MTU, self.features().contains(F::MTU));
        protocol.set(Protocol::CONFIG | Protocol::BACKEND_REQ, may_lack_vmm);
        protocol
    }
}
