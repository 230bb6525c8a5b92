//! Real DHCP clients, and what becomes of their leases.

use rustix::process::{Pid, kill_process};
use serde_json::Value;
use vuswitch_suite::{Rig, Signal, TestCase, eventually, tests};

use super::world::*;
use crate::host::*;

pub fn all() -> Vec<TestCase> {
    tests![
        dhclient_gets_a_fixed_address_in_another_subnet_and_gives_it_back,
        leases_outlast_a_change_a_dead_child_an_upgrade_and_with_a_state_file_a_restart,
        after_a_restart_without_a_state_file_no_address_in_use_is_offered,
        what_lies_behind_an_uplink_is_served_only_on_request,
        no_change_of_keys_takes_an_address_from_a_guest_or_gives_it_one_that_it_may_not_use,
    ]
}

fn dhclient_gets_a_fixed_address_in_another_subnet_and_gives_it_back(rig: &Rig) {
    in_world(rig, &["a", "web"], "nat,subnet=10.64.0.0/16,subnet6=fd00:1::/64,lease=web:10.64.3.20", |world| {
        assert_eq!(world.guest("a", 1).take_lease(), "10.64.0.15");
        let web = world.guest("web", 2);
        let bound = r#"[ $reason != BOUND ] || { ip address add $new_ip_address/$new_subnet_mask dev eth0; echo $new_routers $new_domain_name_servers >$0.log; }"#;
        web.sh(&format!("printf '#!/bin/sh\\n%s\\n' '{bound}' >script; chmod +x script; echo 'send host-name \"www\";' >conf; touch leased"));
        let files = "-cf $PWD/conf -sf $PWD/script -lf $PWD/leased -pf $PWD/pid eth0";
        let client = web.run(|| world.serve(68, &format!("dhclient -4 -d {files}")));
        eventually("the client is bound", || web.sh("cat script.log || true") == "10.64.0.2 10.64.0.3");
        eventually("the guest reaches the router by IPv6", || web.run(|| succeeds("ping -c 1 -W 1 fd00:1::2")));
        eventually("the lease has both addresses", || {
            let lease = &world.switch.json::<Vec<Value>>("leases")[1];
            assert_eq!([&lease["port"], &lease["mac"], &lease["name"]], ["web", "02:00:00:00:00:02", "www"]);
            lease["addresses"] == serde_json::json!(["10.64.3.20", "fd00:1::ff:fe00:2"])
        });
        assert!(
            world.switch.succeed(&["leases"]).contains("02:00:00:00:00:02  10.64.3.20, fd00:1::ff:fe00:2  www   in 2")
        );
        drop(client);
        web.sh(&format!("rm -f pid; dhclient -4 -r {files}"));
        eventually("the lease has ended", || world.leases() == ["a 10.64.0.15"]);
    });
}

fn leases_outlast_a_change_a_dead_child_an_upgrade_and_with_a_state_file_a_restart(rig: &Rig) {
    in_world(rig, &["a", "b"], "nat", |world| {
        let state = world.file("state").display().to_string();
        world.switch.flags(&["--state", &state]).restart();
        drop(world.booted("a", 1));
        let kill_child = || {
            eventually("the child runs", || {
                world
                    .switch
                    .children()
                    .iter()
                    .any(|&pid| kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).is_ok())
            });
            world.switch.wait_for_log(&["port nat", "opened"]);
        };
        kill_child();
        world.switch.succeed(&["port", "set", "nat", "forward=2222:22"]);
        upgrade(&world.switch);
        assert_eq!(world.leases(), ["a 10.0.2.15"]);
        world.switch.restart();
        assert_eq!(world.guest("b", 2).take_lease(), "10.0.2.16");
        assert_eq!(world.guest("a", 1).take_lease(), "10.0.2.15");
        world.switch.succeed(&["port", "remove", "a"]);
        assert_eq!(world.leases(), ["b 10.0.2.16"]);

        world.switch.kill();
        std::fs::write(format!("{state}.leases"), "{").unwrap();
        world.switch.spawn();
        assert!(!world.switch.wait_for_exit().success());
        world.switch.wait_for_log(&["state.leases", "move it away"]);
    });
}

fn after_a_restart_without_a_state_file_no_address_in_use_is_offered(rig: &Rig) {
    in_world(rig, &["a", "b"], "nat", |world| {
        // As a guest has it that took its lease from the last switch.
        let earlier = world.guest("a", 1);
        earlier.sh("ip address add 10.0.2.15/24 dev eth0");
        assert_eq!(world.guest("b", 2).take_lease(), "10.0.2.16");
    });
}

fn what_lies_behind_an_uplink_is_served_only_on_request(rig: &Rig) {
    in_world(rig, &["a"], "nat", |world| {
        world.switch.succeed(&["port", "add", "tap:t0"]);
        world.booted("a", 1).await_ipv6();
        let ask = "busybox udhcpc -f -q -n -T 1 -i t0 -s /bin/true -t";
        assert!(!succeeds(&format!("{ask} 1")));
        assert_eq!(sh("ip -6 route show default"), "");
        world.switch.succeed(&["port", "set", "nat", "serve=all"]);
        sh(&format!("{ask} 20"));
        assert_eq!(world.leases(), ["a 10.0.2.15", "t0 10.0.2.16"]);
    });
}

fn no_change_of_keys_takes_an_address_from_a_guest_or_gives_it_one_that_it_may_not_use(rig: &Rig) {
    in_world(rig, &["a", "b"], "nat", |world| {
        let first = world.booted("a", 1);
        assert!(world.switch.refuse(&["port", "set", "nat", "subnet=10.5.0.0/16"]).contains("hold leases"));
        world.switch.succeed(&["port", "set", "nat", "lease=b:10.0.2.15"]);
        world.expect_finding("b", "fixed_address_leased");
        first.sh("ip neighbour flush all; ping -c 1 -W 20 10.0.2.2");
        world.switch.succeed(&["port", "set", "nat", "lease=none"]);
        world.switch.succeed(&["port", "set", "b", "allow-ip=10.0.2.77+fec0::/64"]);
        assert_eq!(world.guest("b", 2).take_lease(), "10.0.2.77");
    });
}
