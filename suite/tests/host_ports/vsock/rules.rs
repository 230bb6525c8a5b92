//! What a guest that lies or takes too much gets, with this process as the guests.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixListener;
use std::sync::atomic::Ordering::SeqCst;

use vuswitch_guest_abi::agent::{AGENT_PORT, FromAgent, LaneProtocol, ToAgent};
use vuswitch_guest_abi::lane::RING_LEN;
use vuswitch_guest_abi::verbs::{RegionTerms, VerbsRefusal, VerbsRequest, opcode, status};
use vuswitch_suite::vsock::{DriverPacket, TestAgent, TestLane, TestQueuePair, TestVsock, packet_op};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, eventually_some, tests};

use crate::host::{diagnosis, isolate, upgrade};

pub fn all() -> Vec<TestCase> {
    tests![
        a_guest_cannot_send_as_another_or_beyond_its_credit,
        a_guest_has_a_quota_of_connections_and_only_root_is_its_agent,
        seeded_garbage_from_one_guest_leaves_two_others_lane_intact,
        a_lane_that_lies_is_reset_and_a_released_one_is_written_no_more,
        rdma_keeps_to_networks_and_quotas_and_stops_at_a_deregistration,
        lanes_open_no_way_round_the_keys_of_their_guests_nic,
        the_ports_are_saved_and_configured_as_any_others,
        keys_that_could_not_hold_are_refused,
    ]
}

fn add(switch: &TestSwitch, name: &str, keys: &str) {
    switch.succeed(&["port", "add", &format!("vsock:{},{keys}", switch.socket(name).display())]);
}

fn plain_guest(switch: &TestSwitch, name: &str, cid: u32) -> TestVsock {
    add(switch, name, &format!("cid={cid},network=x,host={}", switch.folder().join(name).display()));
    TestVsock::connect(&switch.socket(name), cid, cid.is_multiple_of(2))
}

fn agents<const N: usize>(switch: &TestSwitch) -> [TestAgent; N] {
    std::array::from_fn(|index| {
        let (name, address) = (format!("g{index}"), Ipv4Addr::new(10, 0, 2, 15 + index as u8));
        add(switch, &name, &format!("cid={address},lanes=on,rdma=on"));
        TestAgent::connect(&switch.socket(&name), address, index % 2 == 1)
    })
}

/// Sends more than both rings hold, and calls `meanwhile` as it goes.
#[track_caller]
fn expect_intact(a: &mut TestAgent, b: &mut TestAgent, [from, to]: &[TestLane; 2], mut meanwhile: impl FnMut()) {
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(5 * RING_LEN + 7).collect();
    let (mut sent, mut received, mut arrived) = (0, 0, vec![0; bytes.len()]);
    eventually("the bytes arrive", || {
        sent += a.send(from, &bytes[sent..]);
        meanwhile();
        received += b.receive(to, &mut arrived[received..]);
        received == bytes.len()
    });
    assert!(arrived == bytes);
}

fn a_guest_cannot_send_as_another_or_beyond_its_credit(rig: &Rig) {
    let switch = rig.switch(&[]);
    let [mut a, mut b, mut liar] = [("a", 3), ("b", 4), ("c", 5)].map(|(name, cid)| plain_guest(&switch, name, cid));
    let (from_a, at_b) = ((70, 4, 80), (80, 3, 70));
    a.start_call(from_a);
    assert!(b.await_answer(at_b) && a.await_answer(from_a));
    for op in [packet_op::DATA, packet_op::RESET, packet_op::REQUEST] {
        liar.send(a.packet(from_a, op), b"forged");
    }
    switch.wait_for_port("c", "refuses", |port| port.stat("vsock_refusals") == 3);
    a.write(from_a, b"true");
    assert_eq!((b.read(at_b, 4), b.sockets.len()), (b"true".to_vec(), 1));

    // The host never reads, so all that gets past the socket's buffer would have to be kept.
    let listener = UnixListener::bind(switch.folder().join("c_9")).unwrap();
    let greedy = (70, 2, 9);
    assert!(liar.call(greedy));
    (0..64).for_each(|_| liar.send(liar.packet(greedy, packet_op::DATA), &[7; 1 << 16]));
    liar.until(greedy, |socket| socket.is_reset);
    let mut kept = Vec::new();
    listener.accept().unwrap().0.read_to_end(&mut kept).unwrap();
    assert!(kept.len() < 1 << 20, "{}", kept.len());
}

