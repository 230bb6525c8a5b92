//! How front ends attach to a port.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use vuswitch_keys::{Key, KeyError, PortKind, ensure, normal_key, values};
use vuswitch_vhost_port::FeatureOffer;

use super::kind::AttachmentKind;
use super::strategy::StrategyName;

/// Unlike a port's other settings, this cannot change under a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub kind: AttachmentKind,
    /// Absolute, or empty if the kind has no socket.
    pub path: PathBuf,
    pub role: SocketRole,
    pub group: Option<u32>,
    pub strategy: StrategyName,
    pub setter: SetterHome,
    pub offer: FeatureOffer,
    pub tenant: Option<String>,
    /// `None` for the default.
    pub swap_from: Option<u16>,
    /// Those of the port's feature keys that are not live.
    pub feature_keys: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketRole {
    Listen,
    Connect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetterHome {
    Child,
    /// A child under `SCHED_FIFO`.
    Fifo,
    /// The setter connects to the port's socket, in place of the VMM.
    External,
}

type AttachmentKey = Key<Attachment>;

pub(super) const WITH_SOCKET: &[PortKind] = &[PortKind::VHOST_USER, PortKind::STREAM, PortKind::VSOCK];

pub const SOCKET: AttachmentKey = AttachmentKey::new(
    "socket",
    "listen|connect",
    "Whether the switch listens on the socket, or connects to a VMM that does. Default: listen.",
    |port, text| {
        port.role = values::choice(text, &[("listen", SocketRole::Listen), ("connect", SocketRole::Connect)])?;
        Ok(())
    },
)
.only_for(WITH_SOCKET)
.not_live();

pub const GROUP: AttachmentKey =
    AttachmentKey::new("group", "GROUP", "Who besides the switch's user may connect to the socket.", |port, text| {
        port.group = values::optional(text, parse_group)?;
        Ok(())
    })
    .only_for(&[PortKind::VHOST_USER, PortKind::STREAM, PortKind::VSOCK, PortKind::SHARED])
    .not_live();

pub const SETTER: AttachmentKey = AttachmentKey::new(
    "setter",
    "child|fifo|external",
    "Where s2h runs the guest's setter. Default: child.",
    |port, text| {
        use SetterHome::{Child, External, Fifo};
        port.setter = values::choice(text, &[("child", Child), ("fifo", Fifo), ("external", External)])?;
        Ok(())
    },
)
.only_for(&[PortKind::VHOST_USER])
.not_live();

pub const KEYS: &[AttachmentKey] = &[
    AttachmentKey::new("swap-from", "BYTES", "The shortest frame that remap swaps. Default: 1024.", |port, text| {
        port.swap_from = values::number_or_auto(text, 0..=u16::MAX)?;
        Ok(())
    })
    .only_for(&[PortKind::VHOST_USER])
    .not_live(),
    SETTER,
    AttachmentKey::new("tenant", "NAME", "Ports of one tenant trust each other.", |port, text| {
        port.tenant = values::optional(text, values::name)?;
        Ok(())
    })
    .only_for(&[PortKind::VHOST_USER, PortKind::NETNS, PortKind::IN_PROCESS])
    .not_live(),
    SOCKET,
    GROUP,
    AttachmentKey::new("disable", "packed+uso", "Features not to offer.", |port, text| {
        port.offer = offer_without(text)?;
        Ok(())
    })
    .only_for(&[PortKind::VHOST_USER])
    .not_live(),
];

impl Attachment {
    pub(super) fn new(kind: AttachmentKind, strategy: StrategyName) -> Self {
        Self {
            // Other kinds have none, and must not differ when the default changes. `check` refuses s2h for vsock.
            strategy: if kind == AttachmentKind::VhostUser || kind.vsock().is_some() && strategy == StrategyName::S2h {
                strategy
            } else {
                StrategyName::default()
            },
            kind,
            path: PathBuf::new(),
            role: SocketRole::Listen,
            group: None,
            setter: SetterHome::Child,
            offer: FeatureOffer::default(),
            tenant: None,
            swap_from: None,
            feature_keys: BTreeMap::new(),
        }
    }

    /// The path in its shortest form: a socket's is limited in length, and the daemon never leaves its folder.
    pub fn socket_path(&self) -> &Path {
        let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
        here.and_then(|here| self.path.strip_prefix(here).ok()).unwrap_or(&self.path)
    }

    /// What a spec of it starts with.
    pub fn target(&self) -> PathBuf {
        match (&self.kind, self.kind.interface()) {
            (AttachmentKind::VhostUser, _) => self.path.clone(),
            (AttachmentKind::Netns(netns), _) => {
                format!("netns:{}", netns.path.clone().unwrap_or_default().display()).into()
            }
            (AttachmentKind::Vxlan(tunnel), _) => format!("vxlan:{}", tunnel.peer).into(),
            (kind, Some(interface)) => format!("{}:{interface}", kind.name()).into(),
            (kind, None) if kind.has_path() => format!("{}:{}", kind.name(), self.path.display()).into(),
            (kind, None) => kind.name().into(),
        }
    }

    /// Whether a port that runs with this can change to `other`, and keep what it is attached to.
    pub fn can_become(&self, other: &Self) -> bool {
        self.kind
            .gateway()
            .zip(other.kind.gateway())
            .map_or_else(|| self == other, |(ours, theirs)| ours.can_become(theirs))
    }

    pub(super) fn check(&self) -> Result<(), KeyError> {
        self.kind.check()?;
        ensure!(
            self.kind.vsock().is_none() || self.strategy != StrategyName::S2h,
            "a vsock port maps its guest's memory into the switch, which s2h is meant to avoid; to allow that, add \
             strategy=copy"
        );
        let host = self.kind.vsock().and_then(|vsock| vsock.host.as_ref());
        ensure!(host != Some(&self.path), "host= is the socket of the port itself; choose another path");
        let is_ours = self.role == SocketRole::Listen;
        ensure!(is_ours || self.group.is_none(), "with socket=connect the VMM owns the socket; leave out group=");
        ensure!(self.setter == SetterHome::Child || self.strategy == StrategyName::S2h, "setter= needs strategy=s2h");
        ensure!(
            self.setter != SetterHome::External || is_ours && self.tenant.is_none(),
            "an external setter connects to the switch, and serves one port; leave out socket=connect and tenant="
        );
        Ok(())
    }
}

pub fn parse_group(text: &str) -> Result<u32, KeyError> {
    let by_name = nix::unistd::Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw());
    let by_number = text.parse().ok().filter(|&id| id != u32::MAX);
    by_name.or(by_number).ok_or_else(|| KeyError::new("there is no such group; use a group's name or number"))
}

pub(super) fn parse_user(text: &str) -> Result<u32, KeyError> {
    let by_name = nix::unistd::User::from_name(text).ok().flatten().map(|user| user.uid.as_raw());
    let by_number = text.parse().ok().filter(|&id| id != u32::MAX);
    by_name.or(by_number).ok_or_else(|| KeyError::new("there is no such user; use a user's name or number"))
}

fn offer_without(features: &str) -> Result<FeatureOffer, KeyError> {
    let unknown = || KeyError::new(format_args!("{}, joined by +", values::one_of(FeatureOffer::optional_features())));
    let mut names = values::items(features).filter_map(values::unless_none).map(normal_key);
    names.try_fold(FeatureOffer::default(), |offer, name| offer.without(&name).ok_or_else(unknown))
}
