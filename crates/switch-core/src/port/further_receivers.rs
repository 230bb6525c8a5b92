//! The ports that get copies of one port's frames, because its stages say so.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::PortId;
use crate::sync::lock;

/// How many ports of a switch have further receivers. While none has, no batch looks for them.
#[derive(Clone, Default)]
pub(crate) struct CopiedPortCount(Arc<AtomicUsize>);

pub(crate) struct FurtherReceivers {
    count: CopiedPortCount,
    has_any: AtomicBool,
    ports: Mutex<Vec<PortId>>,
}

impl FurtherReceivers {
    pub fn new(count: CopiedPortCount) -> Self {
        Self { count, has_any: false.into(), ports: Mutex::default() }
    }

    /// Whether any port of the switch has some.
    #[inline(always)]
    pub fn are_in_use(&self) -> bool {
        self.count.0.load(Relaxed) != 0
    }

    pub fn set(&self, ports: Vec<PortId>) {
        let mut known = lock(&self.ports);
        match (self.has_any.swap(!ports.is_empty(), Relaxed), ports.is_empty()) {
            (false, false) => _ = self.count.0.fetch_add(1, Relaxed),
            (true, true) => _ = self.count.0.fetch_sub(1, Relaxed),
            _ => {}
        }
        *known = ports;
    }

    pub fn visit(&self, mut visit: impl FnMut(PortId)) {
        if self.has_any.load(Relaxed) {
            for &port in lock(&self.ports).iter() {
                visit(port);
            }
        }
    }
}

impl Drop for FurtherReceivers {
    fn drop(&mut self) {
        self.set(Vec::new());
    }
}