fn a_guest_has_a_quota_of_connections_and_only_root_is_its_agent(rig: &Rig) {
    let switch = rig.switch(&[]);
    let [mut a, mut b, mut c] = [("a", 3), ("b", 4), ("c", 5)].map(|(name, cid)| plain_guest(&switch, name, cid));
    for port in 0..1024 {
        a.start_call((port, 4, 80));
        assert!(b.await_answer((80, 3, port)) && a.await_answer((port, 4, 80)));
    }
    assert!(!a.call((5000, 4, 80)));
    c.start_call((1, 4, 80));
    assert!(b.await_answer((80, 5, 1)) && c.await_answer((1, 4, 80)));
    assert!(!c.call((1000, 2, AGENT_PORT)), "the port has no lanes");

    add(&switch, "d", "cid=10.0.2.15,lanes=on");
    let mut d = TestVsock::connect(&switch.socket("d"), Ipv4Addr::new(10, 0, 2, 15).into(), false);
    assert_eq!([1024, 1023, 1022].map(|port| d.call((port, 2, AGENT_PORT))), [false, true, false]);
    assert!(!d.call((1, 4, 80)), "it is in another network");
}

fn seeded_garbage_from_one_guest_leaves_two_others_lane_intact(rig: &Rig) {
    let switch = rig.switch(&[]);
    let [mut a, mut b, mut vandal] = agents(&switch);
    let sound = a.open_lane_to(&mut b);
    let lanes: Vec<_> = (0..8).map(|_| vandal.open_lane_to(&mut b)).collect();
    let cids = [2, a.vsock.cid, b.vsock.cid, vandal.vsock.cid, 0, u32::MAX];
    let mut random = fastrand::Rng::with_seed(1);
    let mut misbehave = || {
        for _ in 0..200 {
            let [lane, _] = &lanes[random.usize(..lanes.len())];
            lane.memory.write(64 * random.usize(..7) + random.usize(..8), &[random.u8(..)]);
            let stray = (random.u32(1995..2010), cids[random.usize(..cids.len())], AGENT_PORT + random.u32(..4));
            let packet = vandal.vsock.packet(if random.u8(..) < 8 { lane.tuple } else { stray }, random.u16(..9));
            let packet = DriverPacket { flags: random.u32(..4), window: random.u32(..) >> random.u32(..32), ..packet };
            vandal
                .vsock
                .send(DriverPacket { socket_type: random.u16(..4), ..packet }, &[b'\n'; 9][..random.usize(..9)]);
            vandal.vsock.pump();
        }
    };
    for _ in 0..3 {
        expect_intact(&mut a, &mut b, &sound, &mut misbehave);
        upgrade(&switch);
    }
    assert!(switch.port("g2").stat("vsock_refusals") > 100);
    assert_eq!(switch.log_lines(&["panicked"]), [""; 0]);
}

