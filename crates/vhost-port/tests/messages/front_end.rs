//! A front end and its connection, taking turns on one thread with a stepped switch. The fuzzer shares this file.

use std::cell::Cell;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use vuswitch_core::bridge::Bridge;
use vuswitch_core::{PolledWorker, PortHandle, PortSettings, SwitchCore, Tick};
use vuswitch_guest_driver::protocol::{
    STATUS_RUNNING, halves, message, message_flag, protocol_feature, request, words,
};
use vuswitch_guest_driver::{self as driver, DriverRegion, DriverRing, DriverRx, DriverTx, PAGE, QueueConfig, feature};
use vuswitch_port_runtime::{Link, Progress};
use vuswitch_vhost_port::{FeatureOffer, VhostConnection, VhostNic};
use vuswitch_virtio_net::{ByteMover, Placement};
use vuswitch_virtqueue::survive_shrinking_memory;

pub const RING_SIZE: u16 = 4;
pub const MEMORY_AT: u64 = 1 << 20;
/// Where the front end claims to have mapped the memory. It is fixed, so that a run can be repeated.
pub const MAPPED_AT: u64 = 1 << 40;
pub const MEMORY_LEN: usize = 12 * PAGE;

/// A switch with two ports.
pub struct TwoPortSwitch {
    pub ports: [PortHandle; 2],
    stepper: PolledWorker,
    now: Cell<Tick>,
}

impl Default for TwoPortSwitch {
    fn default() -> Self {
        survive_shrinking_memory();
        let switch = SwitchCore::new(Bridge::new(16));
        let stepper = switch.add_polled_worker().unwrap();
        let ports = ["a", "b"].map(|name| switch.add_port(name, PortSettings::default()).unwrap());
        Self { ports, stepper, now: Tick::now().into() }
    }
}

impl TwoPortSwitch {
    pub fn step(&self) {
        self.now.set(self.now.get() + Duration::from_micros(100));
        self.stepper.step(self.now.get());
    }
}

#[derive(Clone)]
struct PlainStrategy;

impl ByteMover for PlainStrategy {
    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>) {
        for placement in placements {
            placement.copy();
        }
    }
}

/// The descriptors that a message can carry.
#[derive(Clone, Copy, Debug)]
pub enum AttachedFile {
    Memory,
    /// A file of `MEMORY_LEN` bytes that the front end has not mapped, and so may shrink.
    Spare,
    Kick(usize),
    Call,
    Socket,
}

#[derive(Clone, Debug)]
pub struct RawMessage {
    pub request: u32,
    pub flags: u32,
    pub body: Vec<u8>,
    pub files: Vec<AttachedFile>,
}

impl RawMessage {
    pub fn new(request: u32, body: Vec<u8>, files: &[AttachedFile]) -> Self {
        Self { request, flags: message_flag::VERSION, body, files: files.to_vec() }
    }

    pub fn number(request: u32, value: u64) -> Self {
        Self::new(request, words(&[value]), &[])
    }
}

/// The back end has ended the connection.
#[derive(Debug)]
pub struct ConnectionEnded;

pub struct SteppedFrontEnd<'b> {
    bench: &'b TwoPortSwitch,
    link: VhostConnection<VhostNic<PlainStrategy>>,
    socket: driver::FrontEndSocket,
    pub features: u64,
    pub rx: DriverRx,
    pub tx: DriverTx,
    pub spare: OwnedFd,
    memory: DriverRegion,
    kicks: [OwnedFd; 2],
    call: OwnedFd,
}

