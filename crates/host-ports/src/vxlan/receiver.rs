//! The socket that a switch's tunnels share. Whichever source reads it sorts the datagrams by sender and VNI.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use vuswitch_core::offload::PlainHeaders;
use vuswitch_core::{PortHandle, StatCounter, eventfd};
use vuswitch_port_runtime::lock;

use crate::events::EpollKick;

pub const HEADER: usize = 8;
pub const HAS_VNI: u8 = 0x08;
pub const STRANGER: &str = "stranger";
const LONGEST_DATAGRAM: usize = 1 << 16;
/// The kernel grants no more than its `rmem_max`, unless the switch has `CAP_NET_ADMIN`.
const SOCKET_BUFFER: usize = 4 << 20;
/// What waits for a port that is not reading, as one over its `send-rate`.
const MOST_INBOX_BYTES: usize = 1 << 20;
const INBOX_CHARGE: usize = 64;
/// How many datagrams a source reads for others, before it gives up its turn.
const READS_FOR_OTHERS: usize = 16;

/// By their local address.
static RECEIVERS: Mutex<BTreeMap<SocketAddr, Weak<VxlanReceiver>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TunnelEnd {
    pub peer: IpAddr,
    pub vni: u32,
}

/// Datagrams of one tunnel that the kernel has put together. All but the last have the same size.
#[derive(Default)]
pub struct DatagramRun {
    bytes: Vec<u8>,
    /// The part of `bytes` that has not been read.
    start: usize,
    end: usize,
    pub size: usize,
}

impl DatagramRun {
    fn of(bytes: &[u8], size: usize) -> Self {
        Self { bytes: bytes.to_vec(), start: 0, end: bytes.len(), size }
    }

    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// A sender on this host leaves its large frames whole, and `size` is then that of the segments within.
    pub fn is_one_large_frame(&self) -> bool {
        let frame = self.unread().get(HEADER..).unwrap_or_default();
        self.unread().len() > self.size && PlainHeaders::of(frame).is_some_and(|it| it.stated_len(frame) == frame.len())
    }

    /// With their VXLAN headers.
    pub fn datagrams(&self) -> impl Iterator<Item = &[u8]> {
        self.unread().chunks(if self.is_one_large_frame() { usize::MAX } else { self.size.max(1) })
    }

    pub fn skip(&mut self, bytes: usize) {
        self.start = self.end.min(self.start.saturating_add(bytes));
    }
}

struct TunnelQueue {
    runs: VecDeque<DatagramRun>,
    charged: usize,
    signal: Arc<OwnedFd>,
    strangers: StatCounter,
    overflows: StatCounter,
}

pub struct VxlanReceiver {
    socket: Arc<OwnedFd>,
    /// Held while the socket is read, which keeps each tunnel's frames in order.
    tunnels: Mutex<BTreeMap<TunnelEnd, TunnelQueue>>,
    /// The kicks of the sources that wait. Only the first watches the socket, or a datagram would wake them all.
    waiting: Mutex<VecDeque<Arc<EpollKick>>>,
}

pub fn bind(at: SocketAddr) -> io::Result<OwnedFd> {
    let socket = Socket::new(Domain::for_address(at), Type::DGRAM.nonblocking(), None)?;
    if at.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)
        .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER))?;
    setsockopt(&socket, sockopt::UdpGroSegment, &true)?;
    socket.bind(&at.into())?;
    Ok(socket.into())
}

impl VxlanReceiver {
    /// The one at that address, for which `open` makes a socket if there is none yet.
    pub fn at(local: SocketAddr, open: impl FnOnce(SocketAddr) -> io::Result<OwnedFd>) -> io::Result<Arc<Self>> {
        let mut all = lock(&RECEIVERS);
        all.retain(|_, receiver| receiver.strong_count() > 0);
        if let Some(receiver) = all.get(&local).and_then(Weak::upgrade) {
            return Ok(receiver);
        }
        let receiver =
            Arc::new(Self { socket: Arc::new(open(local)?), tunnels: Mutex::default(), waiting: Mutex::default() });
        all.insert(local, Arc::downgrade(&receiver));
        Ok(receiver)
    }

    pub fn join(
        self: Arc<Self>,
        end: TunnelEnd,
        unread: Vec<(Vec<u8>, usize)>,
        port: &PortHandle,
    ) -> io::Result<TunnelInbox> {
        let signal = Arc::new(eventfd::create()?);
        let [strangers, overflows] =
            [STRANGER, "host_dropped"].map(|reason| port.counter("drops", &[("reason", reason)]));
        let mut queue = TunnelQueue { runs: VecDeque::new(), charged: 0, signal: signal.clone(), strangers, overflows };
        unread.iter().for_each(|(bytes, size)| queue.push(bytes, *size));
        let mut tunnels = lock(&self.tunnels);
        if tunnels.contains_key(&end) {
            return Err(io::Error::other("another switch of this program has that tunnel; give it another vni="));
        }
        tunnels.insert(end, queue);
        drop(tunnels);
        Ok(TunnelInbox(TunnelReader { receiver: self, end, signal, current: Arc::default() }))
    }

    /// Returns the sender.
    fn read(&self, run: &mut DatagramRun) -> Option<IpAddr> {
        run.bytes.resize(LONGEST_DATAGRAM, 0);
        let mut control = [0; 32];
        let parts = &mut [IoSliceMut::new(&mut run.bytes)];
        let message =
            recvmsg::<SockaddrStorage>(self.socket.as_raw_fd(), parts, Some(&mut control), MsgFlags::empty()).ok()?;
        let size = message
            .cmsgs()
            .ok()?
            .find_map(|it| if let ControlMessageOwned::UdpGroSegments(size) = it { Some(size) } else { None });
        let sender = message.address?;
        run.start = 0;
        run.end = message.bytes;
        run.size = size.map_or(message.bytes, |size| size as usize);
        sender.as_sockaddr_in().map(|it| it.ip().into()).or(sender.as_sockaddr_in6().map(|it| it.ip().into()))
    }
}

