//! What other programs may use. All that is public here is promised to keep working.

#[cfg(feature = "vhost-user-backend")]
pub mod backend;
pub mod memory;
pub mod port;
pub mod queue;
pub mod setter;

/// Implements `Debug` for types whose fields are nobody's business.
macro_rules! opaque_debug {
    ($($type:ident),*) => {$(
        impl std::fmt::Debug for $type {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.debug_struct(stringify!($type)).finish_non_exhaustive()
            }
        }
    )*};
}
pub(crate) use opaque_debug;

fn invalid(cause: impl Into<vuswitch_core::Fault>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidInput, cause)
}
