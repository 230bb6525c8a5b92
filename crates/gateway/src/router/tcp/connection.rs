//! The end of a connection that faces the guest, with an account of its memory.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{TcpPacket, TcpRepr};
use vuswitch_core::{MacAddr, Tick};

use super::buffers::{BufferSide, SocketBuffers};
use super::send_window::{SendWindow, is_before};
use super::stack::{LONGEST_TIMEOUT, SegmentRoute, stack_time};
use crate::router::context::RouterContext;
use crate::router::packet::WholePacket;

const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
/// A guest that has been restarted answers a keep-alive with a reset.
const KEEP_ALIVE: Duration = Duration::from_secs(600);
/// How long a guest may be paused.
const LONGEST_SILENCE: Duration = Duration::from_secs(2 * 3600);
/// A guest that asked for less would cost the switch a thousand segments for each frame.
const SHORTEST_SEGMENT: u16 = 200;
const PAGE: usize = 4096;

pub struct GuestConnection {
    /// It borrows `buffers`, so it comes first and is dropped first.
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    buffers: SocketBuffers,
    mac: MacAddr,
    window: SendWindow,
    /// How far its clock has been put forward, which is how smoltcp is made to retransmit.
    lead: Duration,
    /// Sequence numbers of the guest: where its buffer was last released, what has left that, and the highest seen.
    released_to: u32,
    passed_to: u32,
    received_to: u32,
    /// How much has entered the other buffer since it was last released.
    queued: usize,
    /// It has sent a segment since its SYN.
    has_scaled_window: bool,
    /// Both sides have sent their FIN, and had it acknowledged.
    pub is_complete: bool,
}

