//! The optional features of a port. Each is one module, and one entry of `FEATURES`.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

pub mod capture;
mod feature;
mod flood_rate;
mod guards;
mod impairment;
pub mod mirror;
mod receive_rate;
mod snooping;
#[cfg(test)]
mod testing;
mod token_bucket;

use std::collections::BTreeMap;

pub use feature::{DropAdvice, Feature};
use feature::{ListedFeature, listed};
use vuswitch_core::{PortHandle, Stages};
use vuswitch_keys::{KeyError, KeyInfo};

/// In the order in which they see what a port sends. They see what it is sent in reverse.
const FEATURES: &[ListedFeature] = &[
    listed::<capture::CaptureStage>(),
    listed::<mirror::Mirroring>(),
    listed::<snooping::Snooping>(),
    listed::<guards::SourceGuard>(),
    listed::<guards::ConnectionFilter>(),
    listed::<flood_rate::FloodRate>(),
    listed::<receive_rate::ReceiveRate>(),
    listed::<impairment::Impairment>(),
];

/// The keys of all features.
pub fn keys() -> impl Iterator<Item = KeyInfo> {
    FEATURES.iter().flat_map(|feature| (feature.keys)())
}

/// Checks the value of one of those keys, and returns it as it is to be saved.
pub fn check(key: &str, value: &str) -> Result<String, KeyError> {
    FEATURES.iter().find_map(|feature| (feature.check)(key, value)).unwrap_or_else(|| Ok(value.to_owned()))
}

/// The stages of a port with these keys, whose values have passed [`check`].
pub fn build(port: &PortHandle, keys: &BTreeMap<String, String>) -> Stages {
    FEATURES.iter().map(|feature| (feature.name, (feature.build)(port, keys))).collect()
}

pub fn drop_advice() -> impl Iterator<Item = DropAdvice> {
    FEATURES.iter().flat_map(|feature| feature.drop_advice).copied()
}

/// Compiles the manual's example of a feature.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/contributing.md")]
struct ContributingPage;
