//! Listening sockets in the file system.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, access, fchmod};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, listen, socket_with};
use serde::{Deserialize, Serialize};

use crate::handover::{FdExporter, InheritedFds, SavedFd};
use crate::owner;

const LONGEST_PATH: usize = 107;

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("{0:?} is in use by a running program; stop that, or choose another path")]
    InUse(PathBuf),
    #[error("{0:?} exists and is not a socket; move it away, or choose another path")]
    NotASocket(PathBuf),
    #[error("{0:?} is longer than the {LONGEST_PATH} bytes that a socket's path may have; choose a shorter one")]
    TooLong(PathBuf),
    #[error("cannot create the socket {0:?}: {1}; its folder must exist, and this user must be able to write to it")]
    Create(PathBuf, io::Error),
    #[error("cannot give the socket {0:?} to its group: {1}; this user must be a member of that group")]
    Group(PathBuf, io::Error),
    #[error("cannot open the socket {0:?} to its owner: {1}; put it on a file system with ACLs, or add group=")]
    Owner(PathBuf, io::Error),
}

/// A socket's file, which is removed on drop unless something else has taken its place.
pub struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl SocketFile {
    /// Listens at `path`, in place of a socket that a crash left there. Only this user may connect, and
    /// the members of `group`. The listener does not block.
    pub fn listen(path: &Path, group: Option<u32>) -> Result<(UnixListener, Self), SocketError> {
        Self::listen_as(SocketType::STREAM, path, group)
    }

    /// Like `listen`, for any type of socket that has connections.
    pub fn listen_as(kind: SocketType, path: &Path, group: Option<u32>) -> Result<(UnixListener, Self), SocketError> {
        let address = address(path)?;
        let cannot_create = |error: io::Error| SocketError::Create(path.to_owned(), error);
        remove_if_stale(path)?;
        let socket = unix_socket(kind).map_err(cannot_create)?;
        // The file takes its mode from the socket, so it is never open to others, whatever the umask.
        let bound = fchmod(&socket, Mode::RUSR | Mode::WUSR).and_then(|()| bind(&socket, &address));
        bound.and_then(|()| listen(&socket, 128)).map_err(|error| cannot_create(error.into()))?;
        let file = Self { path: path.to_owned(), identity: identity(path).map_err(cannot_create)? };
        if group.is_some() {
            std::os::unix::fs::lchown(path, None, group)
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o660)))
                .map_err(|error| SocketError::Group(path.to_owned(), error))?;
        }
        Ok((socket.into(), file))
    }
}

/// A listening socket, across an upgrade.
#[derive(Serialize, Deserialize)]
pub struct SavedSocket {
    listener: SavedFd,
    path: PathBuf,
    identity: (u64, u64),
}

impl SocketFile {
    pub fn check_length(path: &Path) -> Result<(), SocketError> {
        if path.as_os_str().len() > LONGEST_PATH { Err(SocketError::TooLong(path.to_owned())) } else { Ok(()) }
    }

    /// Fails if `listen` could not make a file there.
    pub fn check_folder(path: &Path) -> Result<(), SocketError> {
        let folder = path.parent().unwrap_or(path);
        access(folder, Access::WRITE_OK | Access::EXEC_OK)
            .map_err(|error| SocketError::Create(path.to_owned(), error.into()))
    }

    /// Fails if `listen` would find the path taken.
    pub fn check_free(path: &Path) -> Result<(), SocketError> {
        remove_if_stale(path)
    }

    pub fn save(&self, listener: impl AsFd, exporter: &mut FdExporter) -> SavedSocket {
        SavedSocket { listener: exporter.keep(listener), path: self.path.clone(), identity: self.identity }
    }

    pub fn resume(saved: SavedSocket, inherited: &mut InheritedFds) -> io::Result<(UnixListener, Self)> {
        Ok((inherited.claim(saved.listener)?.into(), Self { path: saved.path, identity: saved.identity }))
    }

    /// Lets `owner` connect too, in place of any former one. `has_group` says whether the file has been given a group.
    pub(crate) fn open_to(&self, owner: Option<u32>, has_group: bool) -> Result<(), SocketError> {
        if !self.is_in_place() {
            return Ok(());
        }
        let us = rustix::process::geteuid().as_raw();
        let other = owner.filter(|&owner| owner != us);
        let Err(error) = owner::open_to(&self.path, other, has_group) else { return Ok(()) };
        // Without ACLs, root can give the file away, and a group may include the owner.
        let is_given = std::os::unix::fs::lchown(&self.path, Some(other.unwrap_or(us)), None).is_ok();
        if is_given || has_group { Ok(()) } else { Err(SocketError::Owner(self.path.clone(), error)) }
    }

    /// Whether the path still leads to this socket.
    pub fn is_in_place(&self) -> bool {
        identity(&self.path).is_ok_and(|identity| identity == self.identity)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(crate) fn address(path: &Path) -> Result<SocketAddrUnix, SocketError> {
    SocketFile::check_length(path)?;
    SocketAddrUnix::new(path).map_err(|error| SocketError::Create(path.to_owned(), error.into()))
}

/// The socket does not block.
pub fn connect_without_waiting(address: &SocketAddrUnix) -> io::Result<UnixStream> {
    let socket = unix_socket(SocketType::STREAM)?;
    rustix::net::connect(&socket, address)?;
    Ok(socket.into())
}

/// It does not block.
pub fn unix_socket(kind: SocketType) -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

fn remove_if_stale(path: &Path) -> Result<(), SocketError> {
    let Ok(file) = fs::symlink_metadata(path) else { return Ok(()) };
    if !file.file_type().is_socket() {
        return Err(SocketError::NotASocket(path.to_owned()));
    }
    // A live stream socket rejects a datagram socket for its type, and never hears of the attempt.
    match UnixDatagram::unbound().and_then(|probe| probe.connect(path)) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.raw_os_error() != Some(libc::EPROTOTYPE) => Err(error),
        _ => return Err(SocketError::InUse(path.to_owned())),
    }
    .map_err(|error| SocketError::Create(path.to_owned(), error))
}
