//! The s2h strategy: a setter beside each guest maps its memory, and the switch maps none.
//!
//! A setter is a switch of its own, which forwards by a fixed rule. It shares one [`channel`] a port with the
//! real switch, and speaks the [`protocol`] to it. Neither side trusts the other.
//!
//! This crate is internal to vuswitch and makes no promise of stability.

pub mod channel;
mod grant;
pub mod protocol;
pub mod queues;
pub mod ring;
pub mod setter;
mod switch;
mod urgency;

pub use switch::{InSetter, SetterLauncher};

/// A setter maps the guest, and there bytes are copied, by `setter::CountingCopier`.
pub fn strategy(setter: InSetter) -> Box<dyn vuswitch_vhost_port::GuestMapper> {
    Box::new(setter)
}
