//! The example of many hosts: Linux's VXLAN and FRR's BGP EVPN behind each switch's TAP port.

use std::fs;
use std::process::Command;

use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::qemu::{ChildConsole, GUEST_PATIENCE, UnixUser};
use vuswitch_suite::{Rig, STRATEGIES, TestCase, TestSwitch, eventually, tests, within};

use crate::host::*;
use crate::support::*;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/evpn");
const ADDRESSES: [&str; 3] = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];

pub fn all() -> Vec<TestCase> {
    tests![guests_on_three_hosts_reach_each_other_and_an_address_moves]
}

struct EvpnHost {
    _routing: [ChildConsole; 2],
    switch: TestSwitch,
    namespace: TestNamespace,
}

impl EvpnHost {
    /// Each host's guests have another strategy.
    fn start(index: usize, underlay: &TestNamespace) -> Self {
        let (namespace, address) = (isolate(), ADDRESSES[index]);
        sh(&format!("ip link add eth0 mtu 1550 type veth peer name host{index} mtu 1550 netns {}", underlay.path()));
        sh(&format!("ip address add {address}/24 dev eth0; ip link set eth0 up"));
        underlay.enter();
        sh(&format!("ip link set host{index} master underlay up"));
        namespace.enter();

        sh(&format!("{EXAMPLE}/links.sh {address} root"));
        let switch = Rig { strategy: STRATEGIES[index].to_owned() }.switch(&["a", "b", "tap:evpn0"]);
        let folder = switch.folder().join("frr");
        fs::create_dir(&folder).unwrap();
        let config = sh(&format!("{EXAMPLE}/frr-conf.sh {address} {}", ADDRESSES.join(" ")));
        fs::write(folder.join("bgpd.conf"), config + "\n").unwrap();
        fs::write(folder.join("zebra.conf"), "").unwrap();
        sh(&format!("chmod a+x {}; chown -R frr {}", switch.folder().display(), folder.display()));
        let daemon = |name: &str| {
            let mut command = Command::new(format!("/usr/lib/frr/{name}"));
            for (flag, file) in [("-f", format!("{name}.conf")), ("-i", format!("{name}.pid")), ("-z", "zebra".into())]
            {
                command.arg(flag).arg(folder.join(file));
            }
            ChildConsole::spawn(command.args(["-P", "0", "--vty_socket"]).arg(&folder), UnixUser::current())
        };
        let zebra = daemon("zebra");
        eventually("zebra listens", || folder.join("zebra").exists());
        Self { _routing: [daemon("bgpd"), zebra], switch, namespace }
    }

    /// Waits until FRR has told this host's kernel that frames for `mac` go to the host at `address`.
    #[track_caller]
    fn await_route(&self, mac: &str, address: &str) {
        self.namespace.enter();
        let route = format!("{mac} dst {address} self");
        within(GUEST_PATIENCE, &route, || sh("bridge fdb show dev vxlan100").contains(&route).then_some(()));
    }
}

fn guests_on_three_hosts_reach_each_other_and_an_address_moves(_: &Rig) {
    let underlay = isolate();
    sh("ip link add underlay up type bridge");
    let hosts = [0, 1, 2].map(|index| EvpnHost::start(index, &underlay));
    let pairs = || (0..3).flat_map(|one| (0..3).map(move |other| (one, other))).filter(|(one, other)| one != other);
    pairs().for_each(|(one, other)| hosts[one].await_route("00:00:00:00:00:00", ADDRESSES[other]));

    let mut guests = hosts.each_ref().map(|host| join(&host.switch, "a", split()));
    guests.iter_mut().for_each(|guest| drop(guest.say(BROADCAST, 60)));
    for (one, other) in pairs() {
        hosts[one].await_route(&mac_text(guests[other].mac), ADDRESSES[other]);
        let [sender, receiver] = guests.get_disjoint_mut([one, other]).unwrap();
        reach_at_full_size(sender, receiver);
    }

    // As in a migration: the guest leaves the first host, and announces itself on the last.
    let [leaver, mut second, mut third] = guests;
    let mac = leaver.mac;
    drop(leaver);
    let mut moved = join(&hosts[2].switch, "b", GuestConfig { mac: Some(mac), ..split() });
    moved.say(BROADCAST, 60);
    hosts[..2].iter().for_each(|host| host.await_route(&mac_text(mac), ADDRESSES[2]));
    for guest in [&mut join(&hosts[0].switch, "b", split()), &mut second, &mut third] {
        reach_at_full_size(guest, &mut moved);
        reach_at_full_size(&mut moved, guest);
    }
    assert_eq!(learned_on(&hosts[0].switch, mac).as_deref(), Some("evpn0"));
}

/// Floods, and what the hosts' bridges say, may arrive first.
#[track_caller]
fn reach_at_full_size(sender: &mut Guest, receiver: &mut Guest) {
    sender.reach(receiver);
    let sent = sender.say(receiver.mac, 1514);
    while receiver.next_frame().bytes != sent {}
}
