//! Built-in guests with swap areas, which can misbehave in more ways than a ROM.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use vuswitch_guest_driver::traffic::exchange_while;
use vuswitch_guest_driver::{
    DirtyBitmap, DriverBytes, DriverDescriptor, DriverHeader, DriverRx, DriverTx, Guest, GuestConfig, Mac, PAGE,
    QueueConfig, feature,
};
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, tests};

const RING: u16 = 32;
const HEADER: usize = 12;

pub fn all() -> Vec<TestCase> {
    tests![
        short_flooded_converted_and_backlogged_frames_are_copied,
        nothing_is_swapped_while_either_guest_migrates,
        a_page_that_is_posted_twice_stays_with_its_guest,
        a_ring_in_the_area_follows_its_guest_and_not_its_page,
        a_pinned_page_is_copied_and_the_rest_of_its_frame_swapped,
        other_drivers_and_strategies_get_copies_and_the_log_says_so_once,
        two_nics_share_an_area_and_swapping_resumes_after_a_restart,
        several_workers_swap_with_one_area_at_once,
    ]
}

fn paged() -> GuestConfig {
    let rx = QueueConfig::paged(RING, PAGE);
    let tx = QueueConfig::paged(RING, 3 * PAGE);
    GuestConfig { rx, tx, ..GuestConfig::default() }
}

fn in_area(config: GuestConfig) -> GuestConfig {
    config.in_swap_area().expect("the helper is loaded")
}

fn join(switch: &TestSwitch, port: &str, config: GuestConfig) -> Guest {
    let guest = Guest::connect(switch.socket(port), config).expect("the guest starts");
    switch.wait_for_state(port, "up");
    guest
}

fn pair(switch: &TestSwitch) -> [Guest; 2] {
    ["a", "b"].map(|port| join(switch, port, in_area(paged())))
}

fn frame(to: Mac, from: Mac, len: usize) -> Vec<u8> {
    to.into_iter().chain(from).chain((0..).map(|at: usize| ((at + len) % 251) as u8)).take(len).collect()
}

#[track_caller]
fn expect(guest: &mut Guest, bytes: &[u8]) {
    assert!(guest.receive(PATIENCE).expect("a frame arrives").bytes == bytes, "the frame differs");
}

#[track_caller]
fn tell(from: &mut Guest, to: &mut Guest, len: usize) {
    let bytes = frame(to.mac, from.mac, len);
    from.send(&bytes).expect("the frame is sent");
    expect(to, &bytes);
}

/// The first transmit buffer.
fn first_buffer(guest: &Guest) -> DriverBytes {
    guest.regions[1].span().part(guest.config.rx.buffer_memory(), 3 * PAGE)
}

fn short_flooded_converted_and_backlogged_frames_are_copied(rig: &Rig) {
    let switch = rig.switch(&["a", "b,swap-from=500", "c"]);
    let mut a = join(&switch, "a", in_area(paged().with(feature::CSUM)));
    let mut b = join(&switch, "b", in_area(GuestConfig { refill: false, ..paged() }));
    let mut c = join(&switch, "c", in_area(paged()));
    b.rx().post(4);

    let flooded = frame([0xff; 6], a.mac, 1514);
    a.send(&flooded).expect("the frame is sent");
    for guest in [&mut b, &mut c] {
        expect(guest, &flooded);
    }
    tell(&mut b, &mut a, 1023);
    tell(&mut a, &mut b, 499);
    tell(&mut a, &mut b, 500);

    let unsummed = frame(b.mac, a.mac, 1514);
    let header =
        DriverHeader { flags: DriverHeader::NEEDS_CSUM, csum_start: 34, csum_offset: 16, ..DriverHeader::default() };
    a.send_on(0, header, &unsummed).expect("the frame is sent");
    assert!(b.receive(PATIENCE).expect("a frame arrives").bytes[52..] == unsummed[52..]);
    expect_outcomes(&switch, "b", &[("flooded", 1), ("small", 1), ("portable", 1), ("not_from_area", 1)]);

    // The receiver has no buffer left. On a busy host its frame may expire before it posts more.
    let waiting = frame(b.mac, a.mac, 1514);
    a.send(&waiting).and_then(|()| a.wait_until_sent()).expect("the frame is taken");
    b.rx().refill();
    switch.wait_for_port("b", "has no backlog", |row| row.backlog_frames == 0);
    let expired = switch.port("b").dropped("backlog_expired");
    if expired == 0 {
        expect(&mut b, &waiting);
    }
    expect_outcomes(&switch, "b", &[("flooded", 1), ("small", 1), ("portable", 1), ("not_from_area", 2 - expired)]);
    expect_outcomes(&switch, "a", &[("small", 1)]);
}

