//! What a feature of a port declares.

use std::collections::BTreeMap;

use vuswitch_core::{PortHandle, Stage};
use vuswitch_keys::{Key, KeyError, KeyInfo};

/// Every port has a stage of each feature, which starts as the default and is then given the port's keys.
/// The default must need [nothing](vuswitch_core::Needs::Nothing).
pub(crate) trait Feature: Stage + Default {
    /// Its state is saved under this name, which must never change.
    const NAME: &'static str;
    const KEYS: &'static [Key<Self>];

    /// Called once it has its keys. Here it can ask the port for counters.
    fn attach(&mut self, _port: &PortHandle) {}
}

type GivenKeys = BTreeMap<String, String>;

/// A [`Feature`] without its type, so that all fit in one list.
pub(crate) struct ListedFeature {
    pub name: &'static str,
    pub keys: fn() -> Vec<KeyInfo>,
    pub check: fn(&str, &str) -> Option<Result<String, KeyError>>,
    pub build: fn(&PortHandle, &GivenKeys) -> Box<dyn Stage>,
}

pub(crate) const fn listed<F: Feature>() -> ListedFeature {
    ListedFeature {
        name: F::NAME,
        keys: || F::KEYS.iter().map(|key| key.info).collect(),
        check: |name, value| set(&mut F::default(), name, value),
        build: |port, keys| {
            let mut feature = F::default();
            for (name, value) in keys {
                set(&mut feature, name, value).transpose().expect("a port has only keys that were checked");
            }
            feature.attach(port);
            Box::new(feature)
        },
    }
}

/// Another's key is ignored.
fn set<F: Feature>(feature: &mut F, name: &str, value: &str) -> Option<Result<String, KeyError>> {
    F::KEYS.iter().find(|key| key.info.name == name).map(|key| key.set(feature, value))
}
