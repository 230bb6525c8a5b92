//! Snooping, with Linux's own IGMP and MLD behind a TAP.

use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use etherparse::PacketBuilder;
use vuswitch_guest_driver::Guest;
use vuswitch_suite::{PATIENCE, Rig, TestCase, eventually, slow, tests};

use crate::host::*;
use crate::support::*;

pub fn all() -> Vec<TestCase> {
    [tests![linux_keeps_the_groups_that_it_joined_earlier], slow(tests![so_it_does_with_the_older_versions])].concat()
}

fn group_v4(number: u8) -> Ipv4Addr {
    Ipv4Addr::new(239, 1, 1, number)
}

fn group_v6(number: u8) -> Ipv6Addr {
    Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 0, number.into())
}

/// One datagram to the group of each family.
fn send(guest: &mut Guest, number: u8) {
    let source_v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).octets();
    let to = |destination| PacketBuilder::ethernet2(guest.mac, destination);
    let v4 = to([1, 0, 0x5e, 1, 1, number]).ipv4([192, 0, 2, 1], group_v4(number).octets(), 1).udp(9, 5004);
    let v6 = to([0x33, 0x33, 0, 0, 0, number]).ipv6(source_v6, group_v6(number).octets(), 1).udp(9, 5006);
    for headers in [v4, v6] {
        let mut bytes = Vec::new();
        headers.write(&mut bytes, &[number; 40]).unwrap();
        guest.send(&bytes).unwrap();
    }
}

fn linux_keeps_the_groups_that_it_joined_earlier(rig: &Rig) {
    joins_and_leaves(rig, 3, 2);
}

fn so_it_does_with_the_older_versions(rig: &Rig) {
    joins_and_leaves(rig, 2, 1);
}

fn joins_and_leaves(rig: &Rig, igmp_version: u8, mld_version: u8) {
    isolate();
    let switch = rig.switch(&["a", "tap:t0"]);
    // Linux repeats a report unasked, which must be over before the key is set.
    sh(&format!(
        "cd /proc/sys/net
        echo {igmp_version} >ipv4/conf/t0/force_igmp_version; echo 1 >ipv4/igmp_qrv
        echo {mld_version} >ipv6/conf/t0/force_mld_version; echo 0 >ipv6/conf/t0/accept_dad
        for interval in ipv[46]/conf/t0/*_unsolicited_report_interval; do echo 10 >$interval; done
        echo 0 >ipv6/conf/t0/disable_ipv6; ip address add 192.0.2.2/24 dev t0"
    ));
    let index = sh("ip -o link show t0 | cut -d: -f1").parse().unwrap();
    let sockets = ["0.0.0.0:5004", "[::]:5006"].map(|address| UdpSocket::bind(address).unwrap());
    sockets[0].join_multicast_v4(&group_v4(1), &Ipv4Addr::new(192, 0, 2, 2)).unwrap();
    sockets[1].join_multicast_v6(&group_v6(1), index).unwrap();
    let mut a = join(&switch, "a", split());
    eventually("no report is due", || {
        sh("awk '$3 ~ /^1:/' /proc/thread-self/net/igmp; awk '$5 ~ /[13579BDF]$/' /proc/thread-self/net/igmp6")
            .is_empty()
    });

    switch.succeed(&["port", "set", "t0", "snooping=on"]);
    let dropped = || switch.port("t0").dropped("not_joined");
    eventually("other groups stop", || {
        let is_filtered = dropped() > 0;
        send(&mut a, 2);
        send(&mut a, 1);
        for socket in &sockets {
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            assert_eq!(rustix::io::retry_on_intr(|| rustix::io::read(socket, &mut [0; 99])), Ok(40));
        }
        is_filtered
    });

    drop(sockets);
    eventually("the groups that were left stop", || {
        let before = switch.port("t0");
        send(&mut a, 1);
        let handled = |row: &vuswitch_suite::TestPortRow| row.tx_frames + row.dropped("not_joined");
        let after = switch.wait_for_port("t0", "has been sent both", |row| handled(row) >= handled(&before) + 2);
        after.dropped("not_joined") == before.dropped("not_joined") + 2
    });
}
