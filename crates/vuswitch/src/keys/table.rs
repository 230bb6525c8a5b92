//! The one table of a port's keys: the built-in ones, and then those of the features.

use std::sync::LazyLock;

use vuswitch_keys::{Key, KeyError, KeyInfo, PortKind, ensure};

use super::kind::AttachmentKind;
use super::spec::{self, PortSpec};
use super::{attachment, kind, policy, scheduling, vsock};

/// Returns the value as it is to be stored.
type SetKey = dyn Fn(&mut PortSpec, &str) -> Result<String, KeyError> + Send + Sync;

struct KeyRow {
    info: KeyInfo,
    set: Box<SetKey>,
}

static TABLE: LazyLock<Vec<KeyRow>> = LazyLock::new(|| {
    let mut table = Vec::new();
    table.extend(rows(&[spec::NAME, spec::STRATEGY, spec::OWNER], |port| port));
    table.extend(rows(attachment::KEYS, |port| &mut port.attachment));
    table.extend(rows(policy::KEYS, |port| &mut port.policy));
    table.extend(rows(scheduling::KEYS, |port| &mut port.settings));
    table.extend(rows(kind::KEYS, |port| &mut port.attachment.kind));
    table.extend(rows_of_kind(vuswitch_gateway::KEYS, |kind| match kind {
        AttachmentKind::Nat(settings) => Some(&mut **settings),
        _ => None,
    }));
    table.extend(rows_of_kind(vsock::KEYS, |kind| match kind {
        AttachmentKind::Vsock(settings) => Some(settings),
        _ => None,
    }));
    table.extend(vuswitch_stages::keys().map(feature_row));
    table
});

fn rows<T>(keys: &'static [Key<T>], part_of: fn(&mut PortSpec) -> &mut T) -> impl Iterator<Item = KeyRow> {
    keys.iter().map(move |key| KeyRow { info: key.info, set: Box::new(move |port, text| key.set(part_of(port), text)) })
}

fn rows_of_kind<T>(
    keys: &'static [Key<T>],
    part_of: fn(&mut AttachmentKind) -> Option<&mut T>,
) -> impl Iterator<Item = KeyRow> {
    keys.iter().map(move |key| {
        let set = move |port: &mut PortSpec, text: &str| {
            part_of(&mut port.attachment.kind).map_or(Ok(text.to_owned()), |settings| key.set(settings, text))
        };
        KeyRow { info: key.info, set: Box::new(set) }
    })
}

fn feature_row(info: KeyInfo) -> KeyRow {
    let set = move |port: &mut PortSpec, text: &str| {
        let stored = vuswitch_stages::check(info.name, text)?;
        port.feature_keys.insert(info.name.to_owned(), stored.clone());
        if !info.is_live {
            port.attachment.feature_keys.insert(info.name.to_owned(), stored.clone());
        }
        Ok(stored)
    };
    KeyRow { info, set: Box::new(set) }
}

pub fn all_keys() -> impl Iterator<Item = &'static KeyInfo> + Clone {
    TABLE.iter().map(|row| &row.info)
}

/// The kinds of port that take a key, for the manual.
#[cfg(any(feature = "daemon", test))]
pub fn kinds_of(key: &KeyInfo) -> String {
    let named = key.kinds.unwrap_or(key.further_kinds).iter().map(|kind| kind.name);
    Vec::from_iter(key.kinds.is_none().then_some("Ethernet").into_iter().chain(named)).join(", ")
}

/// The name is in its normal form, here and below.
pub fn find_key(name: &str) -> Option<&'static KeyInfo> {
    all_keys().find(|key| key.name == name)
}

pub fn is_placing_key(name: &str) -> bool {
    find_key(name).is_some_and(|key| key.is_placing)
}

/// The complaint about a key that is none of `known`.
pub fn no_such_key<'a>(key: &str, known: impl Iterator<Item = &'a str> + Clone) -> KeyError {
    let key: String = key.chars().take(40).collect();
    // The first measure favours a common start, and the second forgives two letters that are swapped.
    let measures = [strsim::jaro_winkler, strsim::normalized_damerau_levenshtein];
    let likeness = |known: &&str| measures.map(|measure| (measure(&key, known) * 1000.0) as u32).iter().sum::<u32>();
    let nearest = known.clone().max_by_key(likeness).unwrap_or_default();
    let known = known.collect::<Vec<_>>().join(", ");
    KeyError::new(format_args!("there is no such key; the nearest is {nearest} (the keys are {known})"))
}

impl PortSpec {
    /// Sets one key. Afterwards, `finish` the whole.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), KeyError> {
        let row = TABLE.iter().find(|row| row.info.name == key);
        let row = row.ok_or_else(|| no_such_key(key, all_keys().map(|key| key.name)))?;
        let ours = self.attachment.kind.port_kind();
        let owners = |kinds: &[PortKind]| kinds.iter().map(|kind| kind.name).collect::<Vec<_>>().join(" and ");
        ensure!(
            row.info.suits(ours),
            "{key} is a key of {} ports, and not of {} ports; leave it out",
            row.info.kinds.map_or("Ethernet".to_owned(), owners),
            ours.name
        );
        let stored = (row.set)(self, value.trim())?;
        self.given.0.insert(key.to_owned(), stored);
        Ok(())
    }
}