fn a_lane_that_lies_is_reset_and_a_released_one_is_written_no_more(rig: &Rig) {
    let switch = rig.switch(&[]);
    let [mut a, mut b] = agents(&switch);
    let [liar, victim] = a.open_lane_to(&mut b);
    liar.rings.header().send_produced.store(RING_LEN as u32 + 1, SeqCst);
    a.vsock.signal(liar.tuple, packet_op::CREDIT_UPDATE);
    b.vsock.until(victim.tuple, |socket| socket.is_reset);
    assert_eq!(victim.rings.unread(), 0);

    let lanes @ [from, to] = &a.open_lane_to(&mut b);
    expect_intact(&mut a, &mut b, lanes, || {});
    b.tell(&FromAgent::Abandon { lane: to.tuple.0.into() });
    while b.hear() != (ToAgent::Released { lane: to.tuple.0.into(), reason: None }) {
        a.send(from, &[1; 1000]);
    }
    to.memory.fill(0xaa);
    a.send(from, &[1; 1000]);
    a.vsock.until(from.tuple, |socket| socket.is_reset);
    assert!(to.memory.to_vec().iter().all(|&byte| byte == 0xaa));

    // The end of an agent takes all its lanes with it.
    let [from, _] = a.open_lane_to(&mut b);
    let (_, mut grant) = b.new_lane();
    grant.pages[0][1] -= 1;
    b.tell(&FromAgent::Open {
        grant,
        protocol: LaneProtocol::Tcp,
        source_port: 1,
        to: "10.0.2.15:80".parse().unwrap(),
    });
    b.vsock.until(TestAgent::TUPLE, |socket| socket.is_reset);
    a.vsock.until(from.tuple, |socket| socket.is_reset);
}

fn rdma_keeps_to_networks_and_quotas_and_stops_at_a_deregistration(rig: &Rig) {
    const LEN: usize = 8 << 20;
    let switch = rig.switch(&[]);
    let [mut a, mut b] = agents(&switch);
    let mut connected = |number| {
        let [ours, theirs] = [&mut a, &mut b].map(|agent| TestQueuePair::new(agent, number, LEN));
        assert_eq!([ours.connect(&mut a, b.vsock.cid), theirs.connect(&mut b, a.vsock.cid)], [Ok(()); 2]);
        ours.region.fill(1);
        [ours, theirs]
    };
    let [[ours, theirs], [second, second_theirs]] = [connected(1), connected(2)];
    let outcome = |pair: &TestQueuePair| eventually_some("a completion", || pair.poll());
    ours.post(&mut a, opcode::WRITE, 0, LEN as u32);
    upgrade(&switch);
    assert!(outcome(&ours) == status::SUCCESS && theirs.region.to_vec() == ours.region.to_vec());

    (1..TestQueuePair::DEPTH).for_each(|_| ours.post(&mut a, opcode::WRITE, 0, LEN as u32));
    assert_eq!(b.verbs(1, VerbsRequest::RemoveRegion { key: 1 }, None), Ok(()));
    theirs.region.fill(2);
    ours.post(&mut a, opcode::WRITE, 0, 1);
    assert_eq!(
        std::iter::repeat_with(|| outcome(&ours)).find(|&it| it != status::SUCCESS),
        Some(status::REMOTE_ACCESS)
    );
    assert!(theirs.region.to_vec().iter().all(|&byte| byte == 2));

    switch.succeed(&["port", "set", "g1", "network=other"]);
    second.post(&mut a, opcode::WRITE, 0, 8);
    assert_eq!((outcome(&second), second_theirs.region.to_vec()[0]), (status::RETRY_EXCEEDED, 0));
    assert_eq!(second_theirs.connect(&mut b, a.vsock.cid), Err(VerbsRefusal::NoSibling));

    let page = a.vsock.allocate(1);
    let region = |key| RegionTerms { key, domain: 0, address: 0, virtual_address: 0, len: 1, access: 0 };
    let taken = (0..5000).take_while(|&key| a.verbs(9, VerbsRequest::AddRegion(region(key)), Some(&page)).is_ok());
    assert_eq!(taken.count(), 4096 - 2);
}

