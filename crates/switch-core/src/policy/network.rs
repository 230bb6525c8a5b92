//! Broadcast domains, and their numbers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;

/// A network lasts as long as its handles. The default is the one without a name.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub(crate) id: u16,
    _lease: Option<Arc<NetworkLease>>,
}

impl Network {
    pub(crate) const UNNAMED: Self = Self { id: 0, _lease: None };
    /// Stands for every network for which no number was left.
    pub(crate) const EXCESS: Self = Self { id: u16::MAX, _lease: None };
}

impl PartialEq for Network {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Network {}

#[derive(Debug)]
struct NetworkLease {
    name: String,
    id: u16,
    registry: NetworkRegistry,
}

impl Drop for NetworkLease {
    fn drop(&mut self) {
        let mut numbers = lock(&self.registry.0);
        numbers.free.push(self.id);
        // The name may have been given another number since its last handle went.
        if numbers.by_name.get(&self.name).is_some_and(|lease| lease.strong_count() == 0) {
            numbers.by_name.remove(&self.name);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct NetworkRegistry(Arc<Mutex<NetworkNumbers>>);

#[derive(Debug, Default)]
struct NetworkNumbers {
    by_name: HashMap<String, Weak<NetworkLease>>,
    free: Vec<u16>,
    highest: u16,
}

impl NetworkRegistry {
    pub fn get(&self, name: &str) -> Network {
        let mut numbers = lock(&self.0);
        if let Some(lease) = numbers.by_name.get(name).and_then(Weak::upgrade) {
            return Network { id: lease.id, _lease: Some(lease) };
        }
        let id = numbers.free.pop().unwrap_or(numbers.highest + 1);
        if id == Network::EXCESS.id {
            return Network::EXCESS;
        }
        numbers.highest = numbers.highest.max(id);
        let lease = Arc::new(NetworkLease { name: name.to_owned(), id, registry: self.clone() });
        numbers.by_name.insert(name.to_owned(), Arc::downgrade(&lease));
        Network { id, _lease: Some(lease) }
    }
}