fn nothing_is_swapped_while_either_guest_migrates(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let [mut a, mut b] = pair(&switch);
    let log = DirtyBitmap::new(a.memory_end()).expect("a log");
    for log in [Some(&log), None] {
        a.set_log(log).expect("the switch takes the log");
        tell(&mut a, &mut b, 1514);
        tell(&mut b, &mut a, 1514);
    }
    for port in ["a", "b"].iter() {
        expect_outcomes(&switch, port, &[("migrating", 1), ("portable", 1)]);
    }
}

fn a_page_that_is_posted_twice_stays_with_its_guest(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let mut a = join(&switch, "a", in_area(paged()));
    let mut b = join(&switch, "b", in_area(GuestConfig { refill: false, ..paged() }));
    let bytes = frame(b.mac, a.mac, 1514);
    let sent = first_buffer(&a).part(0, HEADER + 1514);
    sent.write(HEADER, &bytes);
    b.rx().post(2);
    for _ in 0..2 {
        a.tx().ring.add(&[DriverDescriptor::of(&sent, 0)], DriverTx::FOREIGN);
    }
    a.tx().ring.publish();
    for _ in 0..2 {
        expect(&mut b, &bytes);
    }
    assert!(sent.to_vec()[HEADER..] == bytes);

    let room = b.regions[1].span().part(0, PAGE);
    for _ in 0..2 {
        b.rx().ring.add(&[DriverDescriptor::of(&room, DriverDescriptor::WRITE)], 0);
    }
    b.rx().ring.publish();
    for _ in 0..2 {
        assert!(a.tx().push(DriverHeader::default(), &bytes).expect("the ring is sound"));
    }
    a.tx().ring.publish();
    for _ in 0..2 {
        expect(&mut b, &bytes);
    }
    expect_outcomes(&switch, "b", &[("page_in_use", 4)]);
}

fn a_ring_in_the_area_follows_its_guest_and_not_its_page(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let mut a = join(&switch, "a", in_area(paged()));
    let stream = UnixStream::connect(switch.socket("b")).expect("the port listens");
    let mut b =
        Guest::unstarted(stream, in_area(GuestConfig { refill: false, ..paged() })).expect("the switch answers");
    // The receive ring takes the place of the transmit buffers.
    let mut rings = b.regions[1].span().part(b.config.rx.buffer_memory(), 3 * PAGE);
    let mut buffers = b.regions[1].span();
    *b.rx() = DriverRx::new(&b.config.rx, b.features, &mut rings, &mut buffers);
    b.rx().post(1);
    let used_ring = b.rx().ring.device_area().guest_address();
    b.rx().ring.add(&[DriverDescriptor { address: used_ring, len: PAGE as u32, flags: DriverDescriptor::WRITE }], 0);
    b.rx().ring.publish();
    b.start().expect("the guest starts");
    switch.wait_for_state("b", "up");
    tell(&mut a, &mut b, 1514);

    a.send(&frame(b.mac, a.mac, 1514)).and_then(|()| a.wait_until_sent()).expect("the frame is taken");
    expect_outcomes(&switch, "b", &[("portable", 2)]);
    assert_eq!(b.rx().ring.base_in_memory(), Some(2));
    let given_away = a.regions[1].span().part(a.config.rx.buffer_memory() + 3 * PAGE, PAGE);
    assert!(given_away.to_vec() == [0; PAGE], "the switch wrote to the ring's old page");
}