fn lanes_open_no_way_round_the_keys_of_their_guests_nic(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a,allow-ip=10.0.2.15/32", "b", "nat,allow-host=all"]);
    let [mut a, mut b] = agents(&switch);
    assert!(diagnosis(&switch).contains("port g1: another guest may get 10.0.2.16"));
    let set = |port, keys| switch.succeed(&["port", "set", port, keys]);
    set("nat", "lease=b:10.0.2.16");
    set("a", "isolated=on");
    let _server = TcpListener::bind("127.0.0.1:80").unwrap();
    let [to_host, to_b] = ["10.0.2.2:80", "10.0.2.16:80"].map(|to| to.parse().unwrap());
    for (key, value, reaches_host) in
        [("isolated", "on", true), ("allow-out", "443", false), ("vlan", "5", false), ("delay", "1ms", false)]
    {
        let [lane, _] = a.open_lane_to(&mut b);
        let outward = b.open_lane(to_host).unwrap();
        set("b", format!("{key}={value}").leak());
        a.vsock.until(lane.tuple, |socket| socket.is_reset);
        assert!(a.open_lane(to_b).is_err(), "{key}");
        if !reaches_host {
            b.vsock.until(outward.tuple, |socket| socket.is_reset);
            assert!(diagnosis(&switch).contains(&format!("port b, has {key}=")));
        }
        assert_eq!(b.open_lane(to_host).is_ok(), reaches_host, "{key}");
        set("b", format!("{key}={}", if reaches_host { "off" } else { "none" }).leak());
    }
}

fn the_ports_are_saved_and_configured_as_any_others(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&[]);
    let [state, config] = ["state", "config"].map(|name| switch.folder().join(name).display().to_string());
    let file = |host| {
        format!(
            "[[port]]\npath = 'vsock:c.sock'\ncid = 9\nhost = '{host}'\n[[port]]\npath = 'shared:d.sock'\nsize = '1M'"
        )
    };
    std::fs::write(&config, file("first")).unwrap();
    switch.flags(&["--state", &state, "--config", &config]).start();
    add(&switch, "a", "cid=10.0.2.15,lanes=on,rdma=on");
    switch.succeed(&["port", "add", &format!("shared:{}", switch.socket("b").display())]);
    std::fs::write(&config, file("second")).unwrap();
    switch.succeed(&["reload"]);
    upgrade(&switch);
    switch.restart();
    assert_eq!(switch.ports().len(), 4);
    TestAgent::connect(&switch.socket("a"), Ipv4Addr::new(10, 0, 2, 15), false);
    let _listener = UnixListener::bind(switch.folder().join("second_7")).unwrap();
    assert!(TestVsock::connect(&switch.socket("c"), 9, false).call((70, 2, 7)));
}

fn keys_that_could_not_hold_are_refused(rig: &Rig) {
    let switch = rig.switch(&[]);
    add(&switch, "a", "cid=3,network=x");
    add(&switch, "alone", "cid=3");
    for (keys, cause) in [
        ("cid=2", "use a number from 3"),
        ("cid=3,network=x", "CID"),
        ("lanes=on", "cid=10.0.2.15"),
        ("vlan=10", "vlan"),
        ("delay=1ms", "delay"),
    ] {
        let complaint = switch.refuse(&["port", "add", &format!("vsock:{},{keys}", switch.socket("b").display())]);
        assert!(complaint.contains(cause), "{keys}: {complaint}");
    }
    let s2h = Rig { strategy: "s2h".to_owned() }.switch(&[]);
    assert!(s2h.refuse(&["port", "add", &format!("vsock:{}", s2h.socket("a").display())]).contains("strategy=copy"));
    add(&s2h, "a", "strategy=copy");

    assert!(switch.refuse(&["capture", "a", "--write", "-"]).contains("no Ethernet frames"));
    let flags = switch.command(&["port", "show", "a", "--for", "qemu"]);
    assert!(String::from_utf8_lossy(&flags.stdout).contains("-device vhost-user-vsock-pci"));
    assert!(String::from_utf8_lossy(&flags.stderr).contains("will not migrate"));
    assert!(switch.succeed(&["port", "show", "a"]).contains("will not migrate"));
}
