//! How a setting of a port declares its key, and the parsers of the usual values.
//!
//! ```
//! use vuswitch_keys::{Key, values};
//!
//! #[derive(Default)]
//! struct Loss {
//!     percent: u8,
//! }
//!
//! const KEYS: &[Key<Loss>] = &[Key::new("loss", "PERCENT", "The share of frames to drop.", |loss, text| {
//!     loss.percent = values::number(text, 0..=100)?;
//!     Ok(())
//! })];
//!
//! let mut loss = Loss::default();
//! KEYS[0].set(&mut loss, "5").unwrap();
//! assert_eq!(loss.percent, 5);
//! ```
//!
//! This crate is internal to vuswitch and makes no promise of stability.

mod error;
mod key;
mod kind;
pub mod rules;
pub mod values;

pub use error::{KeyError, quoted};
pub use key::{Key, KeyInfo, normal_key};
pub use kind::PortKind;
