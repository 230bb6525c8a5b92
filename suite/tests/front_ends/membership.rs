//! Linux guests on ports with `qinq`, `mirror` and `owner`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use vuswitch_suite::qemu::{TcpTransfer, TestNic, UnixUser};
use vuswitch_suite::uml::UmlMachine;
use vuswitch_suite::{Rig, TestCase, slow, tests};

use crate::support::uml;

pub fn all() -> Vec<TestCase> {
    slow(tests![an_owners_vlan_travels_inside_another_and_a_mirror_sees_it])
}

fn an_owners_vlan_travels_inside_another_and_a_mirror_sees_it(rig: &Rig) {
    let user = UnixUser::unprivileged();
    let switch = rig.switch(&[&format!("a,qinq=100,owner={}", user.uid), "trunk,trunk=100", "m,mirror=a"]);
    fs::set_permissions(switch.folder(), Permissions::from_mode(0o755)).expect("the folder is ours");
    let a = UmlMachine::new([TestNic::new(switch.socket("a"), 1)]).run_by(user).boot();
    let trunk = uml(&switch, "trunk", 2);
    let mirror = uml(&switch, "m", 3);
    a.run("modprobe 8021q && vconfig add eth0 7 && ifconfig eth0.7 198.51.100.1 up");
    trunk.run("modprobe 8021q && vconfig add eth0 100 && ifconfig eth0.100 203.0.113.2 up");
    trunk.run("vconfig add eth0.100 7 && ifconfig eth0.100.7 198.51.100.2 up");
    a.run("ip address add 203.0.113.1/24 dev eth0");

    for address in ["203.0.113.2", "198.51.100.2"] {
        a.run_until_it_succeeds(&format!("ping -c 1 -W 1 -s 1472 {address}"));
    }
    TcpTransfer::start(&a, &trunk, "198.51.100.2").finish();
    TcpTransfer::start(&trunk, &a, "198.51.100.1").finish();
    mirror.run_until_it_succeeds("test $(cat /sys/class/net/eth0/statistics/rx_bytes) -gt 100000");
    assert!(a.try_run(&format!("ping -c 1 -W 1 {}", mirror.nic(0).ipv4())).is_err());
    for guest in [&a, &trunk, &mirror] {
        guest.assert_unharmed();
    }
    assert_eq!(["a", "trunk", "m"].map(|port| switch.port(port).dropped("bad_offload")), [0; 3]);
}
