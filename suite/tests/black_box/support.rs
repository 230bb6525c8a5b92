//! Guests and frames for the tests.

use std::cell::Cell;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use vuswitch_guest_driver::protocol::protocol_feature;
use vuswitch_guest_driver::{DriverHeader, Guest, GuestConfig, Mac, ReceivedFrame, feature, traffic};
use vuswitch_suite::{PATIENCE, Rig, TestSwitch, eventually};

pub const BROADCAST: Mac = [0xff; 6];
/// An address that no guest has.
pub const NOBODY: Mac = [0x02, 0, 0, 0, 0, 0x7f];
/// A guest address above the driver's own regions.
pub const SPARE_ADDRESS: u64 = 1 << 32;

thread_local! {
    /// The virtio and protocol features that this thread's guests have negotiated.
    pub static NEGOTIATED: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
}

pub fn split() -> GuestConfig {
    GuestConfig::default()
}

pub fn packed() -> GuestConfig {
    split().with(feature::RING_PACKED)
}

pub fn dial(switch: &TestSwitch, port: &str) -> UnixStream {
    UnixStream::connect(switch.socket(port)).expect("the port listens")
}

/// Connects a guest, and waits until its port is up.
#[track_caller]
pub fn join(switch: &TestSwitch, port: &str, config: GuestConfig) -> Guest {
    let guest = Guest::over(dial(switch, port), config).expect("the guest starts");
    switch.wait_for_state(port, "up");
    let (virtio, protocol) = NEGOTIATED.get();
    let agreed: u64 = bits(protocol_feature::ALL).filter(|&bit| guest.connection.has(bit)).sum();
    NEGOTIATED.set((virtio | guest.features, protocol | agreed));
    guest
}

/// The masks of the bits that are set.
pub fn bits(word: u64) -> impl Iterator<Item = u64> {
    (0..64).map(|bit| 1 << bit).filter(move |mask| word & mask != 0)
}

/// A switch with a guest on each of the ports a, b, c and so on. It has learned no address.
#[track_caller]
pub fn strangers<const N: usize>(rig: &Rig, configs: [GuestConfig; N]) -> (TestSwitch, [Guest; N]) {
    let ports = &["a", "b", "c", "d", "e", "f"][..N];
    let switch = rig.switch(ports);
    let guests = std::array::from_fn(|index| join(&switch, ports[index], configs[index].clone()));
    (switch, guests)
}

/// Like [`strangers`], but each guest has sent one broadcast, which all the others have read.
#[track_caller]
pub fn network<const N: usize>(rig: &Rig, configs: [GuestConfig; N]) -> (TestSwitch, [Guest; N]) {
    let (switch, guests) = strangers(rig, configs);
    (switch, introduced(guests))
}

/// Has each guest send one broadcast, and all the others read it.
#[track_caller]
pub fn introduced<const N: usize>(mut guests: [Guest; N]) -> [Guest; N] {
    for sender in 0..N {
        let hello = guests[sender].say(BROADCAST, 60);
        (0..N).filter(|&other| other != sender).for_each(|other| guests[other].expect(&hello));
    }
    guests
}

/// A frame whose payload differs from the last one's. No byte of the payload is above 0x7f.
pub fn frame(to: Mac, from: Mac, len: usize) -> Vec<u8> {
    static SEED: AtomicU32 = AtomicU32::new(1);
    let mut random = SplitMix(SEED.fetch_add(1, Ordering::Relaxed).into());
    let head = to.into_iter().chain(from).chain(traffic::ETHER_TYPE);
    head.chain(std::iter::repeat_with(|| random.below(0x80) as u8)).take(len).collect()
}

pub fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// The port on which the switch has learned `mac`.
pub fn learned_on(switch: &TestSwitch, mac: Mac) -> Option<String> {
    switch.fdb().into_iter().find(|entry| entry.mac == mac_text(mac)).map(|entry| entry.port)
}

/// Waits until a port has dropped frames for `reason`, `count` in all.
#[track_caller]
pub fn expect_drops(switch: &TestSwitch, port: &str, reason: &str, count: u64) {
    let row = switch.wait_for_port(port, &format!("drops {count} as {reason}"), |row| row.dropped(reason) >= count);
    assert_eq!(row.dropped(reason), count, "{row:?}");
}

/// Sending and receiving that fail the test where they fail.
pub trait GuestExt {
    /// Sends a new frame of `len` bytes, and returns it.
    fn say(&mut self, to: Mac, len: usize) -> Vec<u8>;
    fn next_frame(&mut self) -> ReceivedFrame;
    /// The next frame must be exactly this, with no offloads.
    fn expect(&mut self, bytes: &[u8]);
    /// Sends a frame, which must be the next that `other` gets.
    fn tell(&mut self, other: &mut Guest, len: usize);
    /// Sends frames until `other` gets one, whatever else it gets meanwhile.
    fn reach(&mut self, other: &mut Guest);
}

