//! What a feature of a port declares.

use std::collections::BTreeMap;

use vuswitch_core::{PortHandle, Stage};
use vuswitch_keys::{Key, KeyError, KeyInfo};

/// Every port has a stage of each feature, which starts as the default and is then given the port's keys.
/// The default must need [nothing](vuswitch_core::Needs::Nothing).
pub trait Feature: Stage + Default {
    /// Its state is saved under this name, which must never change.
    const NAME: &'static str;
    const KEYS: &'static [Key<Self>];
    /// For each of its reasons to drop frames.
    const DROP_ADVICE: &'static [DropAdvice] = &[];

    /// Called once it has its keys. Here it can ask the port for counters.
    fn attach(&mut self, _port: &PortHandle) {}
}

/// What `doctor` says of a port that drops frames: "12 recent frames `cause`; `remedy`".
#[derive(Clone, Copy)]
pub struct DropAdvice {
    pub reason: &'static str,
    pub cause: &'static str,
    pub remedy: &'static str,
}

/// A [`Feature`] without its type, so that all fit in one list.
pub(crate) struct ListedFeature {
    pub name: &'static str,
    pub drop_advice: &'static [DropAdvice],
    pub keys: fn() -> Vec<KeyInfo>,
    pub check: fn(&str, &str) -> Option<Result<String, KeyError>>,
    pub build: fn(&PortHandle, &BTreeMap<String, String>) -> Box<dyn Stage>,
}

pub(crate) const fn listed<F: Feature>() -> ListedFeature {
    ListedFeature {
        name: F::NAME,
        drop_advice: F::DROP_ADVICE,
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
