//! Tunnels between switches, and to Linux's own device.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::thread;

use serde_json::{Value, json};
use vuswitch_suite::qemu::{ChildConsole, QemuMachine, TcpTransfer, TestNic, UnixUser, boot};
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, binary, eventually, slow, tests};

use crate::gateway::world::{SERVER, SERVER6, in_world, succeeds};
use crate::host::*;
use crate::support::*;

pub fn all() -> Vec<TestCase> {
    let plain = tests![
        frames_cross_a_full_mesh_once_and_an_upgrade_loses_none,
        networks_share_a_socket_and_strangers_are_counted,
        tcp_at_mtu_1500_crosses_to_linuxs_device_and_doctor_names_the_mtu_for_the_rest,
        a_tunnel_waits_for_its_route_and_mistakes_are_refused,
        no_guest_reaches_a_tunnels_far_end_through_the_gateway,
        a_gateway_leases_no_address_that_is_in_use_behind_a_tunnel_and_doctor_names_a_second_one,
    ];
    [plain, slow(tests![a_guest_migrates_between_two_switches_during_a_transfer])].concat()
}

fn tunnel(from: u8, to: u8, keys: &str) -> String {
    format!("vxlan:127.0.0.{to},local=127.0.0.{from},{keys}")
}

/// Switches at 127.0.0.1 and on, each with these ports and a tunnel to every other.
fn mesh<const N: usize>(rig: &Rig, ports: &[&str]) -> [TestSwitch; N] {
    std::array::from_fn(|index| {
        let own = index as u8 + 1;
        let tunnels: Vec<_> =
            (1..=N as u8).filter(|&other| other != own).map(|other| tunnel(own, other, "vni=100")).collect();
        rig.switch(&tunnels.iter().map(String::as_str).chain(ports.iter().copied()).collect::<Vec<_>>())
    })
}

fn frames_cross_a_full_mesh_once_and_an_upgrade_loses_none(rig: &Rig) {
    isolate();
    let switches: [_; 3] = mesh(rig, &["a"]);
    let [mut a, mut b, mut c] = switches.each_ref().map(|switch| join(switch, "a", split()));
    // The second switch learns of c behind a tunnel, and the first forgets it.
    let hello = c.say(BROADCAST, 60);
    [&mut a, &mut b].into_iter().for_each(|guest| guest.expect(&hello));
    for link in ["link=down", "link=up"] {
        switches[0].succeed(&["port", "set", "127.0.0.3", link]);
    }
    let unknown = a.say(c.mac, 1514);
    let last = a.say(BROADCAST, 61);
    c.expect(&unknown);
    [&mut b, &mut c].into_iter().for_each(|guest| guest.expect(&last));
    // A duplicate or a loop would come before these.
    converse(&mut b, &mut c);
    converse(&mut a, &mut c);

    let conversation = talk(a, c);
    switches.iter().for_each(upgrade);
    assert_flawless(conversation.stop());
}

fn networks_share_a_socket_and_strangers_are_counted(rig: &Rig) {
    isolate();
    let switches = [[1, 2], [2, 1]].map(|[own, other]| {
        let [red, blue] = [("red", 1), ("blue", 2)]
            .map(|(name, vni)| tunnel(own, other, &format!("vni={vni},name=to-{name},network={name}")));
        rig.switch(&[&red, &blue, "red,network=red", "blue,network=blue"])
    });
    let [mut red, mut blue] = ["red", "blue"].map(|port| switches.each_ref().map(|switch| join(switch, port, split())));
    for [near, far] in [&mut red, &mut blue] {
        converse(near, far);
    }
    let datagram = |flags, vni| [&[flags, 0, 0, 0, 0, 0, vni, 0][..], &frame(BROADCAST, OUTSIDE, 60)].concat();
    for (from, bytes) in [
        ("127.0.0.9", datagram(8, 1)),
        ("127.0.0.2", datagram(8, 3)),
        ("127.0.0.2", datagram(0, 1)),
        ("127.0.0.2", vec![8]),
    ] {
        UdpSocket::bind((from, 0)).unwrap().send_to(&bytes, "127.0.0.1:4789").unwrap();
    }
    switches[0].wait_for_port("to-red", "counts them", |row| row.dropped("stranger") == 4);
    assert!(diagnosis(&switches[0]).contains("no tunnel has"));
    let [near, far] = &mut red;
    converse(near, far);
    switches[0].succeed(&["port", "remove", "to-red"]);
    let [near, far] = &mut blue;
    converse(near, far);
}

