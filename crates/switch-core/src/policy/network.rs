//! Broadcast domains, and their numbers.

use std::collections::HashMap;
use std::sync::Arc;

use crate::MAX_PORTS;

/// A network keeps its number as long as it has handles. The default is the one without a name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub(crate) id: u16,
    handles: Option<Arc<()>>,
}

impl Network {
    pub(crate) const UNNAMED: Self = Self { id: 0, handles: None };
    /// Stands for every network for which no number was left.
    pub(crate) const EXCESS: Self = Self { id: u16::MAX, handles: None };
}

#[derive(Default)]
pub(crate) struct NetworkRegistry {
    by_name: HashMap<String, Network>,
    free: Vec<u16>,
}

impl NetworkRegistry {
    pub fn get(&mut self, name: &str) -> Network {
        if let Some(network) = self.by_name.get(name) {
            return network.clone();
        }
        // Seldom, so that each new name costs the same.
        if self.free.is_empty() && self.by_name.len().is_multiple_of(MAX_PORTS) {
            let unused = self.by_name.extract_if(|_, it| it.handles.iter().all(|it| Arc::strong_count(it) == 1));
            self.free.extend(unused.map(|(_, network)| network.id));
        }
        match self.free.pop().unwrap_or(self.by_name.len() as u16 + 1) {
            u16::MAX => Network::EXCESS,
            id => self.by_name.entry(name.to_owned()).or_insert(Network { id, handles: Some(Arc::new(())) }).clone(),
        }
    }
}
