//! What a vsock port and its gateway's child say to each other. Both outlast an upgrade, so these are stored forms.
//!
//! The child judges each destination, opens the socket and lends it. It keeps a copy until it hears that the connection
//! has ended, for its quotas, its flow log and later changes of its rules. Each message is one packet of JSON.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vuswitch_port_runtime::send_message;

use crate::protocol::FlowOutcome;

/// The child numbers its offers from here, and the port its requests below it.
pub const FIRST_OFFER: u64 = 1 << 63;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaneRequest {
    /// Answered by `Socket` or `Declined`.
    Open {
        id: u64,
        is_udp: bool,
        source_port: u16,
        to: SocketAddrV4,
    },
    /// The guest has not taken that offer, and no byte of it was touched.
    Returned {
        id: u64,
    },
    Ended {
        id: u64,
        sent: u64,
        received: u64,
        outcome: FlowOutcome,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaneAnswer {
    /// With a socket that may still be connecting.
    Socket { id: u64 },
    /// With the client of a forward.
    Offer { id: u64, from: SocketAddrV4, port: u16 },
    /// It may also come later, if the rules change.
    Declined { id: u64, reason: String },
}

/// One end of a pair of sequenced-packet sockets. Nothing here waits.
pub struct LaneSocket(pub OwnedFd);

impl LaneSocket {
    pub fn send(&self, message: &impl Serialize, socket: Option<BorrowedFd<'_>>) -> io::Result<()> {
        Ok(send_message(&self.0, [&serde_json::to_vec(message)?, &[]], socket.as_slice())?)
    }

    /// The descriptor is missing if this process could open no more.
    pub fn receive<M: DeserializeOwned>(&self) -> io::Result<(M, Option<OwnedFd>)> {
        let mut bytes = [0; 1024];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let len = recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?.bytes;
        let socket = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((serde_json::from_slice(&bytes[..len])?, socket))
    }
}

impl AsFd for LaneSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
