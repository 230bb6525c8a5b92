//! The s2h strategy: a setter beside each guest maps its memory, and the switch maps none.
//!
//! A setter is a switch of its own, with a wire for a table. It shares one [`channel`] a port with the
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

/// Locks a mutex whose data every holder leaves consistent.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Starts a thread that needs little stack.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new().name(name.to_owned()).stack_size(256 << 10).spawn(work)
}