impl<'b> SteppedFrontEnd<'b> {
    /// Connects, and says nothing yet.
    pub fn new(bench: &'b TwoPortSwitch, port: usize, features: u64) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let link = VhostConnection::new(
            theirs,
            VhostNic::new(bench.ports[port].connect(), FeatureOffer::default(), PlainStrategy),
        );
        let socket = driver::FrontEndSocket::new(ours).unwrap();
        socket.stream().set_nonblocking(true).unwrap();
        let memory = DriverRegion::new(MEMORY_AT, MEMORY_LEN).unwrap();
        let features = features | feature::PROTOCOL_FEATURES;
        let mut buffers = memory.span();
        let config = QueueConfig { size: RING_SIZE, buffer_len: 256, ..<_>::default() };
        let mut rings = buffers.take(2 * config.ring_memory());
        let mut rx = DriverRx::new(&config, features, &mut rings, &mut buffers);
        let mut tx = DriverTx::new(&config, features, &mut rings, &mut buffers);
        let event = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap();
        let kicks = [&mut rx.ring, &mut tx.ring].map(|ring| {
            let kick = event();
            let doorbell = kick.try_clone().unwrap();
            ring.set_doorbell(move || _ = rustix::io::write(&doorbell, &1u64.to_ne_bytes()));
            kick
        });
        rx.refill();
        let spare = rustix::fs::memfd_create("spare", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&spare, MEMORY_LEN as u64).unwrap();
        Self { bench, link, socket, features, rx, tx, spare, memory, kicks, call: event() }
    }

    pub fn ring(&self, index: usize) -> &DriverRing {
        [&self.rx.ring, &self.tx.ring][index]
    }

    /// The messages that start the NIC.
    pub fn script(&self) -> Vec<RawMessage> {
        let table = [halves(1, 0), words(&[MEMORY_AT, MEMORY_LEN as u64, MAPPED_AT, 0])].concat();
        let mut script = vec![
            RawMessage::new(request::SET_OWNER, vec![], &[]),
            RawMessage::number(request::SET_PROTOCOL_FEATURES, protocol_feature::ALL),
            RawMessage::number(request::SET_FEATURES, self.features),
            RawMessage::new(request::SET_MEM_TABLE, table, &[AttachedFile::Memory]),
        ];
        for index in 0..2 {
            script.extend(self.ring_script(index, self.ring(index).fresh_base()));
        }
        script.push(RawMessage::number(request::SET_STATUS, STATUS_RUNNING));
        script
    }

    pub fn ring_script(&self, index: usize, base: u32) -> [RawMessage; 6] {
        let ring = self.ring(index);
        let number = index as u32;
        let areas = [ring.descriptor_area(), ring.device_area(), ring.driver_area()];
        let addresses = areas.map(|area| area.guest_address() - MEMORY_AT + MAPPED_AT);
        let addresses = [halves(number, 1), words(&addresses), words(&[ring.device_area().guest_address()])].concat();
        [
            RawMessage::new(request::SET_VRING_NUM, halves(number, RING_SIZE.into()), &[]),
            RawMessage::new(request::SET_VRING_BASE, halves(number, base), &[]),
            RawMessage::new(request::SET_VRING_ADDR, addresses, &[]),
            RawMessage::new(request::SET_VRING_CALL, words(&[number.into()]), &[AttachedFile::Call]),
            RawMessage::new(request::SET_VRING_KICK, words(&[number.into()]), &[AttachedFile::Kick(index)]),
            RawMessage::new(request::SET_VRING_ENABLE, halves(number, 1), &[]),
        ]
    }

    fn file(&self, file: AttachedFile) -> BorrowedFd<'_> {
        match file {
            AttachedFile::Memory => self.memory.file(),
            AttachedFile::Spare => self.spare.as_fd(),
            AttachedFile::Kick(index) => self.kicks[index].as_fd(),
            AttachedFile::Call => self.call.as_fd(),
            AttachedFile::Socket => self.socket.stream().as_fd(),
        }
    }

    /// Sends a message, of which the last `held_back` bytes come later. Returns the body of the one reply, if any.
    pub fn send(&mut self, sent: &RawMessage, held_back: usize) -> Result<Option<Vec<u8>>, ConnectionEnded> {
        let bytes = message(sent.request, sent.flags, &sent.body);
        let (first, rest) = bytes.split_at(bytes.len() - held_back % bytes.len());
        self.socket.send_raw(first, &sent.files.iter().map(|&file| self.file(file)).collect::<Vec<_>>()).unwrap();
        if !rest.is_empty() {
            self.advance(false)?;
            assert!(self.replies().is_empty(), "half a message was answered");
            self.socket.send_raw(rest, &[]).unwrap();
        }
        let is_disabling = sent.request == request::SET_VRING_ENABLE && sent.body.ends_with(&[0; 4]);
        let outcome = self.advance(is_disabling || sent.request == request::SEND_RARP);
        let reply = self.replies();
        let body = reply.get(12..).map(<[u8]>::to_vec);
        let flags = message_flag::VERSION | message_flag::REPLY;
        assert_eq!(reply, body.as_ref().map_or(vec![], |body| message(sent.request, flags, body)));
        assert!(outcome.is_ok() || body != Some(words(&[0])), "a refusal was acknowledged as a success");
        outcome.map(|()| body)
    }

    /// `waits_for_worker`: the request lets a queue run dry first.
    fn advance(&mut self, waits_for_worker: bool) -> Result<(), ConnectionEnded> {
        let outcome = match waits_for_worker {
            false => self.link.advance(),
            true => thread::scope(|scope| {
                let port_thread = scope.spawn(|| self.link.advance());
                while !port_thread.is_finished() {
                    self.bench.step();
                    thread::sleep(Duration::from_micros(20));
                }
                port_thread.join().unwrap()
            }),
        };
        outcome.map(|progress| assert_eq!(progress, Progress::Open)).map_err(|_| ConnectionEnded)
    }

    fn replies(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        assert_eq!(self.socket.stream().read_to_end(&mut bytes).unwrap_err().kind(), ErrorKind::WouldBlock);
        bytes
    }
}
