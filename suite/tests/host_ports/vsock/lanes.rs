//! Unmodified programs under `vuswitch-guest run`.

use serde_json::{Value, json};
use vuswitch_suite::qemu::{LinuxGuest, QemuMachine, TestNic, boot, socket_cases};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, slow, tests};

use crate::gateway::world::{GatewayWorld, SERVER, echo_at};
use crate::host::{sh, upgrade};

pub fn all() -> Vec<TestCase> {
    let quick = tests![the_socket_cases_end_alike_on_the_nic_and_on_lanes];
    let slow = slow(tests![
        real_programs_run_on_lanes_under_the_gateways_rules,
        a_stream_outlasts_pauses_and_upgrades_and_gets_an_error_from_any_crash,
    ]);
    [quick, slow].concat()
}

pub const ADDRESSES: [&str; 2] = ["10.0.2.15", "10.0.2.16"];
pub const RUN: &str = "vuswitch-guest run --";

/// Adds the ports of two guests, `a` and `b`, with vsock ports `av` and `bv`, and boots them.
pub fn two_guests(switch: &TestSwitch, keys: &str) -> [LinuxGuest; 2] {
    let guests = boot([("a", 0), ("b", 1)].map(|(name, index)| {
        let vsock = switch.socket(&format!("{name}v"));
        switch.succeed(&["port", "add", &switch.socket(name).to_string_lossy()]);
        switch.succeed(&["port", "add", &format!("vsock:{},cid={},{keys}", vsock.display(), ADDRESSES[index])]);
        let nic = TestNic::new(switch.socket(name), index as u8 + 1);
        QemuMachine::new([nic]).with_vsock(&vsock, ["", ",packed=on"][index])
    }));
    guests.iter().zip(ADDRESSES).for_each(|(guest, address)| guest.start_agent(address));
    guests
}

fn world(rig: &Rig, nat: &str, keys: &str) -> (GatewayWorld, [LinuxGuest; 2]) {
    let mut world = GatewayWorld::around(rig.unstarted_switch(&[nat]));
    let state = world.file("state");
    world.switch.flags(&["--state", &state.to_string_lossy()]).start();
    let guests = two_guests(&world.switch, keys);
    (world, guests)
}

/// The path and the reason of the latest connection whose description has that text.
#[track_caller]
pub fn path_of(guest: &LinuxGuest, connection: &str) -> String {
    let status: Value = serde_json::from_str(&guest.run("vuswitch-guest status --json")).unwrap();
    let is_it = |row: &&Value| row["connection"].as_str().unwrap().contains(connection);
    let row = status["connections"].as_array().unwrap().iter().rfind(is_it).unwrap_or_else(|| panic!("{status:#}"));
    format!("{}: {}", row["path"], row["reason"]).replace('"', "")
}

fn the_socket_cases_end_alike_on_the_nic_and_on_lanes(rig: &Rig) {
    let (world, [a, b]) = world(rig, "nat", "lanes=on");
    let _outside = world.outside(|| world.serve(7000, &format!("{} serve 7000", socket_cases().display())));
    b.start("server", &format!("{RUN} socket-cases serve 7000"));
    b.await_listener(7000);

    let on_nic = a.run(&format!("socket-cases {} 7000", ADDRESSES[1]));
    assert!(
        on_nic.contains("edge_epoll: EINPROGRESS, event 77, error 0, 3145728") && !on_nic.contains("FAILED"),
        "{on_nic}"
    );
    for (server, run) in [(ADDRESSES[1], RUN), (SERVER, "vuswitch-guest run --spin 0s --")] {
        let before = world.switch.port("a").rx_bytes;
        let on_lanes = a.run(&format!("{run} socket-cases {server} 7000"));
        assert!(on_lanes == on_nic, "on the NIC:\n{on_nic}\n\non lanes to {server}:\n{on_lanes}");
        assert!(world.switch.port("a").rx_bytes - before < 100_000, "{}", a.run("vuswitch-guest status"));
    }
    assert_eq!(world.switch.port("av").stat("vsock_refusals"), 2, "one case of each run is refused");
}

