//! What guests cannot do on a network with a gateway.

use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};

use serde_json::Value;
use vuswitch_suite::{Rig, TestCase, eventually, tests};

use super::world::*;
use crate::host::*;

pub fn all() -> Vec<TestCase> {
    tests![
        the_host_is_closed_but_for_the_ports_that_are_listed,
        only_listed_destinations_are_reached_and_the_log_has_each_attempt,
        no_guest_speaks_for_the_gateway_or_a_lease_or_serves_dhcp_unless_it_is_a_router,
        what_is_left_for_a_guest_that_is_gone_reaches_no_other,
    ]
}

fn is_refused(guest: &NamespaceGuest<'_>, to: &str) -> bool {
    guest.connect(to).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

fn the_host_is_closed_but_for_the_ports_that_are_listed(rig: &Rig) {
    in_world(rig, &["a"], "nat", |world| {
        world.switch.flags(&["--metrics", "0.0.0.0:9464"]).restart();
        world.switch.succeed(&["port", "add", "nat,name=other,network=other,forward=2222:22"]);
        sh("ip address add 192.0.2.77/24 dev out");
        ["[::]:5432", "[::]:22"].into_iter().for_each(echo_at);
        let guest = world.booted("a", 1);
        guest.await_ipv6();
        let host = |port| {
            ["10.0.2.2", "[fec0::2]", "192.0.2.1", "192.0.2.77", "[2001:db8::1]"].map(|it| format!("{it}:{port}"))
        };
        assert!(host(5432).iter().all(|to| is_refused(&guest, to)));
        world.expect_finding("a", "host_not_allowed");

        world.switch.succeed(&["port", "set", "nat", "allow-host=5432"]);
        let open = host(5432).map(|to| guest.connect(&to).unwrap());
        assert!(open.iter().all(echoes) && host(22).iter().all(|to| is_refused(&guest, to)));
        world.switch.succeed(&["port", "set", "nat", "allow-host=all"]);
        upgrade(&world.switch);
        assert!(open.iter().all(echoes) && echoes(&guest.connect("10.0.2.2:22").unwrap()));
        assert!(["10.0.2.2:9464", "192.0.2.1:9464", "10.0.2.2:2222"].iter().all(|to| is_refused(&guest, to)));
        world.switch.succeed(&["port", "set", "nat", "allow-host=nothing"]);
        assert!(!open.iter().any(echoes));
    });
}

fn only_listed_destinations_are_reached_and_the_log_has_each_attempt(rig: &Rig) {
    in_world(rig, &["a", "b"], "nat,allow-to=*.example.org:7", |world| {
        let log = world.file("flows");
        world.switch.succeed(&["port", "set", "nat", &format!("flow-log={}", log.display())]);
        let _server = world.name_server();
        world.outside(|| ["[::]:7", "[::]:8"].map(echo_at));
        let [a, b] = [("a", 1), ("b", 2)].map(|(port, number)| world.booted(port, number));
        let [echo, other] = [7, 8].map(|port| format!("{SERVER}:{port}"));
        assert!(is_refused(&a, &echo));
        assert!(a.sh("dig -r @10.0.2.3 secret.example.com").contains("REFUSED"));
        a.sh(&format!("! dig -r +tries=1 @{SERVER} secret.example.com; dig -r +time=10 @10.0.2.3 www.example.org"));
        assert!(echoes(&a.connect(&echo).unwrap()) && is_refused(&a, &other) && is_refused(&b, &echo));
        let queries = fs::read_to_string(world.file("queries")).unwrap();
        assert!(queries.contains("www.example.org") && !queries.contains("secret"), "{queries}");
        world.expect_finding("a", "name_not_allowed");
        world.expect_finding("b", "destination_not_allowed");

        let open = a.connect(&echo).unwrap();
        assert!(echoes(&open) && echoes(&open));
        world.switch.succeed(&["port", "remove", "nat"]);
        assert!(!echoes(&open));
        let describe = |line: &str| {
            let it: Value = serde_json::from_str(line).unwrap();
            assert!(it["time"].as_str().unwrap().ends_with('Z'));
            ["port", "protocol", "name", "address", "bytes", "outcome"]
                .map(|field| it[field].to_string())
                .join(" ")
                .replace('"', "")
        };
        let mut lines: Vec<_> = fs::read_to_string(log).unwrap().lines().map(describe).collect();
        lines.sort();
        lines.dedup();
        let expected = [
            "a dns secret.example.com 10.0.2.3:53 0 refused",
            "a tcp null 192.0.2.2:7 0 refused",
            "a tcp www.example.org 192.0.2.2:7 10 closed",
            "a tcp www.example.org 192.0.2.2:7 20 reset",
            "a tcp www.example.org 192.0.2.2:8 0 refused",
            "a udp null 192.0.2.2:53 0 refused",
            "b tcp null 192.0.2.2:7 0 refused",
        ];
        assert_eq!(lines, expected);
    });
}

fn no_guest_speaks_for_the_gateway_or_a_lease_or_serves_dhcp_unless_it_is_a_router(rig: &Rig) {
    in_world(rig, &["a", "b", "thief"], "", |world| {
        let thief = world.guest("thief", 3);
        world.switch.succeed(&["port", "add", "nat"]);
        let [a, b] = [("a", 1), ("b", 2)].map(|(port, number)| world.booted(port, number));
        a.await_ipv6();
        thief.sh("for last in 2 3 16 99; do ip address add 10.0.2.$last/24 dev eth0; done; ip address add fec0::2/64 dev eth0");
        let answerers =
            |address| a.sh(&format!("arping -b -c 1 -I eth0 {address} | grep -o '\\[.*\\]' | sort -u")).to_lowercase();
        let ranges = "--dhcp-range=10.0.2.200,10.0.2.210 --dhcp-range=fec0::,ra-only --enable-ra --dhcp-leasefile=leased --no-ping";
        let _rogue = thief.run(|| world.serve(67, &format!("dnsmasq --no-daemon --conf-file=/dev/null -p 0 {ranges}")));
        upgrade(&world.switch);
        eventually("the gateway answers alone", || answerers("10.0.2.2") == "[52:55:0a:00:02:02]");
        assert_eq!(b.take_lease(), "10.0.2.16");
        assert_eq!([answerers("10.0.2.16"), answerers("10.0.2.99")], ["[02:00:00:00:00:02]", "[02:00:00:00:00:03]"]);
        assert!(a.sh("ping -c 1 -W 20 fec0::2; ip neighbour show fec0::2").contains("52:56:00:00:00:02"));
        assert_eq!(a.sh("ip -6 route show default | cut -d ' ' -f 3"), "fe80::2");
        world.expect_finding("thief", "address_leased");
        world.expect_finding("thief", "not_a_router");

        drop(b);
        world.switch.succeed(&["port", "set", "thief", "router=on"]);
        assert_eq!(answerers("10.0.2.16"), "[02:00:00:00:00:03]");
    });
}

fn what_is_left_for_a_guest_that_is_gone_reaches_no_other(rig: &Rig) {
    in_world(rig, &["a", "b"], "nat", |world| {
        let listener = world.outside(|| TcpListener::bind((SERVER, 7)).unwrap());
        let _b = world.booted("b", 2);
        let a = world.booted("a", 1);
        let _near = a.connect(&format!("{SERVER}:7")).unwrap();
        let mut far: TcpStream = listener.accept().unwrap().0;
        drop(a);
        world.switch.wait_for_state("a", "waiting");
        let before = world.switch.port("b").tx_bytes;
        std::io::Write::write_all(&mut far, &[7; 10_000]).unwrap();
        world.switch.wait_for_port("nat", "drops the segments", |row| row.dropped("guest_absent") > 0);
        assert!(world.switch.port("b").tx_bytes < before + 1400);
    });
}
