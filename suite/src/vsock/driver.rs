//! A virtio-vsock driver with stream sockets. It shares no code with the device.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::time::Instant;

use vuswitch_guest_driver::{DriverBytes, DriverDescriptor, DriverRegion, Guest, GuestConfig, PAGE, feature};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::PATIENCE;

const BUFFERS: u32 = 64;
const LONGEST_PAYLOAD: usize = 64 << 10;
const SEND_SLOT: usize = LONGEST_PAYLOAD + PAGE;
const MEMORY: usize = 64 << 20;
const WINDOW: u32 = 256 << 10;

pub mod packet_op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct DriverPacket {
    pub cids: [u64; 2],
    pub ports: [u32; 2],
    pub len: u32,
    pub socket_type: u16,
    pub op: u16,
    pub flags: u32,
    pub window: u32,
    pub forwarded: u32,
}

/// Our port, and the peer's CID and port.
pub type VsockTuple = (u32, u32, u32);

#[derive(Default)]
pub struct DriverSocket {
    pub is_open: bool,
    pub is_reset: bool,
    pub unread: VecDeque<u8>,
    read: u32,
    sent: u32,
    peer_window: u32,
    peer_forwarded: u32,
}

/// It accepts every call.
pub struct TestVsock {
    pub guest: Guest,
    pub cid: u32,
    pub sockets: HashMap<VsockTuple, DriverSocket>,
    receive_slots: DriverBytes,
    send_slots: DriverBytes,
    idle: Vec<u32>,
    free: DriverBytes,
}

impl TestVsock {
    pub fn connect(socket: &Path, cid: u32, is_packed: bool) -> Self {
        let region = DriverRegion::new(1 << 30, MEMORY).expect("there is memory");
        let mut free = region.span();
        let features = feature::VERSION_1 | if is_packed { feature::RING_PACKED } else { 0 };
        let config = GuestConfig { features, refill: false, buffer_region: Some(region), ..GuestConfig::default() };
        let mut vsock = Self {
            guest: Guest::connect(socket, config).expect("the device starts"),
            cid,
            sockets: HashMap::new(),
            receive_slots: free.take(BUFFERS as usize * PAGE),
            send_slots: free.take(BUFFERS as usize * SEND_SLOT),
            idle: (0..BUFFERS).collect(),
            free,
        };
        (0..BUFFERS).for_each(|slot| vsock.post(slot));
        vsock
    }

    /// Zeroed pages of the guest.
    pub fn allocate(&mut self, len: usize) -> DriverBytes {
        self.free.take(len.next_multiple_of(PAGE))
    }

    fn post(&mut self, slot: u32) {
        let buffer = self.receive_slots.part(slot as usize * PAGE, PAGE);
        let ring = self.guest.ring(0);
        ring.add(&[DriverDescriptor::of(&buffer, DriverDescriptor::WRITE)], slot);
        ring.publish();
    }

    /// A true header, which a test may falsify.
    pub fn packet(&self, tuple @ (port, peer_cid, peer_port): VsockTuple, op: u16) -> DriverPacket {
        let forwarded = self.sockets.get(&tuple).map_or(0, |socket| socket.read);
        let (cids, ports) = ([self.cid.into(), peer_cid.into()], [port, peer_port]);
        DriverPacket { cids, ports, socket_type: 1, op, window: WINDOW, forwarded, ..DriverPacket::default() }
    }

    pub fn send(&mut self, packet: DriverPacket, payload: &[u8]) {
        let slot = loop {
            while let Some(used) = self.guest.ring(1).pop().expect("the ring is sound") {
                self.idle.push(used.token);
            }
            match self.idle.pop() {
                Some(slot) => break slot,
                None => self.guest.wait_for_used(&[1], PATIENCE).expect("the device takes packets"),
            }
        };
        let buffer = self.send_slots.part(slot as usize * SEND_SLOT, size_of_val(&packet) + payload.len());
        buffer.write(0, DriverPacket { len: payload.len() as u32, ..packet }.as_bytes());
        buffer.write(size_of_val(&packet), payload);
        let ring = self.guest.ring(1);
        ring.add(&[DriverDescriptor::of(&buffer, 0)], slot);
        ring.publish();
    }

