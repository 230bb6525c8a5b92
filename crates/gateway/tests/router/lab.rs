//! A router on a host that exists only in memory, with a clock that the test moves.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use vuswitch_core::Tick;
use vuswitch_core::offload::Offload;
use vuswitch_gateway::router::*;
use vuswitch_gateway::{FromGateway, GATEWAY_MACS, RouterSetup, ToGateway};

/// The far end of a connection.
#[derive(Default)]
pub struct FakeStream {
    pub token: u64,
    pub to: Option<SocketAddr>,
    pub unread: VecDeque<u8>,
    /// What a read gives after `unread`: the end, or an error.
    pub end: Option<Option<ErrorKind>>,
    pub connect_error: Option<i32>,
    pub written: Vec<u8>,
    pub is_stalled: bool,
    pub is_shut_down: bool,
    pub is_aborted: bool,
    pub is_closed: bool,
}

#[derive(Default)]
pub struct FakeDatagrams {
    pub token: u64,
    pub sent: Vec<(SocketAddr, u8, Vec<u8>)>,
    pub unread: VecDeque<(SocketAddr, Vec<u8>)>,
}

pub type Shared<T> = Rc<RefCell<T>>;

#[derive(Default)]
pub struct FakeHost {
    pub streams: Vec<Shared<FakeStream>>,
    pub sockets: Vec<Shared<FakeDatagrams>>,
    pub frames: Vec<Vec<u8>>,
    pub told: Vec<FromGateway>,
    random: u64,
}

struct FakeHandle<T>(Shared<T>);

struct FakeConnection(Shared<FakeStream>);

impl HostIo for FakeHandle<FakeHost> {
    fn connect(&mut self, token: Token, to: SocketAddr) -> io::Result<Box<dyn HostStream>> {
        let stream = Rc::new(RefCell::new(FakeStream { token: token.0, to: Some(to), ..FakeStream::default() }));
        self.0.borrow_mut().streams.push(stream.clone());
        Ok(Box::new(FakeConnection(stream)))
    }

    fn open(&mut self, token: Token, _: DatagramKind, _: bool) -> io::Result<Rc<dyn HostDatagrams>> {
        let socket = Rc::new(RefCell::new(FakeDatagrams { token: token.0, ..FakeDatagrams::default() }));
        self.0.borrow_mut().sockets.push(socket.clone());
        Ok(Rc::new(FakeHandle(socket)))
    }

    fn is_own(&mut self, _: IpAddr) -> io::Result<bool> {
        Ok(false)
    }

    fn transmit(&mut self, _: Offload, frame: [&[u8]; 2]) {
        self.0.borrow_mut().frames.push(frame.concat());
    }

    fn has_room(&mut self) -> bool {
        true
    }

    fn tell(&mut self, message: FromGateway) -> bool {
        self.0.borrow_mut().told.push(message);
        true
    }

    fn random(&mut self) -> u64 {
        self.0.borrow_mut().random += 0x9e37_79b9;
        self.0.borrow().random
    }
}

impl Read for FakeConnection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut stream = self.0.borrow_mut();
        match stream.end {
            _ if !stream.unread.is_empty() => stream.unread.read(buffer),
            Some(None) => Ok(0),
            end => Err(end.flatten().unwrap_or(ErrorKind::WouldBlock).into()),
        }
    }
}

impl Write for FakeConnection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut stream = self.0.borrow_mut();
        if stream.is_stalled { Err(ErrorKind::WouldBlock.into()) } else { stream.written.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl HostStream for FakeConnection {
    fn take_error(&mut self) -> Option<io::Error> {
        self.0.borrow_mut().connect_error.take().map(io::Error::from_raw_os_error)
    }

    fn shut_down(&mut self) {
        self.0.borrow_mut().is_shut_down = true;
    }

    fn abort(&mut self) {
        self.0.borrow_mut().is_aborted = true;
    }
}

impl Drop for FakeConnection {
    fn drop(&mut self) {
        self.0.borrow_mut().is_closed = true;
    }
}

impl HostDatagrams for FakeHandle<FakeDatagrams> {
    fn send(&self, _: Option<IpAddr>, to: SocketAddr, hop_limit: u8, payload: &[u8]) -> io::Result<()> {
        self.0.borrow_mut().sent.push((to, hop_limit, payload.to_vec()));
        Ok(())
    }

    fn receive(&self, buffer: &mut [u8]) -> io::Result<Incoming> {
        let (peer, payload) = self.0.borrow_mut().unread.pop_front().ok_or(ErrorKind::WouldBlock)?;
        buffer[..payload.len()].copy_from_slice(&payload);
        Ok(Incoming { peer, local: None, len: payload.len(), error: None })
    }
}

pub struct RouterLab {
    pub router: Router,
    pub host: Shared<FakeHost>,
    now: Tick,
}

pub fn setup(keys: &str) -> RouterSetup {
    let pairs = keys.split_terminator(',').map(|pair| pair.split_once('=').unwrap());
    RouterSetup { keys: pairs.map(|(key, value)| (key.into(), value.into())).collect(), ..RouterSetup::default() }
}

fn moment(tick: Tick) -> Moment {
    Moment { tick, unix_time: 1_000_000 + tick.0 / 1_000_000_000 }
}

/// Guest `n` is at the port `g<n>`, and its further machines have other last bytes.
pub fn mac(guest: u8, machine: u8) -> [u8; 6] {
    [2, 0, 0, 0, guest, machine]
}

pub fn to_router(guest: u8, from: IpAddr, to: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let frame = PacketBuilder::ethernet2(mac(guest, 0), GATEWAY_MACS[0].0);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => frame.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => frame.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("the two are of one version"),
    }
}

pub fn datagram(guest: u8, from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    to_router(guest, from.ip(), to.ip()).udp(from.port(), to.port()).write(&mut frame, payload).unwrap();
    frame
}

impl RouterLab {
    pub fn new(keys: &str) -> Self {
        let host = Shared::<FakeHost>::default();
        let now = Tick(1 << 40);
        let router =
            Router::new(Box::new(FakeHandle(host.clone())), setup(keys), Vec::new(), 20_000, moment(now)).unwrap();
        Self { router, host, now }
    }

    /// Returns when it next has something to do. It must never spin.
    pub fn settle(&mut self) -> Tick {
        let idle_until = |_| if let RouterState::Idle(until) = self.router.step() { Some(until) } else { None };
        (0..10_000).find_map(idle_until).expect("the router comes to rest")
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = self.settle().min(end);
            self.router.set_time(moment(self.now));
        }
        self.settle();
    }

    pub fn send(&mut self, guest: u8, frame: &[u8]) {
        self.router.receive(frame, &format!("g{guest}"), false, true);
        self.settle();
    }

    pub fn obey(&mut self, message: ToGateway) {
        self.router.obey(message).unwrap();
        self.settle();
    }

    pub fn wake(&mut self, token: u64) {
        self.router.wake(Token(token));
        self.settle();
    }

    /// Those since the last call.
    pub fn frames(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.host.borrow_mut().frames)
    }
}
