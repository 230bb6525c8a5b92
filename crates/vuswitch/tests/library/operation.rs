//! All that an operator can do, done by a program.

use std::io::{ErrorKind as IoErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use vuswitch::{ErrorKind, EventKind, FramePort, OnFailure, PortRow, Strategy, Switch, Transfer};
use vuswitch_guest_driver::{Guest, GuestConfig};

use crate::vm::*;

const PATIENCE: Duration = Duration::from_secs(30);

/// A broadcast from the address that ends in `sender`.
fn broadcast(sender: u8) -> Vec<u8> {
    [&[0xff; 6][..], &[2, 0, 0, 0, 0, sender], &[0x88, 0xb5], &[sender; 46]].concat()
}

fn frame_ports<const N: usize>(switch: &Switch, names: [&str; N]) -> [FramePort; N] {
    names.map(|name| switch.add_frame_port(name).unwrap())
}

fn row(switch: &Switch, name: &str) -> PortRow {
    switch.ports().into_iter().find(|port| port.name == name).unwrap()
}

fn names(switch: &Switch) -> Vec<String> {
    switch.ports().into_iter().map(|port| port.name).collect()
}

fn spec(path: &Path, keys: &str) -> String {
    format!("{}{keys}", path.display())
}

#[track_caller]
fn expect_passage(from: &FramePort, to: &FramePort, sender: u8) {
    from.send(&broadcast(sender)).unwrap();
    assert_eq!(to.receive(PATIENCE), Some(broadcast(sender)));
}

#[track_caller]
fn expect_drop(switch: &Switch, from: &FramePort, sender: u8, reason: &str) {
    let drops = || row(switch, from.name()).drops.get(reason).copied();
    let before = drops();
    from.send(&broadcast(sender)).unwrap();
    until(|| drops() > before);
}

#[test]
fn a_frame_port_pushes_back_and_loses_nothing_while_it_is_read() {
    let (switch, mut poller) = Switch::polled().unwrap();
    let [a, b] = frame_ports(&switch, ["a", "b"]);
    let numbered = |number: u16| [&broadcast(1)[..], &number.to_be_bytes()].concat();
    for number in 0..256 {
        a.send(&numbered(number)).unwrap();
    }
    assert_eq!(a.send(&numbered(256)).unwrap_err().kind(), IoErrorKind::WouldBlock);
    assert_eq!(a.send(&vec![0; 1 << 17]).unwrap_err().kind(), IoErrorKind::InvalidInput);
    assert_eq!(b.receive(Duration::ZERO), None);
    until(|| poller.step().is_none());
    for number in 0..256 {
        assert_eq!(b.receive(Duration::ZERO), Some(numbered(number)));
    }
    assert_eq!([a.receive(Duration::ZERO), b.receive(Duration::from_millis(1))], [None, None]);
}

#[test]
fn a_port_of_this_process_can_be_guarded() {
    let switch = Switch::new().unwrap();
    let [a, b] = frame_ports(&switch, ["a", "b"]);
    switch.set("a", &["allow-out=22"]).unwrap();
    expect_drop(&switch, &a, 1, "out_not_allowed");
    switch.set("a", &["allow-out=none", "allow-ip=10.0.0.1"]).unwrap();
    expect_passage(&a, &b, 1);
}

#[test]
fn ports_of_this_process_take_keys_and_appear_in_the_lists() {
    let switch = Switch::new().unwrap();
    let vms = [(); 2].map(|()| Vm::boot(&switch, SPLIT));
    let [access, trunk, odd] = frame_ports(&switch, ["access", "trunk", "\n"]);
    assert_eq!(names(&switch), ["vm", "vm#2", "access", "trunk", "?"]);
    assert_eq!(vms[1].port.name(), "vm#2");
    switch.set("access", &["vlan=10,network=lab"]).unwrap();
    switch.set("trunk", &["trunk=10", "network=lab"]).unwrap();
    switch.set("vm", &["vlan=10", "network=lab", "tenant=t"]).unwrap();
    access.send(&broadcast(1)).unwrap();
    assert_eq!(trunk.receive(PATIENCE).unwrap()[12..16], [0x81, 0, 0, 10]);
    until(|| vms[0].port.report().tx_frames == 1);
    assert_eq!(vms[1].port.report().tx_frames, 0);

    let learned: Vec<_> = switch.addresses().map(|it| (it.mac, it.network, it.vlan, it.port)).collect();
    assert_eq!(learned, [("02:00:00:00:00:01".to_owned(), Some("lab".to_owned()), 10, "access".to_owned())]);
    assert_eq!(row(&switch, "vm").strategy, "in-process");
    assert_eq!(switch.remove("vm").unwrap_err().kind(), ErrorKind::Conflict);
    drop((vms, odd));
    assert_eq!(names(&switch), ["access", "trunk"]);
}

#[test]
fn a_wire_whose_end_is_dropped_stays_dark_and_doctor_says_so() {
    let switch = Switch::new().unwrap();
    let [a, b, c] = frame_ports(&switch, ["a", "b", "c"]);
    switch.set("a", &["peer=b"]).unwrap();
    expect_passage(&b, &a, 2);
    drop(a);
    expect_drop(&switch, &b, 2, "no_destination");
    let findings: Vec<_> = switch.doctor().into_iter().map(|it| (it.port, it.problem)).collect();
    assert_eq!(findings, [("b".to_owned(), "no_peer".to_owned())]);
    switch.set("b", &["network=none"]).unwrap();
    expect_passage(&b, &c, 2);
    assert_eq!(switch.doctor(), []);
}

#[test]
fn a_change_of_several_ports_is_whole_or_nothing_and_errors_have_kinds() {
    let folder = tempfile::tempdir().unwrap();
    let good = folder.path().join("good.sock");
    let switch = Switch::new().unwrap();
    let [a, b] = frame_ports(&switch, ["a", "b"]);
    let edit = |ports: &mut vuswitch::PortSet| {
        ports.set("a", &["link=down"])?;
        ports.add(&spec(&good, ""))?;
        ports.add("/no/such/folder/bad.sock")
    };
    let error = switch.change(edit).unwrap_err();
    assert_eq!((error.kind(), error.port()), (ErrorKind::Host, Some("bad")));
    assert!(names(&switch) == ["a", "b"] && !good.exists());
    expect_passage(&a, &b, 1);
    for (outcome, kind) in [
        (switch.set("a", &["vlan=0"]), ErrorKind::Invalid),
        (switch.set("a", &["peer=a"]), ErrorKind::Conflict),
        (switch.set("a", &["worker=7"]), ErrorKind::NotFound),
        (switch.remove("nobody"), ErrorKind::NotFound),
        (switch.add(&spec(&good, ",strategy=s2h")).map(drop), ErrorKind::Invalid),
        (Switch::builder().default_strategy("warp").start().map(drop), ErrorKind::Invalid),
        (Switch::builder().addresses_per_port(0).start().map(drop), ErrorKind::Invalid),
        (Switch::builder().workers(0).start().map(drop), ErrorKind::Invalid),
    ] {
        assert_eq!(outcome.unwrap_err().kind(), kind);
    }

    let (_, pending) = switch.begin_change(OnFailure::LeaveOut, edit).unwrap();
    assert_eq!((pending.added(), pending.changed()), (&["good".to_owned()][..], &["a".to_owned()][..]));
    assert_eq!(pending.failures()[0].port(), Some("bad"));
    pending.wait();
    expect_drop(&switch, &a, 1, "link_down");
    switch.remove("good").unwrap();
    assert!(!good.exists());
}

#[test]
fn a_device_that_fails_costs_no_other_port_of_the_change_its_peer() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.sock");
    let switch = Switch::new().unwrap();
    let [a] = frame_ports(&switch, ["a"]);
    switch.add(&format!("stream:{}", path.display())).unwrap();
    let mut peer = UnixStream::connect(&path).unwrap();
    until(|| row(&switch, "s").state == "up");
    let events = switch.events();
    let error = switch.change(|ports| ports.remove("s").and_then(|()| ports.add("tap:lo"))).unwrap_err();
    assert_eq!((error.port(), names(&switch)), (Some("lo"), vec!["a".to_owned(), "s".to_owned()]));
    peer.write_all(&[&60u32.to_be_bytes()[..], &broadcast(2)].concat()).unwrap();
    assert_eq!(a.receive(PATIENCE), Some(broadcast(2)));

    let all = std::iter::from_fn(|| events.receive(Duration::ZERO).ok());
    let of_the_device: Vec<_> = all.filter(|event| event.port == "lo").map(|event| event.kind).collect();
    assert!(
        matches!(of_the_device[..], [EventKind::Added, EventKind::Warning(_), EventKind::Removed]),
        "{of_the_device:?}"
    );
}

