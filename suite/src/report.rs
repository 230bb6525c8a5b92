//! What the daemon's commands print with `--json`.

use std::collections::BTreeMap;

use serde::Deserialize;

/// One row of `vuswitch ports`.
#[derive(Clone, Debug, Deserialize)]
pub struct TestPortRow {
    pub name: String,
    pub state: String,
    pub strategy: String,
    pub workers: Vec<u32>,
    pub rx_frames: u64,
    pub tx_frames: u64,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
    pub drops: BTreeMap<String, u64>,
    pub swapped: BTreeMap<String, u64>,
    pub copied: BTreeMap<String, u64>,
    pub fault: Option<String>,
    pub mode: Option<String>,
    pub direct_frames: u64,
    pub backlog_frames: u64,
    /// The first release lacks it.
    #[serde(default)]
    pub delayed_frames: u64,
    #[serde(default)]
    stats: Vec<serde_json::Value>,
}

impl TestPortRow {
    /// Frames dropped for one reason.
    pub fn dropped(&self, reason: &str) -> u64 {
        self.drops.get(reason).copied().unwrap_or(0)
    }

    /// A counter, over all its labels.
    pub fn stat(&self, name: &str) -> u64 {
        self.stats.iter().filter(|stat| stat["name"] == name).filter_map(|stat| stat["value"].as_u64()).sum()
    }

    /// Frames dropped for any reason.
    pub fn all_dropped(&self) -> u64 {
        self.drops.values().sum()
    }
}

/// One row of `vuswitch fdb`.
#[derive(Clone, Debug, Deserialize)]
pub struct TestFdbRow {
    pub mac: String,
    pub vlan: u16,
    pub port: String,
    pub age: f64,
}