/// Sends a file each way over a connection from this thread's namespace.
fn exchange_files(listener: &TcpListener) {
    let file: Vec<u8> = (0..=250).cycle().take(3_000_001).collect();
    let near = TcpStream::connect_timeout(&listener.local_addr().unwrap(), PATIENCE).unwrap();
    let far = listener.accept().unwrap().0;
    for [mut from, mut to] in [[&near, &far], [&far, &near]] {
        let mut received = Vec::new();
        to.set_read_timeout(Some(PATIENCE)).unwrap();
        from.set_write_timeout(Some(PATIENCE)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| from.write_all(&file).and_then(|()| from.shutdown(Shutdown::Write)).unwrap());
            to.read_to_end(&mut received).unwrap();
        });
        assert!(received == file);
    }
}

fn tcp_at_mtu_1500_crosses_to_linuxs_device_and_doctor_names_the_mtu_for_the_rest(rig: &Rig) {
    in_world(rig, &[], "tap:t0", |world| {
        sh("ip address add 10.1.0.1/24 dev t0; ip address add fd00::1/64 dev t0");
        for (near, far, mtu) in [("192.0.2.1", SERVER, 1450), ("2001:db8::1", SERVER6, 1430)] {
            world.switch.succeed(&["port", "add", &format!("vxlan:{far},vni=7,name=tunnel")]);
            // The routes stand for a guest at MTU 1500 behind Linux's device, which advertises segments that long.
            let listeners = world.outside(|| {
                sh(&format!("ip link add vx up type vxlan id 7 remote {near} dstport 4789 dev eth0"));
                sh("ip address add 10.1.0.2/24 dev vx; ip address add fd00::2/64 dev vx");
                sh("ip route replace 10.1.0.0/24 dev vx advmss 1460; ip route add fd00::/64 dev vx metric 1 advmss 1440");
                ["10.1.0.2:7", "[fd00::2]:7"].map(|address| TcpListener::bind(address).unwrap())
            });
            sh("ip neighbour flush dev t0");
            for offloads in ["on", "off"] {
                sh(&format!("ethtool -K t0 tx {offloads} gso {offloads}; ethtool -K out tx {offloads}"));
                world.outside(|| sh(&format!("ethtool -K eth0 tx {offloads}")));
                listeners.iter().for_each(exchange_files);
            }
            assert_eq!(world.switch.port("tunnel").dropped("oversize"), 0);
            let ping = |len: usize| succeeds(&format!("ping -c 1 -W 1 -s {} 10.1.0.2", len - 28));
            assert!(world.switch.port("tunnel").dropped("over_path_mtu") == 0 && !ping(mtu + 1));
            eventually("a frame that fits crosses", || ping(mtu));
            assert!(diagnosis(&world.switch).contains(&format!("an MTU of {mtu}")));
            world.switch.succeed(&["port", "remove", "tunnel"]);
            world.outside(|| sh("ip link delete vx"));
        }
    });
}

