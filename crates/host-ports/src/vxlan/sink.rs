//! Cuts frames to the path, and sends all pieces of one flow in one system call.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg, setsockopt, sockopt};
use rustix::net::sockopt::{
    Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery, ip_mtu, ipv6_mtu, set_ip_mtu_discover, set_ipv6_mtu_discover,
};
use socket2::{Domain, Socket, Type};
use vuswitch_core::offload::{Converter, Offloads, offload_within};
use vuswitch_core::{
    BatchStore, Budget, Delivered, Fault, Frame, FrameGroup, Interrupts, Notifications, Sink, StatCounter, Tick,
    flow_hash,
};
use vuswitch_port_runtime::lock;

use super::receiver::{HAS_VNI, HEADER};
use crate::events::{EpollKick, LinkEvents};

/// Each has a port of its own, by which routers and the far end's NIC spread the flows.
const SOURCE_SOCKETS: usize = 4;
/// What the kernel takes in one call, over either version of IP.
const MOST_SEGMENTS: usize = 64;
const LONGEST_SEND: usize = 65_507;
/// The kernel grants no more than its `wmem_max`.
const SOCKET_BUFFER: usize = 1 << 20;
/// A path that has become narrower fails a send, but nothing tells of one that has become wider.
const MTU_LIFETIME: Duration = Duration::from_secs(1);

/// Why the sockets must be opened anew, as after a change of the host's address.
pub type SharedFailure = Arc<Mutex<Option<io::Error>>>;

pub fn connect([local, peer]: [SocketAddr; 2]) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(peer), Type::DGRAM.nonblocking(), None)?;
    // Nobody may fragment VXLAN (RFC 7348).
    match peer {
        SocketAddr::V4(_) => set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?,
        SocketAddr::V6(_) => set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO)?,
    }
    setsockopt(&socket, sockopt::SndBuf, &SOCKET_BUFFER)?;
    socket.bind(&local.into())?;
    socket.connect(&peer.into())?;
    Ok(socket)
}

/// The longest frame that one datagram takes to that peer.
pub fn longest_frame(socket: &Socket, peer: IpAddr) -> usize {
    let (mtu, ip_header) = if peer.is_ipv4() { (ip_mtu(socket), 20) } else { (ipv6_mtu(socket), 40) };
    (mtu.unwrap_or(1280).clamp(576, 65_535) as usize - ip_header - 8).min(LONGEST_SEND) - HEADER
}

pub struct VxlanSink {
    datagrams: DatagramWriter,
    peer: IpAddr,
    longest: usize,
    mtu_expires: Tick,
    too_long: StatCounter,
    store: BatchStore,
    converter: Converter,
    kick: EpollKick,
    /// The socket that the kick watches.
    armed: Option<usize>,
    events: Arc<LinkEvents>,
    failure: SharedFailure,
}

/// Gathers datagrams of one size for one socket. A shorter one ends them.
struct DatagramWriter {
    sockets: Vec<Socket>,
    header: [u8; HEADER],
    buffer: Box<[u8]>,
    socket: usize,
    len: usize,
    size: usize,
    /// The frames that are whole once the buffer is sent, and whether it starts in the middle of one.
    pending: Delivered,
    is_continuation: bool,
    /// Not every device can finish the checksums of segments.
    can_segment: bool,
    unheard: StatCounter,
}

impl DatagramWriter {
    /// Adds a frame, or a piece of one that `is_first` or not. An error is that of those before it.
    fn push(&mut self, frame: Frame<'_>, socket: usize, is_first: bool, done: &mut Delivered) -> Result<(), Errno> {
        let len = HEADER + frame.len();
        let has_room = self.len + len <= LONGEST_SEND && self.len < MOST_SEGMENTS * self.size;
        if self.len > 0
            && !(has_room
                && self.can_segment
                && socket == self.socket
                && len <= self.size
                && self.len.is_multiple_of(self.size))
        {
            self.flush(done)?;
        }
        if self.len == 0 {
            self.socket = socket;
            self.size = len;
            self.is_continuation = !is_first;
        }
        let (header, bytes) = self.buffer[self.len..][..len].split_at_mut(HEADER);
        header.copy_from_slice(&self.header);
        frame.write_to(bytes.into());
        self.len += len;
        Ok(())
    }

