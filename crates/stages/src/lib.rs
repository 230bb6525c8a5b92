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

use std::any::Any;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;

pub use feature::{DropAdvice, Feature};
use feature::{ListedFeature, listed};
pub use guards::gateway;
use vuswitch_core::{PortHandle, Stages};
use vuswitch_keys::{KeyError, KeyInfo, rules, values};

/// In the order in which they see what a port sends. They see what it is sent in reverse.
const FEATURES: &[ListedFeature] = &[
    listed::<capture::CaptureStage>(),
    listed::<mirror::Mirroring>(),
    listed::<snooping::Snooping>(),
    listed::<guards::SourceGuard>(),
    listed::<gateway::GatewayGuard>(),
    listed::<guards::ConnectionFilter>(),
    listed::<flood_rate::FloodRate>(),
    listed::<receive_rate::ReceiveRate>(),
    listed::<impairment::Impairment>(),
];

/// The keys that limit whom a port may talk to.
pub const FILTER_KEYS: [&str; 2] = ["allow-in", "allow-out"];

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

/// Puts a stage that follows from the keys of other ports in its place among those that [`build`] has made.
pub fn install<F: Feature>(stages: &mut Stages, feature: F) {
    if let Some(place) = stages.iter_mut().find_map(|(_, stage)| (&mut **stage as &mut dyn Any).downcast_mut()) {
        *place = feature;
    }
}

/// Whether a port with these keys has `router=on`.
pub fn is_router(keys: &BTreeMap<String, String>) -> bool {
    keys.get(guards::ROUTER).is_some_and(|value| values::switch(value).unwrap_or(false))
}

/// The one IPv4 address that a port with these keys may use, if `allow-ip` leaves it no other.
pub fn only_address(keys: &BTreeMap<String, String>) -> Option<Ipv4Addr> {
    let prefixes = rules::prefixes(keys.get(guards::ALLOW_IP)?).ok()?;
    let mut of_v4 = prefixes.iter().filter_map(|it| if let rules::IpNet::V4(it) = it { Some(it) } else { None });
    of_v4.next().filter(|prefix| prefix.prefix_len() == 32 && of_v4.next().is_none()).map(|prefix| prefix.addr())
}

pub fn drop_advice() -> impl Iterator<Item = DropAdvice> {
    FEATURES.iter().flat_map(|feature| feature.drop_advice).copied()
}

/// Compiles the manual's example of a feature.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/internals/contributing.md")]
struct ContributingPage;
