//! What guests do through a gateway.

use std::fs;
use std::net::{TcpStream, UdpSocket};

use serde_json::Value;
use vuswitch_suite::{PATIENCE, Rig, TestCase, eventually, tests};

use super::world::*;
use crate::host::*;

pub fn all() -> Vec<TestCase> {
    tests![
        curl_iperf3_and_ssh_work_over_both_versions_of_ip,
        transfers_are_whole_under_loss_and_delay,
        ping_and_udp_work_in_fragments_too_and_traceroute_finds_each_hop,
        no_ping_is_answered_in_the_place_of_another,
        names_are_resolved_by_the_gateway_the_hosts_file_and_whichever_server_works,
        forwards_lead_to_a_port_or_an_address_over_tcp_and_udp,
        a_forward_finds_a_silent_guest_and_answers_any_number_of_clients_from_the_address_that_they_use,
    ]
}

/// Downloads a file by curl and by ssh, and uploads it by ssh.
fn copy_files(world: &GatewayWorld, guest: &NamespaceGuest<'_>, len: usize, servers: &[&str]) {
    let hash = guest.sh(&format!("head -c {len} /dev/urandom | tee file | md5sum"));
    guest.sh("ssh-keygen -q -t ed25519 -N '' -f key; dropbearkey -t ed25519 -f host-key");
    guest.sh("mkdir -m 700 home home/.ssh; cp key.pub home/.ssh/authorized_keys");
    guest.sh("echo root:x:0:0::$PWD/home:/bin/sh >passwd; mount --bind passwd /etc/passwd");
    let _web = world.outside(|| world.serve(80, "busybox httpd -f -p 80"));
    let _ssh = world.outside(|| world.serve(22, "dropbear -F -s -r host-key -P /dev/null"));
    for server in servers {
        let host = if server.contains(':') { format!("[{server}]") } else { server.to_string() };
        assert_eq!(guest.sh(&format!("curl -q --noproxy '*' -sSf -m 60 http://{host}/file | md5sum")), hash);
        let ssh = format!(
            "timeout 60 ssh -F /dev/null -i key -o UserKnownHostsFile=/dev/null -o BatchMode=yes -o StrictHostKeyChecking=no root@{server}"
        );
        assert_eq!(guest.sh(&format!("{ssh} cat <file | md5sum")), hash);
    }
}

fn curl_iperf3_and_ssh_work_over_both_versions_of_ip(rig: &Rig) {
    in_world(rig, &["a"], "nat", |world| {
        let guest = world.booted("a", 1);
        guest.await_ipv6();
        copy_files(world, &guest, 5_000_003, &[SERVER, SERVER6]);
        for (arguments, port) in
            [SERVER, &format!("{SERVER6} -R -P 4"), &format!("{SERVER} -u -b 10M")].into_iter().zip(5201..)
        {
            let _server = world.outside(|| world.serve(port, &format!("iperf3 -s -p {port}")));
            let report: Value =
                serde_json::from_str(&guest.sh(&format!("timeout 60 iperf3 -J -n 1M -p {port} -c {arguments}")))
                    .unwrap();
            assert!(report["error"].is_null() && report["end"]["sum_sent"]["bytes"].as_u64() > Some(0), "{report}");
        }
        assert_eq!(diagnosis(&world.switch).trim(), "Nothing is wrong.");
    });
}

fn transfers_are_whole_under_loss_and_delay(rig: &Rig) {
    in_world(rig, &["a"], "nat", |world| {
        let guest = world.booted("a", 1);
        for port in ["a", "nat"] {
            world.switch.succeed(&["port", "set", port, "loss=2%", "delay=2ms", "seed=7"]);
        }
        copy_files(world, &guest, 700_001, &[SERVER]);
        assert!(["a", "nat"].iter().all(|port| world.switch.port(port).dropped("loss") > 0));
    });
}

