//! The name server. It knows the guests and the host's `/etc/hosts`, and relays the rest.

mod local;
pub mod lookup;
mod message;
pub mod resolver;
pub mod session;
mod upstream;
