//! Two Linux stacks on a link that is slow, late or lossy.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_tcp_congestion;
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, eventually, tests};

use crate::host::*;
use crate::support::*;

pub fn all() -> Vec<TestCase> {
    tests![
        ping_sees_the_delay_the_duplicates_and_the_loss,
        tcp_gets_through_a_bad_link_no_faster_than_its_rate,
        broadcast_pings_are_cut_to_the_flood_rate,
        frames_from_a_tap_do_not_cut_through_a_delay_or_a_limit,
    ]
}

/// This thread is 192.0.2.1 behind port t0. The namespace is 192.0.2.2 behind t1.
fn two_hosts(rig: &Rig) -> (TestSwitch, TestNamespace, TestNamespace) {
    let far = isolate();
    let near = isolate();
    let switch = rig.switch(&["tap:t0", "tap:t1"]);
    sh(&format!("ip link add cable type veth peer name eth0 netns {}", far.path()));
    // Or the bridge and t1 would answer for t0.
    sh("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore; ip address add 192.0.2.1/24 broadcast + dev t0");
    sh("ip link add br0 up type bridge mcast_snooping 0; ip link set t1 master br0; ip link set cable master br0 up");
    far.enter();
    sh("ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up");
    near.enter();
    eventually("the far host answers", || ping("-c 1 -W 1 192.0.2.2").contains("seq=0"));
    (switch, near, far)
}

fn ping(arguments: &str) -> String {
    sh(&format!("busybox ping {arguments} || true"))
}

fn ping_sees_the_delay_the_duplicates_and_the_loss(rig: &Rig) {
    let (switch, _near, _far) = two_hosts(rig);
    switch.succeed(&["port", "set", "t1", "delay=30ms", "jitter=5ms"]);
    switch.succeed(&["port", "set", "t0", "delay=20ms", "duplicate=100%"]);
    let output = ping("-c 5 -i 0.02 -W 20 192.0.2.2");
    let times = output.lines().filter_map(|line| line.split_once("time=")?.1.split(' ').next()?.parse::<f64>().ok());
    assert!(times.clone().count() >= 5 && times.clone().all(|millis| millis >= 45.0), "{output}");
    assert!(output.contains("DUP!"), "{output}");

    switch.succeed(&["port", "set", "t1", "loss=100%"]);
    assert!(ping("-c 1 -W 1 192.0.2.2").contains("100% packet loss"));
    switch.wait_for_port("t1", "counts the loss", |row| row.dropped("loss") > 0);
}

fn tcp_gets_through_a_bad_link_no_faster_than_its_rate(rig: &Rig) {
    const LEN: usize = 1_000_000;
    let (switch, near, far) = two_hosts(rig);
    switch.succeed(&["port", "set", "t1", "receive-rate=20mbit,delay=1ms,jitter=500us,loss=1%,duplicate=1%,seed=7"]);
    far.enter();
    let listener = TcpListener::bind("192.0.2.2:5000").unwrap();
    near.enter();
    let mut random = SplitMix(1);
    let file: Vec<_> = (0..LEN).map(|_| random.word() as u8).collect();
    let start = Instant::now();
    let mut sender = TcpStream::connect("192.0.2.2:5000").unwrap();
    set_tcp_congestion(&sender, "reno").unwrap();
    sender.set_write_timeout(Some(PATIENCE)).unwrap();
    let mut receiver = listener.accept().unwrap().0;
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut copy = vec![0; LEN];
    thread::scope(|scope| -> io::Result<()> {
        scope.spawn(|| sender.write_all(&file).unwrap());
        receiver.read_exact(&mut copy[..LEN / 2])?;
        upgrade(&switch);
        receiver.read_exact(&mut copy[LEN / 2..])
    })
    .expect("the file arrives");
    assert_same(&copy, &file);
    assert!(start.elapsed() >= Duration::from_millis(400));
    assert!(switch.port("t1").dropped("loss") > 0);
}

fn broadcast_pings_are_cut_to_the_flood_rate(rig: &Rig) {
    let (switch, _near, _far) = two_hosts(rig);
    switch.succeed(&["port", "set", "t0", "flood-rate=10pps"]);
    let before = switch.port("t1").tx_frames;
    let start = Instant::now();
    ping("-c 100 -i 0.001 -W 1 192.0.2.255");
    switch.wait_for_port("t0", "counts the excess", |row| row.dropped("flood_rate") > 0);
    // An ARP request and a reply may have passed too.
    let passed = switch.wait_for_port("t1", "gets the burst", |row| row.tx_frames >= before + 8).tx_frames - before;
    assert!(passed as f64 <= 11.0 + 10.0 * start.elapsed().as_secs_f64(), "{passed}");
    assert!(ping("-c 1 -W 20 192.0.2.2").contains("seq=0"));
}

fn frames_from_a_tap_do_not_cut_through_a_delay_or_a_limit(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a,delay=60s", "tap:t0,peer=a,direct=on"]);
    let cable = RawSocket::on("t0");
    let mut a = join(&switch, "a", split());
    let sent = cable.say(a.mac, 100);
    switch.wait_for_port("a", "holds the frame", |row| row.delayed_frames == 1);
    switch.succeed(&["port", "set", "t0", "flood-rate=1pps"]);
    switch.succeed(&["port", "set", "a", "delay=off"]);
    a.expect(&sent);
    for _ in 0..100 {
        cable.say(BROADCAST, 100);
    }
    let row = switch.wait_for_port("t0", "counts the excess", |row| row.dropped("flood_rate") > 0);
    assert_eq!(row.direct_frames, 0);

    switch.succeed(&["port", "set", "t0", "flood-rate=off"]);
    eventually("frames cut through again", || {
        cable.say(a.mac, 100);
        a.try_receive().unwrap();
        switch.port("t0").direct_frames > 0
    });
}