fn ping_and_udp_work_in_fragments_too_and_traceroute_finds_each_hop(rig: &Rig) {
    in_world(rig, &["a"], "nat", |world| {
        let guest = world.booted("a", 1);
        guest.await_ipv6();
        for (server, router, any) in [(SERVER, "10.0.2.2", "0.0.0.0:0"), (SERVER6, "fec0::2", "[::]:0")] {
            for (target, size) in [(server, 56), (server, 20_000), (router, 4000)] {
                guest.sh(&format!("ping -c 1 -W 20 -s {size} {target}"));
            }
            let hops = guest.sh(&format!("traceroute -n -q 1 -N 1 -w 20 {server} | awk 'NR > 1 {{ print $2 }}'"));
            assert_eq!(hops, format!("{router}\n{server}"));

            let far = world.outside(|| UdpSocket::bind((server, 7)).unwrap());
            let near = guest.run(|| UdpSocket::bind(any).unwrap());
            [&far, &near].into_iter().for_each(|socket| socket.set_read_timeout(Some(PATIENCE)).unwrap());
            near.connect((server, 7)).unwrap();
            let mut buffer = vec![0; 1 << 16];
            for len in [0, 1472, 1473, 65_507] {
                let datagram: Vec<u8> = (0..=250).cycle().take(len).collect();
                near.send(&datagram).unwrap();
                let (got, client) = far.recv_from(&mut buffer).unwrap();
                far.send_to(&buffer[..got], client).unwrap();
                let got = near.recv(&mut buffer).unwrap();
                assert!(buffer[..got] == datagram, "{len} bytes to {server}");
            }
            drop(far);
            near.send(b"anybody?").unwrap();
            assert_eq!(near.recv(&mut buffer).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
        }
    });
}

fn no_ping_is_answered_in_the_place_of_another(rig: &Rig) {
    in_world(rig, &["a"], "nat", |world| {
        let guest = world.booted("a", 1);
        guest.sh("! ping -c 1 -W 0.3 192.0.2.99");
        assert!(guest.sh("ping -c 1 -W 20 198.51.100.1 || true").contains("Unreachable"));
        sh("echo 1 0 >/proc/sys/net/ipv4/ping_group_range");
        guest.sh(&format!("! ping -c 1 -W 20 {SERVER}"));
        world.expect_finding("a", "ping_not_permitted");
        assert!(diagnosis(&world.switch).contains("ping_group_range"));
    });
}

fn names_are_resolved_by_the_gateway_the_hosts_file_and_whichever_server_works(rig: &Rig) {
    in_world(rig, &["a", "Web"], "nat", |world| {
        let _server = world.name_server();
        let guest = world.booted("a", 1);
        let web = world.booted("Web", 2);
        [&guest, &web].into_iter().for_each(NamespaceGuest::await_ipv6);
        web.sh("ping -c 1 -W 20 fec0::2");
        let dig = |arguments: &str| guest.sh(&format!("dig -r +short +time=10 {arguments}"));
        for server in ["@10.0.2.3", "@10.0.2.3 +tcp", "@fec0::3"] {
            assert_eq!(dig(&format!("{server} www.example.org")), format!("cdn.example.net.\n{SERVER}"));
            assert_eq!(
                dig(&format!("{server} web.internal host.internal -x 10.0.2.15")),
                "10.0.2.16\n10.0.2.2\na.internal."
            );
            assert_eq!(dig(&format!("{server} web.internal AAAA")), "fec0::ff:fe00:2");
            assert!(dig(&format!("{server} long.example.org TXT")).len() > 2000);
        }
        assert!(guest.sh("dig -r @10.0.2.3 nobody.internal").contains("NXDOMAIN"));

        fs::write(world.file("hosts"), "198.51.100.7 printer\n127.0.1.1 box\n").unwrap();
        fs::write(
            world.file("resolv.conf"),
            format!("nameserver 127.0.0.1\nnameserver 192.0.2.99\nnameserver {SERVER6}\n"),
        )
        .unwrap();
        eventually("the files are read again", || dig("@10.0.2.3 printer") == "198.51.100.7");
        assert_eq!(dig("@10.0.2.3 box"), "10.0.2.2");
        assert_eq!(dig("@10.0.2.3 cdn.example.net"), SERVER);
        fs::write(world.file("resolv.conf"), "").unwrap();
        eventually("no server is left", || guest.sh("dig -r @10.0.2.3 cdn.example.net").contains("SERVFAIL"));
        world.expect_finding("a", "no_name_server");
    });
}

fn forwards_lead_to_a_port_or_an_address_over_tcp_and_udp(rig: &Rig) {
    in_world(
        rig,
        &["a", "b"],
        "nat,forward=2222:7+0:b:7+udp:0.0.0.0:5353:10.0.2.99:53+[::1]:2222:7+2223:nobody:7",
        |world| {
            let first = world.booted("a", 1);
            first.run(|| echo_at("10.0.2.15:7"));
            let by_hand = world.guest("b", 2);
            by_hand.sh("ip address add 10.0.2.99/24 dev eth0; ip route add default via 10.0.2.2");
            by_hand.run(|| echo_at("10.0.2.99:7"));

            let server = by_hand.run(|| UdpSocket::bind("10.0.2.99:53").unwrap());
            let client = world.outside(|| UdpSocket::bind((SERVER, 999)).unwrap());
            [&server, &client].into_iter().for_each(|socket| socket.set_read_timeout(Some(PATIENCE)).unwrap());
            client.send_to(b"question", "192.0.2.1:5353").unwrap();
            assert_eq!(server.recv_from(&mut [0; 9]).unwrap(), (8, client.local_addr().unwrap()));
            server.send_to(b"answer", (SERVER, 999)).unwrap();
            assert_eq!(client.recv_from(&mut [0; 9]).unwrap(), (6, "192.0.2.1:5353".parse().unwrap()));

            let chosen = || world.switch.json::<Vec<Value>>("ports")[2]["forwards"][1]["host_port"].as_u64().unwrap();
            let free = chosen();
            upgrade(&world.switch);
            for address in ["127.0.0.1:2222".to_owned(), "[::1]:2222".to_owned(), format!("127.0.0.1:{free}")] {
                eventually("the forward answers", || {
                    let connection = TcpStream::connect(&address).unwrap();
                    connection.set_read_timeout(Some(PATIENCE)).unwrap();
                    echoes(&connection)
                });
            }
            assert_eq!(chosen(), free);
            assert!(!echoes(&TcpStream::connect("127.0.0.1:2223").unwrap()));
            world.expect_finding("nat", "forward_unanswered");
        },
    );
}

fn a_forward_finds_a_silent_guest_and_answers_any_number_of_clients_from_the_address_that_they_use(rig: &Rig) {
    in_world(rig, &["a"], "nat,forward=udp:0.0.0.0:7:a:7", |world| {
        let guest = world.guest("a", 1);
        guest.sh("ip address add 10.0.2.99/24 dev eth0");
        let server = guest.run(|| UdpSocket::bind("10.0.2.99:7").unwrap());
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        for port in 20_000..22_500 {
            let client = UdpSocket::bind(("127.0.0.1", port)).unwrap();
            client.set_read_timeout(Some(PATIENCE)).unwrap();
            client.send_to(b"?", "127.0.0.5:7").unwrap();
            server.send_to(b"!", server.recv_from(&mut [0]).unwrap().1).unwrap();
            assert_eq!(client.recv_from(&mut [0]).unwrap(), (1, "127.0.0.5:7".parse().unwrap()));
        }
    });
}
