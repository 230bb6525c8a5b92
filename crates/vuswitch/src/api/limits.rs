//! The limit on open descriptors.

use rustix::process::{Resource, getrlimit};

/// A listener, a connection, a memory file, four eventfds for one queue pair, and one to stop its thread.
const DESCRIPTORS_A_PORT: u64 = 8;
const DESCRIPTORS_BESIDES: u64 = 32;

/// What to tell the user if this many ports cannot all be connected.
pub fn descriptor_shortage(ports: usize) -> Option<String> {
    let needed = ports as u64 * DESCRIPTORS_A_PORT + DESCRIPTORS_BESIDES;
    let limit = getrlimit(Resource::Nofile).current.filter(|&limit| limit < needed)?;
    Some(format!(
        "{ports} connected ports need about {needed} file descriptors, but the limit is {limit}; raise it with \
         `ulimit -n`, or with LimitNOFILE= in the systemd unit"
    ))
}
