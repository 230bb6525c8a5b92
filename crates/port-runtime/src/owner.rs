//! Keeps a port to the front ends of one user.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{XattrFlags, lsetxattr};

/// Who may connect to a port, and who has.
#[derive(Clone, Copy, Default)]
pub(crate) struct PortUsers {
    pub owner: Option<u32>,
    /// The front end's. It is not known for a connection from a binary that did not note it.
    pub connected: Option<u32>,
}

impl PortUsers {
    /// The user of a front end that is connected, but may not be any more.
    pub fn stranger(self) -> Option<u32> {
        self.connected.filter(|&user| self.owner.is_some_and(|owner| owner != user))
    }
}

/// Who made the other end of the connection, as the kernel tells.
pub(crate) fn user_of(connection: &UnixStream) -> u32 {
    // Unlike rustix, nix accepts the process id 0 of a peer in another namespace.
    let credentials = nix::sys::socket::getsockopt(connection, nix::sys::socket::sockopt::PeerCredentials);
    // No owner has this number.
    credentials.map_or(u32::MAX, |credentials| credentials.uid())
}

/// Replaces a file's access list, which takes no privilege. Its own user may use it, and its group if `has_group`.
pub(crate) fn open_to(path: &Path, user: Option<u32>, has_group: bool) -> io::Result<()> {
    const VERSION: u32 = 2;
    const FILES_USER: u16 = 0x01;
    const NAMED_USER: u16 = 0x02;
    const FILES_GROUP: u16 = 0x04;
    const MASK: u16 = 0x10;
    const OTHERS: u16 = 0x20;
    const READ_WRITE: u16 = 6;
    const NO_ID: u32 = u32::MAX;
    let entries = [
        Some((FILES_USER, READ_WRITE, NO_ID)),
        user.map(|user| (NAMED_USER, READ_WRITE, user)),
        Some((FILES_GROUP, if has_group { READ_WRITE } else { 0 }, NO_ID)),
        user.map(|_| (MASK, READ_WRITE, NO_ID)),
        Some((OTHERS, 0, NO_ID)),
    ];
    let mut list = VERSION.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries.into_iter().flatten() {
        list.extend(tag.to_le_bytes());
        list.extend(permissions.to_le_bytes());
        list.extend(id.to_le_bytes());
    }
    Ok(lsetxattr(path, "system.posix_acl_access", &list, XattrFlags::empty())?)
}