impl GuestConnection {
    pub fn new(mac: MacAddr, buffer_size: usize) -> io::Result<Self> {
        let buffers = SocketBuffers::new(buffer_size)?;
        // SAFETY: each side is lent once, to a socket that the order of the fields drops first.
        let lend = |side| SocketBuffer::new(unsafe { buffers.lend(side) });
        let mut socket = Socket::new(lend(BufferSide::FromGuest), lend(BufferSide::ToGuest));
        // The programs at the two ends have made these choices already.
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(stack_time(KEEP_ALIVE)));
        socket.set_timeout(Some(stack_time(HANDSHAKE_TIME)));
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle = sockets.add(socket);
        let window = SendWindow::new(buffers.size);
        Ok(Self {
            sockets,
            handle,
            buffers,
            mac,
            window,
            lead: Duration::ZERO,
            released_to: 0,
            passed_to: 0,
            received_to: 0,
            queued: 0,
            has_scaled_window: false,
            is_complete: false,
        })
    }

    fn socket(&self) -> &Socket<'static> {
        self.sockets.get(self.handle)
    }

    fn socket_mut(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    pub fn listen(&mut self, at: SocketAddr) -> io::Result<()> {
        self.socket_mut().listen(at).map_err(io::Error::other)
    }

    pub fn connect(&mut self, from: SocketAddr, guest: SocketAddr, cx: &mut RouterContext) -> io::Result<()> {
        self.socket_mut().connect(cx.stack.context(), guest, from).map_err(io::Error::other)
    }

    /// Whether the guest has reset it, or has been silent for too long.
    pub fn is_lost(&self) -> bool {
        !self.is_complete && matches!(self.socket().state(), State::Closed | State::Listen)
    }

    /// Whether the guest has sent its FIN, and all before that has been passed on.
    pub fn is_drained(&self) -> bool {
        let has_fin =
            matches!(self.socket().state(), State::CloseWait | State::LastAck | State::Closing | State::TimeWait);
        (has_fin || self.is_complete) && self.socket().recv_queue() == 0
    }

    pub fn unacknowledged(&self) -> usize {
        self.socket().send_queue()
    }

    /// Whether it would take more memory to keep this segment.
    pub fn would_grow(&self, segment: &TcpPacket<&[u8]>) -> bool {
        !segment.payload().is_empty() && self.touched_by_guest() < self.buffers.size
    }

    pub fn receive(&mut self, packet: &WholePacket<'_>, segment: &TcpPacket<&[u8]>, cx: &mut RouterContext) {
        // smoltcp would clear its buffer at the end of TIME-WAIT, whatever is left in it.
        if self.is_complete {
            return;
        }
        // smoltcp scales the window of its SYN, and would take more than its buffer holds.
        let end = (segment.seq_number().0 as u32).wrapping_add(segment.payload().len() as u32);
        let is_beyond_buffer = is_before(self.passed_to.wrapping_add(self.buffers.size as u32), end);
        if is_beyond_buffer && !self.has_scaled_window && !segment.syn() && !segment.payload().is_empty() {
            return;
        }
        let before = self.socket().state();
        let unacknowledged = self.unacknowledged();
        let route = SegmentRoute { output: &mut cx.output, mac: self.mac, window: None };
        cx.stack.receive(&mut self.sockets, packet.bytes, route, cx.now + self.lead);
        self.window.acknowledged(unacknowledged.saturating_sub(self.unacknowledged()));

        let number = segment.ack_number().0 as u32;
        if segment.ack() && !segment.syn() {
            let ends = segment.selective_ack_ranges().into_iter().flatten().flatten().map(|(_, end)| end);
            let beyond_gap = ends.filter(|&end| is_before(number, end)).max_by_key(|end| end.wrapping_sub(number));
            self.window.reported(number, beyond_gap);
        }

        let state = self.socket().state();
        if segment.syn() && matches!(before, State::Listen | State::SynSent) {
            let first = (segment.seq_number().0 as u32).wrapping_add(1);
            [self.released_to, self.passed_to, self.received_to] = [first; 3];
            let [source, destination] = [packet.envelope.source, packet.envelope.destination].map(Into::into);
            let options = TcpRepr::parse(segment, &source, &destination, &ChecksumCapabilities::ignored());
            if let Some(size) = options.ok().and_then(|options| options.max_seg_size) {
                self.window.segment_size = size.max(SHORTEST_SEGMENT);
            }
        } else if !segment.payload().is_empty() && is_before(self.received_to, end) {
            let reach = (end.wrapping_sub(self.passed_to) as usize).min(self.buffers.size);
            self.received_to = self.passed_to.wrapping_add(reach as u32);
        }
        if state != before && self.socket().may_send() {
            self.socket_mut().set_timeout(Some(stack_time(LONGEST_SILENCE)));
        }
        self.is_complete = before == State::LastAck && state == State::Closed && !segment.rst();
    }

    /// Shows `write` what the guest has sent, and says how much of it that took.
    pub fn pass_on(&mut self, write: impl FnOnce(&[u8]) -> io::Result<usize>) -> io::Result<usize> {
        if !self.socket().can_recv() {
            return Ok(0);
        }
        let outcome = self.socket_mut().recv(|bytes| with_count(write(bytes))).unwrap_or(Ok(0))?;
        self.passed_to = self.passed_to.wrapping_add(outcome as u32);
        Ok(outcome)
    }

    /// How much may be queued for the guest now.
    pub fn room(&self) -> usize {
        if self.socket().may_send() { self.window.size.saturating_sub(self.unacknowledged()) } else { 0 }
    }

    /// Has `read` fill up to `limit` bytes for the guest, which must be within `room`.
    pub fn queue(&mut self, limit: usize, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        let fill = |free: &mut [u8]| {
            let len = free.len().min(limit);
            with_count(read(&mut free[..len]))
        };
        let len = self.socket_mut().send(fill).map_err(io::Error::other)??;
        self.queued = self.buffers.size.min(self.queued + len);
        Ok(len)
    }

    pub fn close(&mut self) {
        self.socket_mut().close();
    }

    pub fn abort(&mut self, cx: &mut RouterContext) {
        if !self.is_complete {
            self.socket_mut().abort();
            self.send(cx);
        }
    }

    /// Sends one segment, if one is due, and says whether it did.
    pub fn send(&mut self, cx: &mut RouterContext) -> bool {
        if self.window.take_timeout() && self.unacknowledged() > 0 {
            self.lead += LONGEST_TIMEOUT;
        }
        let route = SegmentRoute { output: &mut cx.output, mac: self.mac, window: Some(&mut self.window) };
        let has_sent = !self.is_complete && cx.stack.send(&mut self.sockets, route, cx.now + self.lead);
        self.has_scaled_window |= has_sent && !matches!(self.socket().state(), State::SynSent | State::SynReceived);
        // A FIN that comes again is answered by a reset, which ends the guest's side as well.
        self.is_complete |= self.socket().state() == State::TimeWait;
        has_sent
    }

    pub fn next_timer(&self, cx: &mut RouterContext) -> Tick {
        let delay = cx.stack.next_timer(&self.sockets, cx.now + self.lead).filter(|_| !self.is_complete);
        delay.map_or(Tick::NEVER, |delay| cx.now + delay)
    }

    fn touched_by_guest(&self) -> usize {
        (self.received_to.wrapping_sub(self.released_to) as usize).min(self.buffers.size)
    }

    /// At most this much of its buffers is resident.
    pub fn memory(&mut self) -> usize {
        let touched = self.touched_by_guest();
        // Or the numbers would wrap.
        self.released_to = self.received_to.wrapping_sub(touched as u32);
        self.buffers.is_reusable = touched + self.queued <= PAGE;
        [touched, self.queued].into_iter().filter(|&bytes| bytes > 0).map(|bytes| bytes + PAGE).sum()
    }

    /// Gives back the memory of the buffers that are empty.
    pub fn release_memory(&mut self) {
        if self.passed_to == self.received_to && self.touched_by_guest() > 0 && self.socket().recv_queue() == 0 {
            // SAFETY: the ring is empty, and no segment waits in it behind a gap, since none has come that far.
            unsafe { self.buffers.release(BufferSide::FromGuest) };
            self.released_to = self.received_to;
        }
        if self.unacknowledged() == 0 && self.queued > 0 {
            // SAFETY: the ring is empty.
            unsafe { self.buffers.release(BufferSide::ToGuest) };
            self.queued = 0;
        }
    }
}

fn with_count(outcome: io::Result<usize>) -> (usize, io::Result<usize>) {
    (*outcome.as_ref().unwrap_or(&0), outcome)
}