fn a_pinned_page_is_copied_and_the_rest_of_its_frame_swapped(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let [mut a, mut b] = pair(&switch);
    let buffer = first_buffer(&a);
    let (_reader, pipe) = std::io::pipe().expect("a pipe");
    let middle = libc::iovec { iov_base: (buffer.host_address() as usize + PAGE) as *mut _, iov_len: 1 };
    // SAFETY: the byte is mapped, and the pipe only keeps a reference to its page.
    assert_eq!(unsafe { libc::vmsplice(pipe.as_raw_fd(), &middle, 1, 0) }, 1);
    tell(&mut a, &mut b, 9014);
    let is_cleared = [0, 1, 2].map(|page| buffer.part(page * PAGE, PAGE).to_vec() == [0; PAGE]);
    assert_eq!(is_cleared, [true, false, true]);
    expect_outcomes(&switch, "b", &[("refused", 1)]);
}

fn other_drivers_and_strategies_get_copies_and_the_log_says_so_once(rig: &Rig) {
    let switch = rig.switch(&["a", "dense", "stock", "copy,strategy=copy"]);
    let mut a = join(&switch, "a", in_area(paged()));
    for (port, config) in [("dense", in_area(GuestConfig::default())), ("stock", paged()), ("copy", in_area(paged()))] {
        let mut other = join(&switch, port, config);
        for _ in 0..2 {
            tell(&mut other, &mut a, 1514);
            tell(&mut a, &mut other, 1514);
        }
        drop(other);
        switch.wait_for_state(port, "waiting");
    }
    expect_outcomes(&switch, "a", &[("layout", 2), ("not_from_area", 4)]);
    expect_outcomes(&switch, "dense", &[("layout", 2)]);
    expect_outcomes(&switch, "stock", &[("no_area", 2)]);
    expect_outcomes(&switch, "copy", &[]);
    for (port, words) in [("port dense:", "driver"), ("port stock:", "no swap area")] {
        switch.wait_for_log(&[port, words]);
        assert_eq!(switch.log_lines(&[port, "copies"]).len(), 1);
    }
}

/// The second NIC only receives, so that the two can lay their buffers over each other.
fn two_nics_share_an_area_and_swapping_resumes_after_a_restart(rig: &Rig) {
    let mut switch = rig.switch(&["a", "b", "twin"]);
    let [mut a, mut b] = pair(&switch);
    tell(&mut a, &mut b, 9014);
    switch.restart();
    let mut twin = join(&switch, "twin", a.config.clone());
    let dial = |port| UnixStream::connect(switch.socket(port)).expect("the port listens");
    a.reconnect(dial("a")).expect("the guest reconnects");
    switch.wait_for_state("a", "up");
    tell(&mut a, &mut twin, 1514);
    expect_outcomes(&switch, "twin", &[("same_area", 1)]);

    drop(twin);
    switch.wait_for_state("twin", "waiting");
    b.reconnect(dial("b")).expect("the guest reconnects");
    switch.wait_for_state("b", "up");
    tell(&mut a, &mut b, 9014);
    expect_outcomes(&switch, "b", &[("portable", 1)]);
}

fn several_workers_swap_with_one_area_at_once(rig: &Rig) {
    assert!((0..5).any(|_| several_workers_swap(rig)), "the host stalled a worker in every attempt");
}

/// `false`: a worker waited so long for the other that the ports' frames went by way of private memory.
fn several_workers_swap(rig: &Rig) -> bool {
    let switch = rig.switch(&["a", "b"]);
    for command in [&["workers", "add"][..], &["port", "set", "a", "worker=0"], &["port", "set", "b", "worker=1"]] {
        assert!(switch.command(command).status.success(), "{command:?} failed");
    }
    let [mut a, mut b] = pair(&switch);
    for len in [1514, 9014] {
        let report = exchange_while(&mut a, &mut b, len, |report| report.frames < 500).expect("the rings are sound");
        assert!(report.frames >= 500 && report.lost + report.corrupt + report.foreign == 0, "{report:?}");
    }
    if !switch.log_lines(&["made a worker wait"]).is_empty() {
        return false;
    }
    for row in switch.ports() {
        assert_eq!((row.swapped.values().sum::<u64>(), row.copied.len()), (row.tx_frames, 0), "{row:?}");
    }
    true
}

/// Checks how many frames have reached a port, by path or by reason.
#[track_caller]
fn expect_outcomes(switch: &TestSwitch, port: &str, expected: &[(&str, u64)]) {
    let row = switch.port(port);
    let mut outcomes = row.swapped;
    outcomes.extend(row.copied);
    assert_eq!(outcomes, expected.iter().map(|&(name, frames)| (name.to_owned(), frames)).collect());
}
