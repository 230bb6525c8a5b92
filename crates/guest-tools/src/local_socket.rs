//! The socket between a program and the agent. It calls the kernel directly, past the library's own wrappers.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix, SocketFlags, SocketType, connect, recvmsg, sendmsg, socket_with,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vuswitch_guest_abi::local::{AGENT_SOCKET, LONGEST_PACKET};

/// The agent gives up on the switch well before this.
pub const AGENT_PATIENCE: Duration = Duration::from_secs(6);
const MOST_DESCRIPTORS: usize = 2;

pub struct LocalSocket(pub OwnedFd);

impl LocalSocket {
    pub fn unconnected() -> io::Result<(OwnedFd, SocketAddrUnix)> {
        let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((socket, SocketAddrUnix::new_abstract_name(AGENT_SOCKET.as_bytes())?))
    }

    pub fn to_agent() -> io::Result<Self> {
        let (socket, address) = Self::unconnected()?;
        let socket = Self(socket);
        socket.set_patience(Some(AGENT_PATIENCE))?;
        retry_on_intr(|| connect(&socket.0, &address))?;
        // Anybody can take an abstract name.
        let is_root = socket_peercred(&socket.0)?.uid.is_root();
        if is_root { Ok(socket) } else { Err(io::Error::other("its socket belongs to a user other than root")) }
    }

    pub fn set_patience(&self, patience: Option<Duration>) -> io::Result<()> {
        Ok([Timeout::Send, Timeout::Recv].into_iter().try_for_each(|it| set_socket_timeout(&self.0, it, patience))?)
    }

    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// A hang-up is an `UnexpectedEof`.
    pub fn receive<M: DeserializeOwned>(&self) -> io::Result<(M, Vec<OwnedFd>)> {
        let mut bytes = vec![0; LONGEST_PACKET];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive = || recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC);
        let len = retry_on_intr(receive)?.bytes;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        Ok((serde_json::from_slice(&bytes[..len])?, descriptors))
    }
}