impl TunnelQueue {
    fn push(&mut self, bytes: &[u8], size: usize) {
        if self.charged + bytes.len() + INBOX_CHARGE > MOST_INBOX_BYTES {
            return self.overflows.add(bytes.len().div_ceil(size.max(1)) as u64);
        }
        if self.runs.is_empty() {
            eventfd::signal(&self.signal);
        }
        self.charged += bytes.len() + INBOX_CHARGE;
        self.runs.push_back(DatagramRun::of(bytes, size));
    }
}

fn vni_of(datagram: &[u8]) -> Option<u32> {
    let &[flags, _, _, _, high, middle, low, _] = datagram.first_chunk::<HEADER>()?;
    (flags & HAS_VNI != 0).then_some(u32::from_be_bytes([0, high, middle, low]))
}

/// A tunnel's place at its socket, until this is dropped.
pub struct TunnelInbox(TunnelReader);

impl TunnelInbox {
    pub fn reader(&self) -> TunnelReader {
        self.0.clone()
    }

    pub fn socket(&self) -> &OwnedFd {
        self.0.socket()
    }

    /// What has left the socket, and has not entered the switch.
    pub fn unread(&self) -> Vec<(Vec<u8>, usize)> {
        let current = lock(&self.0.current);
        let tunnels = lock(&self.0.receiver.tunnels);
        let runs = [&*current].into_iter().chain(tunnels.get(&self.0.end).into_iter().flat_map(|queue| &queue.runs));
        runs.filter(|run| !run.unread().is_empty()).map(|run| (run.unread().to_vec(), run.size)).collect()
    }
}

impl Drop for TunnelInbox {
    fn drop(&mut self) {
        lock(&self.0.receiver.tunnels).remove(&self.0.end);
    }
}

#[derive(Clone)]
pub struct TunnelReader {
    receiver: Arc<VxlanReceiver>,
    end: TunnelEnd,
    /// For datagrams that another source has read.
    pub signal: Arc<OwnedFd>,
    pub current: Arc<Mutex<DatagramRun>>,
}

impl TunnelReader {
    pub fn socket(&self) -> &OwnedFd {
        &self.receiver.socket
    }

    /// Has this kick, or that of another source, tell of the next datagram. `false`: the socket must be polled.
    pub fn arm(&self, kick: &Arc<EpollKick>) -> bool {
        let mut waiting = lock(&self.receiver.waiting);
        if waiting.is_empty() && !kick.arm(self.socket()) {
            return false;
        }
        if !waiting.iter().any(|other| Arc::ptr_eq(other, kick)) {
            waiting.push_back(kick.clone());
        }
        true
    }

    pub fn disarm(&self, kick: &Arc<EpollKick>) {
        let mut waiting = lock(&self.receiver.waiting);
        let Some(place) = waiting.iter().position(|other| Arc::ptr_eq(other, kick)) else { return };
        waiting.remove(place);
        if place == 0 {
            kick.disarm(self.socket());
            // This source may not come back, as under a `send-rate`.
            while waiting.pop_front_if(|next| !next.arm(self.socket())).is_some() {}
        }
    }

    pub fn has_unread(&self) -> bool {
        !lock(&self.current).unread().is_empty()
            || lock(&self.receiver.tunnels).get(&self.end).is_some_and(|it| !it.runs.is_empty())
    }

    /// Replaces a run that has been read by the tunnel's next, and says whether there is one.
    pub fn next(&self, run: &mut DatagramRun) -> bool {
        let mut tunnels = lock(&self.receiver.tunnels);
        for _ in 0..READS_FOR_OTHERS {
            if let Some(queue) = tunnels.get_mut(&self.end)
                && let Some(next) = queue.runs.pop_front()
            {
                queue.charged -= next.unread().len() + INBOX_CHARGE;
                *run = next;
                return true;
            }
            let Some(peer) = self.receiver.read(run) else { break };
            let first = run.datagrams().next().and_then(vni_of).map(|vni| TunnelEnd { peer, vni });
            let is_one_tunnel =
                first.is_some_and(|first| run.datagrams().all(|datagram| vni_of(datagram) == Some(first.vni)));
            if is_one_tunnel && first == Some(self.end) {
                return true;
            }
            for datagram in run.datagrams().take(if is_one_tunnel { 1 } else { usize::MAX }) {
                let (bytes, size) = if is_one_tunnel { (run.unread(), run.size) } else { (datagram, datagram.len()) };
                match vni_of(datagram).and_then(|vni| tunnels.get_mut(&TunnelEnd { peer, vni })) {
                    Some(queue) => queue.push(bytes, size),
                    None => count_strangers(&tunnels, peer, bytes.len().div_ceil(size.max(1))),
                }
            }
            run.skip(usize::MAX);
        }
        run.skip(usize::MAX);
        false
    }
}

/// At a tunnel to their sender if there is one, since its VNI is then likely to be wrong.
fn count_strangers(tunnels: &BTreeMap<TunnelEnd, TunnelQueue>, peer: IpAddr, count: usize) {
    let to_sender = tunnels.range(TunnelEnd { peer, vni: 0 }..=TunnelEnd { peer, vni: u32::MAX }).next();
    if let Some((_, queue)) = to_sender.or(tunnels.first_key_value()) {
        queue.strangers.add(count as u64);
    }
}