impl GuestExt for Guest {
    #[track_caller]
    fn say(&mut self, to: Mac, len: usize) -> Vec<u8> {
        let bytes = frame(to, self.mac, len);
        self.send(&bytes).expect("the frame is sent");
        bytes
    }

    #[track_caller]
    fn next_frame(&mut self) -> ReceivedFrame {
        self.receive(PATIENCE).expect("a frame arrives")
    }

    #[track_caller]
    fn expect(&mut self, bytes: &[u8]) {
        let got = self.next_frame();
        assert_same(&got.bytes, bytes);
        // A switch may vouch for a checksum, but only to a guest that asked for that.
        let allowed = if self.features & feature::GUEST_CSUM == 0 { 0 } else { DriverHeader::DATA_VALID };
        assert_eq!(DriverHeader { flags: got.header.flags & !allowed, ..got.header }, DriverHeader::default());
    }

    #[track_caller]
    fn tell(&mut self, other: &mut Guest, len: usize) {
        other.expect(&self.say(other.mac, len));
    }

    #[track_caller]
    fn reach(&mut self, other: &mut Guest) {
        let mut probes = Vec::new();
        eventually("a frame gets through", || {
            probes.push(self.say(other.mac, 60));
            // Bounded, because a flood may refill the ring as fast as it is read.
            let arrivals = std::iter::from_fn(|| other.try_receive().expect("the ring is sound"));
            arrivals.take(4096).any(|got| probes.contains(&got.bytes))
        });
    }
}

/// Compares frames without printing all of them.
#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8]) {
    let at = got.iter().zip(expected).take_while(|(got, expected)| got == expected).count();
    let around = |bytes: &[u8]| format!("{} bytes, {:02x?}", bytes.len(), &bytes[at..bytes.len().min(at + 16)]);
    assert!(got == expected, "frames differ from byte {at}: got {}; expected {}", around(got), around(expected));
}

/// One frame each way, and nothing before it.
#[track_caller]
pub fn converse(a: &mut Guest, b: &mut Guest) {
    a.tell(b, 60);
    b.tell(a, 60);
}

/// At least `count` verified frames, both ways at once, with none lost.
#[track_caller]
pub fn exchange(a: &mut Guest, b: &mut Guest, frame_len: usize, count: u64) {
    let report = traffic::exchange_while(a, b, frame_len, |report| report.frames < count).expect("the rings are sound");
    assert!(report.frames >= count && report.lost + report.corrupt + report.foreign == 0, "{report:?}");
}

/// A seeded generator (SplitMix64).
pub struct SplitMix(pub u64);

impl SplitMix {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.word() % limit
    }
}

/// A thread that works until it is told to stop, or its handle is dropped.
pub struct BackgroundThread<T> {
    running: Arc<AtomicBool>,
    thread: Option<JoinHandle<T>>,
}

impl<T: Send + 'static> BackgroundThread<T> {
    /// `work` is given a function that says whether to go on.
    pub fn start(work: impl FnOnce(&dyn Fn() -> bool) -> T + Send + 'static) -> Self {
        let running = Arc::new(AtomicBool::new(true));
        let flag = running.clone();
        Self { running, thread: Some(thread::spawn(move || work(&|| flag.load(Ordering::Relaxed)))) }
    }

    pub fn stop(mut self) -> T {
        let thread = self.thread.take().expect("it stops once");
        drop(self);
        thread.join().expect("the background work succeeds")
    }
}

impl<T> Drop for BackgroundThread<T> {
    fn drop(&mut self) {
        self.running.store(false, Ordering::Relaxed);
    }
}

/// Has `guest` send bursts to `to` until it is stopped.
pub fn flood(mut guest: Guest, to: Mac) -> BackgroundThread<Guest> {
    BackgroundThread::start(move |go_on| {
        let mut flow = traffic::TrafficFlow::new(guest.mac, to, 200);
        while go_on() {
            flow.send(guest.tx(), 32).expect("the ring is sound");
            thread::sleep(Duration::from_micros(50));
        }
        guest
    })
}

/// Verified frames both ways, until it is stopped. A frame out of order counts as lost and corrupt.
pub fn talk(mut a: Guest, mut b: Guest) -> BackgroundThread<traffic::TrafficReport> {
    BackgroundThread::start(move |go_on| {
        traffic::exchange_while(&mut a, &mut b, 700, |_| go_on()).expect("the rings are sound")
    })
}

#[track_caller]
pub fn assert_flawless(report: traffic::TrafficReport) {
    assert!(report.frames > 0 && report.lost + report.corrupt == 0, "{report:?}");
}

/// The frame with these 16-bit words put behind its addresses.
pub fn tagged(frame: &[u8], tags: &[u16]) -> Vec<u8> {
    let tags = tags.iter().flat_map(|word| word.to_be_bytes());
    frame[..12].iter().copied().chain(tags).chain(frame[12..].iter().copied()).collect()
}
