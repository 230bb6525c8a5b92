//! One query to one of the host's name servers, from a fresh port and under a fresh id.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;

use super::message::DnsQuery;
use crate::router::host::{DatagramKind, HostDatagrams, HostIo, HostStream, Token};
use crate::router::packet::HOP_LIMIT;

/// Strangers can send to the port too.
const MOST_DATAGRAMS: usize = 64;

pub struct UpstreamQuery {
    pub server: SocketAddr,
    id: u16,
    transport: QueryTransport,
}

enum QueryTransport {
    Udp(Rc<dyn HostDatagrams>),
    Tcp { stream: Box<dyn HostStream>, unsent: Vec<u8>, received: Vec<u8> },
}

/// Over TCP, a message follows its length.
pub fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}

/// The first of such messages, if it is whole.
pub fn unframed(bytes: &[u8]) -> Option<&[u8]> {
    let (&len, rest) = bytes.split_first_chunk()?;
    rest.get(..u16::from_be_bytes(len).into())
}

impl UpstreamQuery {
    pub fn start(
        query: &DnsQuery,
        server: SocketAddr,
        is_tcp: bool,
        token: Token,
        host: &mut dyn HostIo,
    ) -> io::Result<Self> {
        let id = host.random() as u16;
        let message = query.relayed(id);
        let transport = if is_tcp {
            QueryTransport::Tcp { stream: host.connect(token, server)?, unsent: framed(&message), received: Vec::new() }
        } else {
            let socket = host.open(token, DatagramKind::Udp, server.is_ipv4())?;
            socket.send(None, server, HOP_LIMIT, &message)?;
            QueryTransport::Udp(socket)
        };
        Ok(Self { server, id, transport })
    }

    /// The answer for the guest. `WouldBlock`: there is none yet.
    pub fn poll(&mut self, query: &DnsQuery, buffer: &mut [u8]) -> io::Result<Vec<u8>> {
        match &mut self.transport {
            QueryTransport::Udp(socket) => {
                for _ in 0..MOST_DATAGRAMS {
                    let incoming = socket.receive(buffer)?;
                    if (incoming.peer.ip(), incoming.peer.port()) != (self.server.ip(), self.server.port()) {
                        continue;
                    }
                    if incoming.error.is_some() {
                        break;
                    }
                    if let Some(answer) = query.adopt(self.id, &buffer[..incoming.len]) {
                        return Ok(answer);
                    }
                }
                Err(ErrorKind::ConnectionRefused.into())
            }
            QueryTransport::Tcp { stream, unsent, received } => loop {
                if let Some(answer) = unframed(received) {
                    return query.adopt(self.id, answer).ok_or(ErrorKind::InvalidData.into());
                }
                let len = if unsent.is_empty() { stream.read(buffer)? } else { stream.write(unsent)? };
                match len {
                    0 => return Err(ErrorKind::UnexpectedEof.into()),
                    _ if unsent.is_empty() => received.extend_from_slice(&buffer[..len]),
                    _ => drop(unsent.drain(..len)),
                }
            },
        }
    }
}
