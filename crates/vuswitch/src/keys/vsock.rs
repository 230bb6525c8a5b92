//! The keys of a vsock port.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use vuswitch_keys::{Key, KeyError, PortKind, ensure, values};

const FIRST_CID: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VsockSettings {
    pub cid: u32,
    pub host: Option<PathBuf>,
    pub has_lanes: bool,
    pub has_rdma: bool,
}

impl Default for VsockSettings {
    fn default() -> Self {
        Self { cid: FIRST_CID, host: None, has_lanes: false, has_rdma: false }
    }
}

type VsockKey = Key<VsockSettings>;

const VSOCK: &[PortKind] = &[PortKind::VSOCK];

pub const KEYS: &[VsockKey] = &[
    VsockKey::new(
        "cid",
        "3|10.0.2.15",
        "The guest's vsock address. For lanes and RDMA it is the guest's IPv4 address. Default: 3.",
        |port, text| {
            let cid = text.parse().ok().or_else(|| text.parse::<Ipv4Addr>().ok().map(u32::from));
            port.cid = cid.filter(|cid| (FIRST_CID..u32::MAX).contains(cid)).ok_or_else(|| {
                KeyError::new(format_args!("use a number from {FIRST_CID} to {}, or an IPv4 address", u32::MAX - 1))
            })?;
            Ok(())
        },
    )
    .only_for(VSOCK)
    .not_live(),
    VsockKey::new(
        "host",
        "PATH|none",
        "The Unix socket by which the host calls the guest. The guest's calls to port N go to PATH_N.",
        |port, text| {
            port.host = values::unless_none(text).map(PathBuf::from);
            Ok(())
        },
    )
    .only_for(VSOCK)
    .naming_a_file()
    .not_live(),
    VsockKey::new(
        "lanes",
        "on|off",
        "Carries the TCP and UDP of programs under vuswitch-guest. Default: off.",
        |port, text| {
            port.has_lanes = values::switch(text)?;
            Ok(())
        },
    )
    .only_for(VSOCK)
    .not_live(),
    VsockKey::new(
        "rdma",
        "on|off",
        "Carries the RDMA of programs under vuswitch-guest. Default: off.",
        |port, text| {
            port.has_rdma = values::switch(text)?;
            Ok(())
        },
    )
    .only_for(VSOCK)
    .not_live(),
];

impl VsockSettings {
    /// Whether its CID stands for an IPv4 address.
    pub fn has_address(&self) -> bool {
        self.has_lanes || self.has_rdma
    }

    pub(super) fn check(&self) -> Result<(), KeyError> {
        ensure!(
            !self.has_address() || !matches!(Ipv4Addr::from(self.cid).octets()[0], 0 | 127 | 224..),
            "lanes and RDMA find a guest by its IPv4 address; give that as its CID, as in cid=10.0.2.15"
        );
        Ok(())
    }
}