fn real_programs_run_on_lanes_under_the_gateways_rules(rig: &Rig) {
    let (world, [a, b]) =
        world(rig, "nat,forward=6379:10.0.2.16:6379+7001:10.0.2.16:7001,lease=a:10.0.2.15", "lanes=on");
    let switch = &world.switch;
    let set = |keys: &str| switch.succeed(&["port", "set", "nat", keys]);
    set(&format!(
        "flow-log={},allow-to=www.example.org:80+{SERVER}:5201+udp:{SERVER}:5201",
        world.file("flows").display()
    ));
    sh(&format!("head -c 8000000 /dev/urandom >{}", world.file("file").display()));
    let _names = world.name_server();
    let _servers = world.outside(|| [world.serve(80, "busybox httpd -f"), world.serve(5201, "iperf3 -s")]);
    world.outside(|| echo_at("0.0.0.0:7"));
    let on_nic = || switch.port("a").tx_bytes + switch.port("b").tx_bytes;

    a.run("echo nameserver 10.0.2.3 >/etc/resolv.conf");
    assert!(a.try_run(&format!("{RUN} curl -sS http://{SERVER}/file")).is_err());
    assert_eq!(path_of(&a, ":80"), "nic: the gateway refuses connections to destinations that are not listed");
    let sum = a.run(&format!("{RUN} curl -4 -sS http://www.example.org/file | md5sum"));
    assert_eq!(sum, sh(&format!("md5sum <{}", world.file("file").display())));
    let is_logged =
        |line: &str| line.contains(r#""port":"av""#) && line.contains("www.example.org") && line.contains("closed");
    eventually("the lane is in the flow log", || {
        std::fs::read_to_string(world.file("flows")).unwrap().lines().any(is_logged)
    });

    b.start("redis", &format!("{RUN} redis-server --save '' --protected-mode no"));
    b.start("iperf", &format!("{RUN} iperf3 -s"));
    [6379, 5201].into_iter().for_each(|port| b.await_listener(port));
    a.run(&format!("{RUN} redis-benchmark -h {} -n 2000 -c 10 -d 1000 -t set,get -q", ADDRESSES[1]));
    assert!(a.run(&format!("{RUN} redis-cli -h {} client list", ADDRESSES[1])).contains("addr=10.0.2.15:"));
    assert!(sh("redis-cli client list").contains("addr=10.0.2.2:"));
    sh("redis-benchmark -n 1000 -c 10 -d 1000 -t set,get -q");
    for flags in [
        format!("-c {}", ADDRESSES[1]),
        format!("-c {} -R -P 3", ADDRESSES[1]),
        format!("-c {SERVER}"),
        format!("-c {SERVER} -R"),
    ] {
        a.run(&format!("{RUN} iperf3 -n 20M {flags}"));
    }
    for flags in ["", "-R"] {
        a.run(&format!("{RUN} iperf3 -c {SERVER} -u -b 5M -n 500K {flags}"));
    }
    assert!(on_nic() < 50_000, "{} bytes took the NIC:\n{}", on_nic(), a.run("vuswitch-guest status"));

    // What lanes do not carry still works.
    a.run(&format!("{RUN} iperf3 -c {} -u -b 5M -n 200K", ADDRESSES[1]));
    assert_eq!(path_of(&a, "udp to 10.0.2.16"), "nic: UDP between guests stays on the NIC");
    b.start("plain", "socat TCP-LISTEN:7001,fork EXEC:cat");
    b.await_listener(7001);
    assert_eq!(a.run(&format!("echo hello | {RUN} socat - TCP:{}:7001", ADDRESSES[1])), "hello");
    assert_eq!(path_of(&a, ":7001"), "nic: no program listens there under vuswitch-guest");
    assert_eq!(sh("echo hello | socat -t 20 - TCP:127.0.0.1:7001"), "hello");

    // A caller is not lost while its server is stopped.
    b.run("killall -STOP redis-server");
    a.start("late", &format!("{RUN} redis-cli -h {} ping", ADDRESSES[1]));
    b.run("sleep 12; killall -CONT redis-server");
    assert_eq!(a.finish("late"), "PONG");

    set("allow-to=none");
    a.start("cut", &format!("! {RUN} iperf3 -c {SERVER} -t 1000 -b 1M"));
    a.run("until [ $(vuswitch-guest status | grep -c ' lane ') = 2 ]; do usleep 100000; done");
    set("allow-to=nothing");
    a.finish("cut");
}

fn a_stream_outlasts_pauses_and_upgrades_and_gets_an_error_from_any_crash(rig: &Rig) {
    let (mut world, [a, b]) = world(rig, "nat", "lanes=on,socket=connect");
    let _outside = world.outside(|| world.serve(7000, &format!("{} serve 7000", socket_cases().display())));
    let flows = |switch: &TestSwitch| {
        let before = switch.wait_for_state("av", "up").tx_bytes;
        switch.wait_for_port("av", "receives", |port| port.tx_bytes > before + (2 << 20));
    };
    let start = |switch: &TestSwitch| {
        b.run("killall socket-cases; usleep 200000");
        b.start("server", &format!("{RUN} socket-cases serve 7000"));
        b.await_listener(7000);
        a.run("rm -f /tmp/enough");
        a.start("sibling", &format!("{RUN} socket-cases {} 7000 endless_echo", ADDRESSES[1]));
        a.start("outside", &format!("{RUN} socket-cases {SERVER} 7000 endless_echo"));
        a.run("until [ $(vuswitch-guest status | grep -c ' lane ') = 2 ]; do usleep 100000; done");
        flows(switch);
    };
    let ends = || ["sibling", "outside"].map(|name| a.finish(name).replace("endless_echo: ", ""));

    start(&world.switch);
    for guest in [&a, &b] {
        upgrade(&world.switch);
        flows(&world.switch);
        guest.monitor("stop", json!({}));
        upgrade(&world.switch);
        guest.monitor("cont", json!({}));
        flows(&world.switch);
    }
    a.run("touch /tmp/enough");
    assert_eq!(ends(), ["intact"; 2]);

    start(&world.switch);
    world.switch.succeed(&["port", "set", "bv", "network=other"]);
    assert_eq!(a.finish("sibling"), "endless_echo: an error");
    world.switch.succeed(&["port", "set", "bv", "network=none"]);
    a.run("kill -9 $(pidof vuswitch-guest | tr ' ' '\\n' | sort -n | head -1)");
    assert_eq!(a.finish("outside"), "endless_echo: an error");
    a.run("while grep -qs vuswitch-pins /proc/*/comm; do usleep 100000; done");
    a.start_agent(ADDRESSES[0]);

    start(&world.switch);
    world.switch.restart();
    assert_eq!(ends(), ["an error"; 2]);
    for guest in [&a, &b] {
        guest.run("until [ $(grep -c connected /tmp/agent) = 2 ]; do usleep 100000; done");
    }
    start(&world.switch);
    a.run("touch /tmp/enough");
    assert_eq!(ends(), ["intact"; 2]);
    [a, b].iter().for_each(LinuxGuest::assert_unharmed);
}
