//! All the settings of a port, and what follows from them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vuswitch_core::bridge::{PortIdentity, PortRole, Vlans};
use vuswitch_core::{MacAddr, PortSettings};
use vuswitch_host_ports::TapRequest;
use vuswitch_keys::{Key, PortKind, values};

use super::attachment::{Attachment, WITH_SOCKET, parse_user};
use super::kind::AttachmentKind;
use super::policy::{LinkState, PEER, PolicySpec, Trunk};
use super::strategy::StrategyName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortSpec {
    pub name: String,
    pub attachment: Attachment,
    pub settings: PortSettings,
    pub policy: PolicySpec,
    /// Those of the given keys that are features'. Unlike the others, they are compared as text.
    pub feature_keys: BTreeMap<String, String>,
    pub given: GivenKeys,
    /// What `strategy` may name besides the built-in strategies.
    pub custom_strategies: Vec<&'static str>,
    /// The only user whose front end may connect.
    pub owner: Option<u32>,
    pub(super) defaults: DefaultKeys,
    /// The port as it was given, if it has taken any of the defaults since.
    pub(super) without_defaults: Option<Arc<PortSpec>>,
}

/// The keys that a guest's port has unless it is given others, with their values as they are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DefaultKeys(pub(super) Arc<BTreeMap<String, String>>);

/// The keys that were given, with their values as typed. Two ways of typing the same are equal.
#[derive(Clone, Debug, Default, Eq)]
pub struct GivenKeys(pub BTreeMap<String, String>);

impl PartialEq for GivenKeys {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

pub const NAME: Key<PortSpec> = Key::<PortSpec>::new(
    "name",
    "NAME",
    "The port's name. Default: the file name without .sock, or the interface's.",
    |port, text| {
        port.name = values::name(text)?;
        Ok(())
    },
)
.also_for(&[PortKind::VSOCK, PortKind::SHARED])
.not_live();

pub const STRATEGY: Key<PortSpec> =
    Key::<PortSpec>::new("strategy", "copy|remap|s2h", "How frames reach this guest.", |port, text| {
        port.attachment.strategy = StrategyName::parse(text, &port.custom_strategies)?;
        Ok(())
    })
    .only_for(&[PortKind::VHOST_USER, PortKind::VSOCK])
    .not_live();

pub const OWNER: Key<PortSpec> =
    Key::<PortSpec>::new("owner", "USER", "The only user whose VMM may connect.", |port, text| {
        port.owner = values::optional(text, parse_user)?;
        Ok(())
    })
    .only_for(WITH_SOCKET)
    .restriction();

impl PortSpec {
    /// The port with only the keys that it was given itself.
    pub fn own(&self) -> &Self {
        self.without_defaults.as_deref().unwrap_or(self)
    }

    pub fn is_plugged(&self) -> bool {
        self.policy.link != LinkState::Unplugged
    }

    pub fn vlans(&self) -> Vlans {
        if let Some(outer) = self.policy.qinq {
            return Vlans::Tunnel(outer);
        }
        match (self.policy.vlan, &self.policy.trunk) {
            (None, Trunk::None) if self.attachment.kind.side() == PortRole::Uplink => Vlans::All { untagged: 0 },
            (None, Trunk::None) => Vlans::Unnamed,
            (untagged, Trunk::None) => Vlans::Named { untagged, tagged: None },
            (untagged, Trunk::All) => Vlans::All { untagged: untagged.unwrap_or(0) },
            (untagged, Trunk::Listed(tagged)) => Vlans::Named { untagged, tagged: Some(tagged.clone()) },
        }
    }

    pub fn identity(&self) -> PortIdentity {
        let Attachment { kind, path, tenant, .. } = &self.attachment;
        let mut listed: Vec<_> = self.policy.allowed_sources.iter().copied().chain(self.policy.mac).collect();
        if matches!(kind, AttachmentKind::Nat(_)) {
            listed.extend(vuswitch_gateway::GATEWAY_MACS);
        }
        // As `port show` chooses it.
        let named = listed.first().copied();
        let assigned =
            (kind.has_socket() && kind.has_frames()).then(|| named.unwrap_or_else(|| address_of_socket(path)));
        PortIdentity { tenant: tenant.clone(), assigned, listed }
    }

    /// The network that a vsock port has joined, by naming it or by asking for lanes or RDMA.
    pub fn vsock_network(&self) -> Option<Option<String>> {
        let has_joined = self.attachment.kind.vsock()?.has_address() || self.own().policy.network.is_some();
        has_joined.then(|| self.policy.network.clone())
    }

    /// Whether the lanes of a guest may use this `nat` port. They would pass by whatever works on its frames.
    #[cfg(feature = "vsock")]
    pub fn lets_lanes_by(&self, is_guest_isolated: bool) -> bool {
        self.policy.link == LinkState::Up
            && !(self.policy.is_isolated && is_guest_isolated)
            && self.settings.send_rate.is_none()
            && self.feature_keys.values().all(|value| values::is_off(value))
    }

    /// The device of a port in a namespace.
    pub fn tap_request(&self) -> Option<TapRequest> {
        let AttachmentKind::Netns(netns) = &self.attachment.kind else { return None };
        // It stays the same through a restart, so the namespace keeps its lease. Another host may have the same path.
        let derived = netns.path.as_ref().filter(|_| !netns.is_of_a_process()).map(|path| {
            let host = rustix::system::uname();
            address_of_socket(
                &path.join(netns.interface.to_string()).join(OsStr::from_bytes(host.nodename().to_bytes())),
            )
        });
        let mac = self.identity().listed.first().copied().or(derived).map(|mac| mac.0);
        Some(TapRequest { name: netns.interface.to_string(), mac, mtu: self.settings.mtu })
    }

    /// It leaves out the defaults, which may be others when it is read.
    pub fn to_stored(&self) -> StoredPort {
        StoredPort { path: self.attachment.target(), settings: self.own().given.0.clone() }
    }

    /// The keys that were given, for the log.
    pub fn describe(&self) -> String {
        let keys = self.given.0.iter().map(|(key, value)| format!(",{key}={value}"));
        format!("{:?}", self.attachment.target().to_string_lossy() + &*keys.collect::<String>())
    }
}

/// A port as it is stored. Every later version must read this form.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredPort {
    /// See [`Attachment::target`].
    pub path: PathBuf,
    pub settings: BTreeMap<String, String>,
}

impl StoredPort {
    pub fn peer(&self) -> Option<&str> {
        values::unless_none(self.settings.get(PEER.info.name)?)
    }

    /// This port, with the changes that lead from `old` to `new`.
    pub fn rebased(mut self, old: &Self, new: &Self) -> Self {
        self.settings.retain(|key, _| old.settings.get(key) == new.settings.get(key));
        let changed = new.settings.iter().filter(|&(key, value)| old.settings.get(key) != Some(value));
        self.settings.extend(changed.map(|(key, value)| (key.clone(), value.clone())));
        Self { path: new.path.clone(), ..self }
    }
}

/// The address of the guest at a socket's absolute path, unless a key names another. It must never change.
pub fn address_of_socket(path: &Path) -> MacAddr {
    let fnv1a = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = path.as_os_str().as_bytes().iter().fold(0xcbf2_9ce4_8422_2325, fnv1a);
    // Folding lets every bit of the hash count.
    let [.., a, b, c, d, e] = (hash ^ (hash >> 40)).to_be_bytes();
    MacAddr([2, a, b, c, d, e])
}
