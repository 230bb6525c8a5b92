//! Verbs programs on soft RoCE, and on the engine.

use vuswitch_suite::qemu::{LinuxGuest, QemuMachine, TestNic, boot};
use vuswitch_suite::{Rig, TestCase, TestSwitch, slow, tests};

use super::lanes::{ADDRESSES, RUN, path_of, two_guests};
use crate::host::{isolate, sh, upgrade};

pub fn all() -> Vec<TestCase> {
    let quick = tests![the_verbs_cases_end_alike_on_soft_roce_and_on_the_engine];
    let slow = slow(tests![real_programs_run_on_the_engine_and_no_end_leaves_it_writing, soft_roce_crosses_a_tunnel,]);
    [quick, slow].concat()
}

fn rdma_guests(switch: &TestSwitch) -> [LinuxGuest; 2] {
    let guests = two_guests(switch, "rdma=on");
    guests.iter().for_each(LinuxGuest::start_rdma);
    guests
}

/// Runs the cases, and returns what the requester and the responder have printed.
fn cases([a, b]: &[LinuxGuest; 2], [on_a, on_b]: [&str; 2], selection: &str) -> String {
    b.start("cases", &format!("{on_b} verbs-cases serve 7000 {selection}"));
    a.run(&format!("{on_a} verbs-cases {} 7000 {selection}", ADDRESSES[1])) + "\n" + &b.finish("cases")
}

fn the_verbs_cases_end_alike_on_soft_roce_and_on_the_engine(rig: &Rig) {
    let switch = rig.switch(&[]);
    let guests = rdma_guests(&switch);
    let on_rxe = cases(&guests, ["", ""], "");
    let before = switch.port("a").rx_bytes;
    let on_engine = cases(&guests, [RUN, RUN], "");
    assert!(switch.port("a").rx_bytes - before < 50_000, "{}", guests[0].run("vuswitch-guest status"));
    assert!(
        on_engine.contains("RDMA_WRITE 100 WRONG_RKEY: posted 0 [1 remote access error] state 6, memory as it was"),
        "{on_engine}"
    );
    // Linux 6.1 reports these less exactly than the standard asks.
    let as_in_rxe = |line: &str| {
        let line = line.replace("local protection", "local QP operation").replace("local length", "local QP operation");
        if line.contains("SHORT_RECEIVE") { line.replace("remote invalid request", "remote operation") } else { line }
    };
    let differs = |&(rxe, engine): &(&str, &str)| rxe != engine && rxe != as_in_rxe(engine);
    let differences: Vec<_> = on_rxe.lines().zip(on_engine.lines()).filter(differs).collect();
    assert!(differences.is_empty() && on_rxe.lines().count() == on_engine.lines().count(), "{differences:#?}");

    // A pair whose peer is not under the library takes soft RoCE, with the receives that it has posted.
    assert_eq!(cases(&guests, ["", RUN], "GATHER"), cases(&guests, ["", ""], "GATHER"));
    assert_eq!(path_of(&guests[1], "rdma pair"), "rxe: its peer does not run on the engine");
}

fn run_programs([a, b]: &[LinuxGuest; 2], run: &str) {
    let perftest = ["ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_send_bw -e", "ib_atomic_bw", "ib_write_lat -s 64"];
    for program in perftest
        .map(|it| format!("{it} -F -n 20"))
        .iter()
        .map(String::as_str)
        .chain(["ibv_rc_pingpong -g 1 -n 50 -e -c"])
    {
        b.start("server", &format!("{run} {program}"));
        b.await_listener(18515);
        a.run(&format!("{run} {program} {}", ADDRESSES[1]));
        b.finish("server");
    }
    b.start("server", &format!("{run} rping -s -a {} -C 20 -V", ADDRESSES[1]));
    b.run("until rdma resource show cm_id | grep -q LISTEN; do usleep 100000; done");
    a.run(&format!("{run} rping -c -a {} -C 20 -V", ADDRESSES[1]));
    b.finish("server");
}

fn real_programs_run_on_the_engine_and_no_end_leaves_it_writing(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&[]);
    let state = switch.folder().join("state");
    switch.flags(&["--state", &state.to_string_lossy()]).start();
    let guests @ [a, b] = &rdma_guests(&switch);
    run_programs(guests, RUN);
    assert!(switch.port("a").rx_bytes < 100_000, "{}", a.run("vuswitch-guest status"));
    assert_eq!(switch.port("av").stat("rdma_pairs"), 8);

    let flows = |switch: &TestSwitch| {
        let before = switch.port("av").rx_bytes;
        switch.wait_for_port("av", "writes", |port| port.rx_bytes > before + (5 << 20));
    };
    let start = |switch: &TestSwitch| {
        b.run("rm -f /tmp/enough");
        b.start("cases", &format!("{RUN} verbs-cases serve 7000 ENDLESS"));
        a.start("cases", &format!("{RUN} verbs-cases {} 7000 ENDLESS", ADDRESSES[1]));
        flows(switch);
    };
    start(&switch);
    assert_eq!(path_of(a, "rdma pair"), "engine: to a guest of the switch");
    upgrade(&switch);
    flows(&switch);
    b.run("touch /tmp/enough");
    assert!(
        b.finish("cases").ends_with("no byte after deregistering") && a.finish("cases").ends_with("until an error")
    );

    let pinned = "awk '/foll_pin_acquired/ { all = $2 } /foll_pin_released/ { print all - $2 }' /proc/vmstat";
    start(&switch);
    assert_ne!(b.run(pinned), "0");
    b.run("killall -9 verbs-cases");
    assert!(a.finish("cases").ends_with("until an error"));
    b.run_until_it_succeeds(&format!("[ $({pinned}) = 0 ]"));

    start(&switch);
    switch.restart();
    assert!(a.finish("cases").ends_with("until an error"));
    guests.iter().for_each(LinuxGuest::assert_unharmed);
}

fn soft_roce_crosses_a_tunnel(rig: &Rig) {
    let far = isolate();
    let near = isolate();
    sh(&format!("ip link add cable up mtu 9100 type veth peer name cable mtu 9100 netns {}", far.path()));
    let switches = [(&near, 1, 2), (&far, 2, 1)].map(|(host, own, other)| {
        host.enter();
        sh(&format!("ip address add 198.51.100.{own}/24 dev cable; ip link set cable up"));
        rig.switch(&["guest", &format!("vxlan:198.51.100.{other},vni=1")])
    });
    let guests =
        boot([0, 1].map(|index| {
            QemuMachine::new([TestNic::new(switches[index].socket("guest"), index as u8 + 1)]).with_tools()
        }));
    for (guest, address) in guests.iter().zip(ADDRESSES) {
        guest.run(&format!("ifconfig eth0 {address} netmask 255.255.255.0 mtu 9000"));
        guest.start_rdma();
    }
    run_programs(&guests, "");
    assert!(switches[0].port("guest").rx_bytes > 3 << 20);
}