    fn flush(&mut self, done: &mut Delivered) -> Result<(), Errno> {
        let bytes = &self.buffer[..std::mem::take(&mut self.len)];
        let pending = std::mem::take(&mut self.pending);
        let size = self.size as u16;
        let segments = [ControlMessage::UdpGsoSegments(&size)];
        let control = if bytes.len() > self.size { &segments[..] } else { &[] };
        let send = || {
            sendmsg::<()>(
                self.sockets[self.socket].as_raw_fd(),
                &[IoSlice::new(bytes)],
                control,
                MsgFlags::empty(),
                None,
            )
        };
        if !bytes.is_empty() {
            match send() {
                // It is about an earlier datagram, which found the far end's port closed.
                Err(Errno::ECONNREFUSED) => {
                    self.unheard.add(1);
                    send()
                }
                outcome => outcome,
            }?;
        }
        done.frames += pending.frames;
        done.bytes += pending.bytes;
        done.refused += pending.refused;
        Ok(())
    }
}

impl VxlanSink {
    pub fn new(
        ends: [SocketAddr; 2],
        vni: u32,
        [too_long, unheard]: [StatCounter; 2],
        events: Arc<LinkEvents>,
        failure: SharedFailure,
    ) -> io::Result<Self> {
        let [_, high, middle, low] = vni.to_be_bytes();
        let datagrams = DatagramWriter {
            sockets: (0..SOURCE_SOCKETS).map(|_| connect(ends)).collect::<io::Result<_>>()?,
            header: [HAS_VNI, 0, 0, 0, high, middle, low, 0],
            buffer: vec![0; LONGEST_SEND].into(),
            socket: 0,
            len: 0,
            size: 0,
            pending: Delivered::default(),
            is_continuation: false,
            can_segment: true,
            unheard,
        };
        Ok(Self {
            datagrams,
            peer: ends[1].ip(),
            longest: 0,
            mtu_expires: Tick(0),
            too_long,
            store: BatchStore::default(),
            converter: Converter::default(),
            kick: EpollKick::when_writable()?,
            armed: None,
            events,
            failure,
        })
    }

    /// Says whether the path's MTU has changed.
    fn measure_path(&mut self) -> bool {
        self.mtu_expires = Tick::now() + MTU_LIFETIME;
        let longest = longest_frame(&self.datagrams.sockets[self.datagrams.socket], self.peer);
        std::mem::replace(&mut self.longest, longest) != longest
    }

    fn send(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Errno> {
        let datagrams = &mut self.datagrams;
        for frame in group {
            let socket = flow_hash(frame.head()) as usize % SOURCE_SOCKETS;
            let Some(offload) = offload_within(frame, self.longest) else {
                datagrams.flush(done)?;
                self.too_long.add(1);
                done.counted_by_sink += 1;
                continue;
            };
            if !offload.is_requested() {
                datagrams.push(frame, socket, true, done)?;
            } else {
                let batch = self.store.open(Budget::FULL);
                batch.push_pieces(offload, frame.pieces());
                let mut outcome = Ok(());
                let mut is_first = true;
                let malformed = self.converter.convert(batch.snapshot(), Offloads::empty(), |pieces| {
                    for piece in pieces.into_iter().filter(|piece| piece.len() <= self.longest) {
                        outcome =
                            outcome.and_then(|()| datagrams.push(piece, socket, std::mem::take(&mut is_first), done));
                    }
                });
                outcome?;
                if malformed > 0 {
                    datagrams.pending.refused += 1;
                    continue;
                }
            }
            datagrams.pending.frames += 1;
            datagrams.pending.bytes += frame.len();
        }
        datagrams.flush(done)
    }
}

impl Sink for VxlanSink {
    fn accepts(&self) -> Offloads {
        Offloads::all()
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        if self.mtu_expires <= Tick::now() {
            self.measure_path();
        }
        while let Err(error) = self.send(group.after(done.taken()), done) {
            // A frame of which a part has gone is not sent again.
            let is_lost = self.datagrams.is_continuation;
            done.refused += usize::from(is_lost);
            match error {
                Errno::EAGAIN => break,
                Errno::EMSGSIZE | Errno::EINVAL if self.measure_path() => {}
                Errno::EIO if std::mem::take(&mut self.datagrams.can_segment) => {}
                Errno::ENETUNREACH | Errno::EINVAL | Errno::EADDRNOTAVAIL => {
                    done.refused += group.len() - done.taken();
                    *lock(&self.failure) = Some(error.into());
                    self.events.wake();
                }
                _ => done.refused += usize::from(!is_lost),
            }
        }
        Ok(())
    }
}

impl Notifications for VxlanSink {
    fn kick(&self) -> Arc<OwnedFd> {
        self.kick.fd()
    }

    fn arm(&mut self) -> bool {
        self.disarm();
        self.kick.arm(&self.datagrams.sockets[*self.armed.insert(self.datagrams.socket)])
    }

    fn disarm(&mut self) {
        if let Some(socket) = self.armed.take() {
            self.kick.disarm(&self.datagrams.sockets[socket]);
        }
    }

    fn notify(&mut self, _: &mut Interrupts) {}
}
