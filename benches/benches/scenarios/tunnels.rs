//! Bulk TCP over VXLAN between two hosts, which are network namespaces on a veth. It takes root, and Open vSwitch.

use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use vuswitch_benches::daemon;
use vuswitch_benches::namespaces::{BenchNamespace, aside, bulk_rate, compare, sh};
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{TestSwitch, eventually};

/// Two guests that reach each other, and what they need for that.
struct GuestsApart {
    client: BenchNamespace,
    listener: TcpListener,
    _switches: Vec<TestSwitch>,
    _programs: Vec<ChildConsole>,
}

impl GuestsApart {
    /// `join` gives a guest an `eth0`. It runs in the guest's host, and gets that host's number, 1 or 2.
    fn new(mut join: impl FnMut(u8, &BenchNamespace, &mut Vec<TestSwitch>, &mut Vec<ChildConsole>)) -> Self {
        let guests = [BenchNamespace::create(), BenchNamespace::create()];
        let hosts = [BenchNamespace::create(), BenchNamespace::create()];
        sh(&format!("ip link add nic type veth peer name nic netns {}", hosts[0].path()));
        let mut switches = Vec::new();
        let mut programs = Vec::new();
        for ((host, guest), number) in hosts.iter().zip(&guests).zip(1..) {
            host.enter();
            sh(&format!("ip address add 192.0.2.{number}/24 dev nic; ip link set nic up"));
            join(number, guest, &mut switches, &mut programs);
            guest.enter();
            sh(&format!("ip address add 10.1.0.{number}/24 dev eth0; ip link set eth0 up"));
            host.enter();
            programs.push(ChildConsole::spawn(Command::new("sleep").arg("600"), UnixUser::current()));
        }
        guests[1].enter();
        let listener = TcpListener::bind("10.1.0.2:0").expect("the address is free");
        let [client, _] = guests;
        client.enter();
        eventually("the guests reach each other", || sh("ping -c 1 -W 0.2 10.1.0.2 || true").contains(" 1 received"));
        Self { client, listener, _switches: switches, _programs: programs }
    }

    fn rate(&self) -> f64 {
        self.client.enter();
        let sender =
            TcpStream::connect(self.listener.local_addr().expect("it is bound")).expect("the far guest answers");
        bulk_rate(vec![[sender, self.listener.accept().expect("the connection is there").0]], || {
            thread::sleep(Duration::from_secs(1))
        })
    }
}

fn start(ports: &[String]) -> TestSwitch {
    let mut switch = daemon::unstarted("copy", ports);
    switch.start();
    switch
}

/// Its userspace datapath reads the NIC and a TAP itself, and so has the host's address on a bridge.
fn open_vswitch(number: u8, guest: &BenchNamespace, folder: &std::path::Path) -> Vec<ChildConsole> {
    let folder = folder.display();
    let place = format!("export OVS_RUNDIR={folder} OVS_DBDIR={folder} OVS_LOGDIR={folder};");
    let run = |command| {
        ChildConsole::spawn(
            Command::new("sh").args(["-c", &format!("{place} exec {command} -vconsole:off")]),
            UnixUser::current(),
        )
    };
    sh(&format!("{place} ovsdb-tool create; ip address flush dev nic"));
    let programs =
        vec![run("ovsdb-server --remote=punix:$OVS_RUNDIR/db.sock"), run("/usr/lib/openvswitch-switch/ovs-vswitchd")];
    sh(&format!(
        "{place} ovs-vsctl --retry -t 30 init -- add-br outer -- set bridge outer datapath_type=netdev -- add-port outer nic \
         -- add-br inner -- set bridge inner datapath_type=netdev -- add-port inner eth0 -- set interface eth0 type=internal \
         -- add-port inner vx -- set interface vx type=vxlan options:remote_ip=192.0.2.{} options:key=100
         ip address add 192.0.2.{number}/24 dev outer; ip link set outer up; ip link set eth0 mtu 1450 netns {}",
        3 - number,
        guest.path()
    ));
    programs
}

pub fn vxlan() {
    aside(|| {
        let ours = GuestsApart::new(|number, guest, switches, _| {
            switches.push(start(&[format!("netns:{}", guest.path()), format!("vxlan:192.0.2.{},vni=100", 3 - number)]));
        });
        let linux = GuestsApart::new(|number, guest, _, _| {
            sh(&format!("ip link add eth0 type vxlan id 100 remote 192.0.2.{} dstport 4789 dev nic", 3 - number));
            sh(&format!("ip link set eth0 netns {}", guest.path()));
        });
        let open_vswitch = GuestsApart::new(|number, guest, switches, programs| {
            // It only lends its folder.
            switches.push(daemon::unstarted("copy", &[]));
            programs.extend(open_vswitch(number, guest, switches[switches.len() - 1].folder()));
        });
        compare(
            "in Gbit/s",
            &[
                ("vxlan:", &|| ours.rate()),
                ("Linux's device", &|| linux.rate()),
                ("Open vSwitch", &|| open_vswitch.rate()),
            ],
        );
    });
}

pub fn namespace_ports() {
    aside(|| {
        let on_one_switch = |is_tap: bool| {
            GuestsApart::new(|number, guest, switches, _| {
                if number == 1 {
                    switches.push(start(&[]));
                }
                let spec = if is_tap { format!("tap:t{number}") } else { format!("netns:{}", guest.path()) };
                switches[0].succeed(&["port", "add", &spec]);
                if is_tap {
                    let pid = switches[0].pid().as_raw_pid();
                    sh(&format!("nsenter -t {pid} -n ip link set t{number} netns {} name eth0", guest.path()));
                }
            })
        };
        let [netns, tap] = [false, true].map(on_one_switch);
        compare("in Gbit/s", &[("netns:", &|| netns.rate()), ("tap:", &|| tap.rate())]);
    });
}