#[test]
fn a_port_whose_socket_cannot_be_made_again_refuses_the_change_and_stays() {
    let folder = tempfile::tempdir().unwrap();
    let switch = Switch::new().unwrap();
    switch.add(&spec(&folder.path().join("c.sock"), "")).unwrap();
    folder.close().unwrap();
    assert!(switch.set("c", &["disable=packed"]).unwrap_err().to_string().contains("its folder must exist"));
    assert_eq!(names(&switch), ["c"]);
}

#[test]
fn an_earlier_set_of_ports_cannot_remove_or_revive_a_port_that_has_a_handle() {
    let switch = Switch::new().unwrap();
    let restore = |earlier| switch.change(|ports| Ok(_ = std::mem::replace(ports, earlier))).unwrap_err().kind();
    let without = switch.port_set();
    let port = switch.add_frame_port("a").unwrap();
    let with = switch.port_set();
    assert_eq!((restore(without), names(&switch).len()), (ErrorKind::Conflict, 1));
    drop(port);
    assert_eq!((restore(with), names(&switch).len()), (ErrorKind::Conflict, 0));
}

struct CountingStrategy(Arc<AtomicUsize>);

impl Strategy for CountingStrategy {
    fn deliver(&mut self, transfers: &[Transfer<'_>]) {
        self.0.fetch_add(transfers.len(), SeqCst);
        transfers.iter().for_each(Transfer::copy);
    }
}

fn carry_through(switch: &Switch, keys: &str) -> PortRow {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("outside.sock");
    let name = switch.add(&spec(&path, keys)).unwrap();
    let mut inside = Vm::boot(switch, SPLIT);
    let mut outside = Guest::connect(&path, GuestConfig::default()).unwrap();
    until(|| row(switch, &name).state == "up");
    carry(&mut flow(), &mut inside.tx, outside.rx(), 500, || {});
    until(|| row(switch, &name).tx_frames == 500);
    assert_eq!(switch.set(&name, &["disable=uso"]).unwrap_err().kind(), ErrorKind::Conflict);
    let port = row(switch, &name);
    switch.remove(&name).unwrap();
    outside.connection.wait_for_close().unwrap();
    port
}

#[test]
fn a_programs_own_strategy_belongs_to_its_switch_alone() {
    let transfers = Arc::<AtomicUsize>::default();
    let counter = transfers.clone();
    let builder = Switch::builder().strategy("counting", move || CountingStrategy(counter.clone()));
    let switch = builder.default_strategy("counting").start().unwrap();
    assert_eq!(carry_through(&switch, ",strategy=copy").strategy, "copy");
    assert_eq!(transfers.load(SeqCst), 0);
    assert_eq!(carry_through(&switch, "").strategy, "counting");
    assert!(transfers.load(SeqCst) >= 500);
    assert_eq!(Switch::new().unwrap().add("/a.sock,strategy=counting").unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn remap_counts_its_frames_as_stats() {
    let port = carry_through(&Switch::new().unwrap(), ",strategy=remap");
    assert_eq!(port.copied.values().sum::<u64>(), 500);
    assert_eq!(port.stats.iter().filter(|stat| stat.name == "copied").map(|stat| stat.value).sum::<u64>(), 500);
}

#[cfg(feature = "daemon")]
#[test]
fn setters_run_in_the_program_that_the_builder_names() {
    let switch = Switch::builder().setter_program(env!("CARGO_BIN_EXE_vuswitch")).confine_workers().start().unwrap();
    assert_eq!(carry_through(&switch, ",strategy=s2h").strategy, "s2h");
}

#[test]
fn a_stream_port_exchanges_frames_with_a_program() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.sock");
    let switch = Switch::new().unwrap();
    let [inside] = frame_ports(&switch, ["inside"]);
    switch.add(&format!("stream:{}", path.display())).unwrap();
    let mut peer = UnixStream::connect(path).unwrap();
    peer.set_read_timeout(Some(PATIENCE)).unwrap();
    peer.write_all(&[&60u32.to_be_bytes()[..], &broadcast(1)].concat()).unwrap();
    assert_eq!(inside.receive(PATIENCE), Some(broadcast(1)));
    inside.send(&broadcast(2)).unwrap();
    let mut received = [0; 64];
    peer.read_exact(&mut received).unwrap();
    assert_eq!(received[4..], broadcast(2));
}

/// It takes root, for a network namespace of its own.
#[test]
fn a_tap_port_brings_the_hosts_frames() {
    // SAFETY: the table of descriptors stays shared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.expect("the test runs as root");
    let switch = Switch::new().unwrap();
    let [inside] = frame_ports(&switch, ["inside"]);
    switch.add("tap:t0").unwrap();
    let script = "ip address add 192.0.2.1/24 dev t0 && ip link set t0 up";
    assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
    std::net::UdpSocket::bind("192.0.2.1:0").unwrap().send_to(b"hello", "192.0.2.2:9").unwrap();
    let is_arp_for_it = |frame: Vec<u8>| frame[12..14] == [8, 6] && frame[38..42] == [192, 0, 2, 2];
    until(|| is_arp_for_it(inside.receive(PATIENCE).unwrap()));
}

#[test]
fn workers_come_and_go_under_pinned_ports() {
    let switch = Switch::builder().workers(2).balance_workers().start().unwrap();
    let [a, b] = frame_ports(&switch, ["a", "b"]);
    let third = switch.start_worker(None).unwrap();
    switch.set("a", &[format!("worker={third}")]).unwrap();
    let workers = switch.workers();
    assert_eq!((workers.len(), workers[2].worker, &*workers[2].queues[0].port), (3, third, "a"));
    assert_eq!(switch.remove_worker(third).unwrap_err().kind(), ErrorKind::Conflict);
    switch.set("a", &["worker=auto"]).unwrap();
    switch.remove_worker(third).unwrap();
    expect_passage(&a, &b, 1);
}

#[test]
fn a_capture_has_both_directions_and_survives_a_change_of_keys() {
    let switch = Switch::new().unwrap();
    let [a, b] = frame_ports(&switch, ["a", "b"]);
    let mut capture = switch.capture("a").unwrap();
    expect_passage(&a, &b, 1);
    switch.set("a", &["mtu=1400"]).unwrap();
    expect_passage(&b, &a, 2);
    let mut frames = Vec::new();
    until(|| {
        frames.extend(capture.read(PATIENCE).map(|frame| (frame.is_from_port, frame.bytes.to_vec())));
        frames.len() >= 2
    });
    assert_eq!(frames, [(true, broadcast(1)), (false, broadcast(2))]);
    assert!(!capture.has_ended() && capture.lost() == 0);
    drop(a);
    assert!(capture.has_ended());
}

#[test]
fn events_follow_a_ports_life_are_bounded_and_end_with_the_switch() {
    let switch = Switch::new().unwrap();
    let events = switch.events();
    let drain = || std::iter::from_fn(|| events.receive(Duration::ZERO).ok());
    let [a] = frame_ports(&switch, ["a"]);
    let kinds: Vec<_> = drain().map(|event| event.kind).collect();
    assert!(matches!(kinds[..], [EventKind::Added, .., EventKind::State { state: "up", .. }]), "{kinds:?}");

    for mtu in 1000..2030 {
        switch.set("a", &[format!("mtu={mtu}")]).unwrap();
    }
    assert_eq!(drain().filter(|event| event.port == "a" && event.kind == EventKind::Changed).count(), 1024);
    assert_eq!(events.lost(), 6);
    drop((a, switch));
    assert_eq!(drain().last().unwrap().kind, EventKind::Removed);
    assert_eq!(events.receive(PATIENCE), Err(RecvTimeoutError::Disconnected));
}

#[test]
fn a_program_impairs_a_link() {
    let switch = Switch::new().unwrap();
    let [a, b] = frame_ports(&switch, ["a", "b"]);
    switch.set("b", &["delay=20ms", "receive-rate=1gbit"]).unwrap();
    let start = std::time::Instant::now();
    expect_passage(&a, &b, 1);
    assert!(start.elapsed() >= Duration::from_millis(20));
    switch.set("b", &["loss=100%"]).unwrap();
    a.send(&broadcast(1)).unwrap();
    until(|| row(&switch, "b").drops.get("loss") == Some(&1));
}

#[test]
fn a_program_gives_its_ports_default_keys_and_mirrors_them() {
    let refused = Switch::builder().default_key("vlan", "0").start();
    assert_eq!(refused.err().map(|error| error.kind()), Some(ErrorKind::Invalid));
    let switch = Switch::builder().default_key("qinq", "100").start().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let _port = switch.add_socket_port("vm", folder.path().join("vm.sock")).unwrap();
    let [trunk, mirror] = frame_ports(&switch, ["trunk", "mirror"]);
    switch.change(|ports| ports.set("trunk", &["trunk=all"])).unwrap();
    switch.change(|ports| ports.set("mirror", &["mirror=vm"])).unwrap();
    let mut guest = Guest::connect(folder.path().join("vm.sock"), GuestConfig::default()).unwrap();
    let frame = broadcast(1);
    guest.send(&frame).unwrap();
    assert_eq!(trunk.receive(PATIENCE), Some([&frame[..12], &[0x81, 0, 0, 100], &frame[12..]].concat()));
    assert_eq!(mirror.receive(PATIENCE), Some(frame));
}