    pub fn signal(&mut self, tuple: VsockTuple, op: u16) {
        self.send(self.packet(tuple, op), &[]);
    }

    /// Takes the packets that have come.
    pub fn pump(&mut self) {
        while let Some(used) = self.guest.ring(0).pop().expect("the ring is sound") {
            let bytes = self.receive_slots.part(used.token as usize * PAGE, used.len as usize).to_vec();
            self.post(used.token);
            let (packet, payload) = DriverPacket::read_from_prefix(&bytes).expect("it has a header");
            let DriverPacket { cids, ports, len, op, window, forwarded, .. } = packet;
            assert_eq!((cids[1], len as usize), (self.cid.into(), payload.len()));
            let tuple = (ports[1], cids[0] as u32, ports[0]);
            let socket = self.sockets.entry(tuple).or_default();
            (socket.peer_window, socket.peer_forwarded) = (window, forwarded);
            socket.is_open |= [packet_op::REQUEST, packet_op::RESPONSE].contains(&op);
            socket.is_reset |= op == packet_op::RESET;
            socket.unread.extend(payload);
            assert!(socket.unread.len() <= WINDOW as usize, "the device has overrun our credit");
            if op == packet_op::REQUEST {
                self.signal(tuple, packet_op::RESPONSE);
            }
        }
    }

    /// Sleeps until the packets that come make `holds` true. A lost interrupt is a failure.
    #[track_caller]
    pub fn until(&mut self, tuple: VsockTuple, holds: impl Fn(&DriverSocket) -> bool) -> &mut DriverSocket {
        let deadline = Instant::now() + PATIENCE;
        self.pump();
        while !self.sockets.get(&tuple).is_some_and(&holds) {
            let time_left = deadline.saturating_duration_since(Instant::now());
            self.guest.wait_for_used(&[0], time_left).expect("the awaited packet comes");
            self.pump();
        }
        self.sockets.get_mut(&tuple).expect("it was just there")
    }

    pub fn start_call(&mut self, tuple: VsockTuple) {
        self.sockets.insert(tuple, DriverSocket::default());
        self.signal(tuple, packet_op::REQUEST);
    }

    /// Says whether the call was accepted.
    #[track_caller]
    pub fn await_answer(&mut self, tuple: VsockTuple) -> bool {
        self.until(tuple, |socket| socket.is_open || socket.is_reset).is_open
    }

    #[track_caller]
    pub fn call(&mut self, tuple: VsockTuple) -> bool {
        self.start_call(tuple);
        self.await_answer(tuple)
    }

    /// Sends what the peer's credit allows, and says how much that was.
    pub fn try_write(&mut self, tuple: VsockTuple, bytes: &[u8]) -> usize {
        let socket = self.sockets.get_mut(&tuple).expect("the socket exists");
        let len = bytes.len().min(socket.credit()).min(LONGEST_PAYLOAD);
        socket.sent = socket.sent.wrapping_add(len as u32);
        if len > 0 {
            self.send(self.packet(tuple, packet_op::DATA), &bytes[..len]);
        }
        len
    }

    #[track_caller]
    pub fn write(&mut self, tuple: VsockTuple, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            assert!(!self.until(tuple, |socket| socket.credit() > 0 || socket.is_reset).is_reset, "it was reset");
            bytes = &bytes[self.try_write(tuple, bytes)..];
        }
    }

    /// Takes so many of the bytes that have come, and returns their credit.
    pub fn take(&mut self, tuple: VsockTuple, len: usize) -> Vec<u8> {
        let socket = self.sockets.get_mut(&tuple).expect("the socket exists");
        socket.read = socket.read.wrapping_add(len as u32);
        let bytes = socket.unread.drain(..len).collect();
        self.signal(tuple, packet_op::CREDIT_UPDATE);
        bytes
    }

    #[track_caller]
    pub fn read(&mut self, tuple: VsockTuple, len: usize) -> Vec<u8> {
        self.until(tuple, |socket| socket.unread.len() >= len);
        self.take(tuple, len)
    }
}

impl DriverSocket {
    pub fn credit(&self) -> usize {
        self.peer_window.saturating_sub(self.sent.wrapping_sub(self.peer_forwarded)) as usize
    }
}
