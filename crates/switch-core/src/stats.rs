//! A port's named counters. The core passes them on without knowing what they count.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

type Labels = Vec<(String, String)>;

/// A reading of a [`StatCounter`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub name: String,
    pub labels: Labels,
    pub value: u64,
}

impl Stat {
    /// The name under which stages count what they drop, with the label `reason`.
    pub const DROPS: &str = "drops";
}

/// Clones are the same counter.
#[derive(Clone, Default)]
pub struct StatCounter(Arc<AtomicU64>);

impl StatCounter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct PortStats(Mutex<BTreeMap<(String, Labels), StatCounter>>);

impl PortStats {
    pub fn counter(&self, name: &str, labels: &[(&str, &str)]) -> StatCounter {
        let labels = labels.iter().map(|&(label, value)| (label.to_owned(), value.to_owned())).collect();
        lock(&self.0).entry((name.to_owned(), labels)).or_default().clone()
    }

    /// The counters that are not zero.
    pub fn read(&self) -> Vec<Stat> {
        let read = |((name, labels), counter): (&(String, Labels), &StatCounter)| Stat {
            name: name.clone(),
            labels: labels.clone(),
            value: counter.0.load(Relaxed),
        };
        lock(&self.0).iter().map(read).filter(|stat| stat.value != 0).collect()
    }
}
