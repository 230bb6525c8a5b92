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
use vuswitch_guest_driver::{self as driver, PAGE, QueueConfig, Region, Ring, Rx, Tx, feature};
use vuswitch_vhost_port::{Connection, FeatureOffer, Link, Progress};
use vuswitch_virtio_net::{Mover, Placement, survive_shrinking_memory};

pub const RING_SIZE: u16 = 4;
pub const MEMORY_AT: u64 = 1 << 20;
/// Where the front end claims to have mapped the memory. It is fixed, so that a run can be repeated.
pub const MAPPED_AT: u64 = 1 << 40;
pub const MEMORY_LEN: usize = 12 * PAGE;

/// A switch with two ports.
pub struct Bench {
    pub ports: [PortHandle; 2],
    stepper: PolledWorker,
    now: Cell<Tick>,
}

impl Default for Bench {
    fn default() -> Self {
        survive_shrinking_memory();
        let switch = SwitchCore::new(Bridge::new(16));
        let stepper = switch.add_polled_worker().unwrap();
        let ports = ["a", "b"].map(|name| switch.add_port(name, PortSettings::default()).unwrap());
        Self { ports, stepper, now: Tick::now().into() }
    }
}

impl Bench {
    pub fn step(&self) {
        self.now.set(self.now.get() + Duration::from_micros(100));
        self.stepper.step(self.now.get());
    }
}

#[derive(Clone)]
struct Copier;

impl Mover for Copier {
    fn fill<'a>(&mut self, placements: impl Iterator<Item = Placement<'a>>) {
        placements.for_each(Placement::copy);
    }
}

/// The descriptors that a message can carry.
#[derive(Clone, Copy, Debug)]
pub enum File {
    Memory,
    /// A file of `MEMORY_LEN` bytes that the front end has not mapped, and so may shrink.
    Spare,
    Kick(usize),
    Call,
    Socket,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub request: u32,
    pub flags: u32,
    pub body: Vec<u8>,
    pub files: Vec<File>,
}

impl Message {
    pub fn new(request: u32, body: Vec<u8>, files: &[File]) -> Self {
        Self { request, flags: message_flag::VERSION, body, files: files.to_vec() }
    }

    pub fn number(request: u32, value: u64) -> Self {
        Self::new(request, words(&[value]), &[])
    }
}

/// The back end has ended the connection.
#[derive(Debug)]
pub struct Refused;

pub struct FrontEnd<'b> {
    bench: &'b Bench,
    link: Connection<Copier>,
    socket: driver::Connection,
    pub features: u64,
    pub rx: Rx,
    pub tx: Tx,
    pub spare: OwnedFd,
    memory: Region,
    kicks: [OwnedFd; 2],
    call: OwnedFd,
}

impl<'b> FrontEnd<'b> {
    /// Connects, and says nothing yet.
    pub fn new(bench: &'b Bench, port: usize, features: u64) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let link = Connection::new(theirs, bench.ports[port].connect(), FeatureOffer::default(), Copier);
        let socket = driver::Connection::new(ours).unwrap();
        socket.stream().set_nonblocking(true).unwrap();
        let (memory, features) = (Region::new(MEMORY_AT, MEMORY_LEN).unwrap(), features | feature::PROTOCOL_FEATURES);
        let (mut buffers, config) = (memory.span(), QueueConfig { size: RING_SIZE, buffer_len: 256, ..<_>::default() });
        let mut rings = buffers.take(2 * config.ring_memory());
        let (mut rx, mut tx) = (
            Rx::new(&config, features, &mut rings, &mut buffers),
            Tx::new(&config, features, &mut rings, &mut buffers),
        );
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

    pub fn ring(&self, index: usize) -> &Ring {
        [&self.rx.ring, &self.tx.ring][index]
    }

    /// The messages that start the NIC.
    pub fn script(&self) -> Vec<Message> {
        let table = [halves(1, 0), words(&[MEMORY_AT, MEMORY_LEN as u64, MAPPED_AT, 0])].concat();
        let mut script = vec![
            Message::new(request::SET_OWNER, vec![], &[]),
            Message::number(request::SET_PROTOCOL_FEATURES, protocol_feature::ALL),
            Message::number(request::SET_FEATURES, self.features),
            Message::new(request::SET_MEM_TABLE, table, &[File::Memory]),
        ];
        (0..2).for_each(|index| script.extend(self.ring_script(index, self.ring(index).fresh_base())));
        script.push(Message::number(request::SET_STATUS, STATUS_RUNNING));
        script
    }

    pub fn ring_script(&self, index: usize, base: u32) -> [Message; 6] {
        let (ring, number) = (self.ring(index), index as u32);
        let areas = [ring.descriptor_area(), ring.device_area(), ring.driver_area()];
        let addresses = areas.map(|area| area.guest_address() - MEMORY_AT + MAPPED_AT);
        let addresses = [halves(number, 1), words(&addresses), words(&[ring.device_area().guest_address()])].concat();
        [
            Message::new(request::SET_VRING_NUM, halves(number, RING_SIZE.into()), &[]),
            Message::new(request::SET_VRING_BASE, halves(number, base), &[]),
            Message::new(request::SET_VRING_ADDR, addresses, &[]),
            Message::new(request::SET_VRING_CALL, words(&[number.into()]), &[File::Call]),
            Message::new(request::SET_VRING_KICK, words(&[number.into()]), &[File::Kick(index)]),
            Message::new(request::SET_VRING_ENABLE, halves(number, 1), &[]),
        ]
    }

    fn file(&self, file: File) -> BorrowedFd<'_> {
        match file {
            File::Memory => self.memory.file(),
            File::Spare => self.spare.as_fd(),
            File::Kick(index) => self.kicks[index].as_fd(),
            File::Call => self.call.as_fd(),
            File::Socket => self.socket.stream().as_fd(),
        }
    }

    /// Sends a message, of which the last `held_back` bytes come later. Returns the body of the one reply, if any.
    pub fn send(&mut self, sent: &Message, held_back: usize) -> Result<Option<Vec<u8>>, Refused> {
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
    fn advance(&mut self, waits_for_worker: bool) -> Result<(), Refused> {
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
        outcome.map(|progress| assert_eq!(progress, Progress::Open)).map_err(|_| Refused)
    }

    fn replies(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        assert_eq!(self.socket.stream().read_to_end(&mut bytes).unwrap_err().kind(), ErrorKind::WouldBlock);
        bytes
    }
}
