//! The MAC-learning bridge.

mod forwarding;
mod learner;
mod loops;
mod owners;
#[cfg(test)]
mod ownership_tests;
mod policies;
mod run;
mod seniority;
mod table;
mod tags;
#[cfg(test)]
mod tests;

pub use forwarding::{Bridge, DEFAULT_ADDRESSES_PER_PORT};
pub use learner::{AddressConflict, ConflictKind};
pub use owners::{AddressUsage, FirstAddress};
pub use seniority::AddressLoss;
pub use table::{AGEING_SECONDS, LearnedAddress};

pub use crate::policy::{Policy, PortIdentity, PortRole, VlanSet, Vlans, Wire};