fn a_tunnel_waits_for_its_route_and_mistakes_are_refused(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "vxlan:192.0.2.2,vni=1,name=t"]);
    let mut guest = join(&switch, "a", split());
    for address in ["192.0.2.1/24", "192.0.2.3/24"] {
        eventually("doctor says why it waits", || {
            guest.say(BROADCAST, 60);
            diagnosis(&switch).contains("no route to 192.0.2.2") && switch.port("t").state == "waiting"
        });
        add_nic(1);
        sh(&format!("ip address add {address} dev nic"));
        switch.wait_for_state("t", "up");
        sh("ip link delete nic");
    }
    let _taken = UdpSocket::bind("0.0.0.0:4790").unwrap();
    for (spec, cause) in [
        ("vxlan:192.0.2.2", "as in vni=100"),
        ("vxlan:192.0.2.2,vni=1", "port t has that VNI"),
        ("vxlan:192.0.2.2:4789,vni=2", "any port as port="),
        ("vxlan:239.1.1.1,vni=2", "one host's address"),
        ("vxlan:[::1],vni=2,local=127.0.0.1", "one version of IP"),
        ("vxlan:127.0.0.2,vni=2,port=4790", "choose another port="),
    ] {
        let complaint = switch.refuse(&["port", "add", spec]);
        assert!(complaint.contains(cause), "{complaint}");
    }
}

fn no_guest_reaches_a_tunnels_far_end_through_the_gateway(rig: &Rig) {
    in_world(rig, &["a"], "nat", |world| {
        world.switch.succeed(&["port", "add", &format!("vxlan:{SERVER},vni=7,network=other")]);
        let guest = world.booted("a", 1);
        guest.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap().send_to(b"forged", (SERVER, 4789)).unwrap();
        world.expect_finding("a", "tunnel_port");
    });
}

fn a_gateway_leases_no_address_that_is_in_use_behind_a_tunnel_and_doctor_names_a_second_one(rig: &Rig) {
    isolate();
    let [near, far]: [_; 2] = mesh(rig, &["nat,forward=0:22"]);
    let address = "ip -4 -o address show eth0 | grep -o '10[0-9.]*' | head -n 1";
    let mut command = Command::new(binary());
    command.arg("--control").arg(near.control()).args([
        "exec",
        "--",
        "sh",
        "-c",
        &format!("{address}; exec sleep 600"),
    ]);
    let first = ChildConsole::spawn(&mut command, UnixUser::current());
    first.read_until("10.0.2.254");
    assert_eq!(far.succeed(&["exec", "--", "sh", "-c", address]).trim(), "10.0.2.253");
    // The forward makes the far gateway ask for its guest.
    let port = far.json::<Vec<Value>>("ports")[1]["forwards"][0]["host_port"].as_u64().unwrap();
    let _client = TcpStream::connect(("127.0.0.1", port as u16)).unwrap();
    eventually("doctor names it", || diagnosis(&near).contains("another gateway"));

    drop(far);
    eventually("doctor names the closed end", || {
        near.succeed(&["exec", "--", "true"]);
        diagnosis(&near).contains("nothing listens on UDP port 4789")
    });
}

fn a_guest_migrates_between_two_switches_during_a_transfer(rig: &Rig) {
    isolate();
    let switches: [_; 2] = mesh(rig, &["vm", "peer"]);
    let machine = |switch: &TestSwitch, port, number| QemuMachine::new([TestNic::new(switch.socket(port), number)]);
    let [mut guest, peer] = boot([machine(&switches[0], "vm", 1), machine(&switches[0], "peer", 2)]);
    for (to, port_at_first) in [(1, "127.0.0.2"), (0, "vm")] {
        let target = machine(&switches[to], "vm", 1).arguments(&["-incoming", "defer"]).launch();
        TcpTransfer::start(&peer, &guest, &guest.nic(0).ipv4());
        let uri = json!({ "uri": format!("unix:{}", target.folder().join("migration").display()) });
        target.monitor("migrate-incoming", uri.clone());
        guest.monitor("migrate-set-parameters", json!({ "downtime-limit": 10_000, "max-bandwidth": 1 << 30 }));
        guest.monitor("migrate", uri);
        vuswitch_suite::within(vuswitch_suite::qemu::GUEST_PATIENCE, "the guest runs at its target", || {
            (target.monitor("query-status", json!({}))["running"] == true).then_some(())
        });
        let transfer = TcpTransfer { sender: &peer, receiver: &target };
        transfer.await_progress();
        transfer.finish();
        assert!(switches[0].fdb().iter().any(|it| it.mac == target.nic(0).mac() && it.port == port_at_first));
        target.assert_unharmed();
        guest = target;
    }
}
