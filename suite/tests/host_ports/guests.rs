//! Debian guests under QEMU reach the host's side through each kind of port.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use vuswitch_suite::qemu::{ChildConsole, GUEST_PATIENCE, LinuxGuest, QemuMachine, TestNic, UnixUser, boot};
use vuswitch_suite::{Rig, TestCase, TestSwitch, eventually, slow, tests};

use crate::host::*;

pub fn all() -> Vec<TestCase> {
    let plain = tests![
        a_guest_reaches_the_host_through_nat_without_root,
        a_guest_reaches_the_host_through_a_tap_and_then_on_a_wire,
        an_emulated_nic_on_a_stream_port_reaches_the_host_through_xdp,
    ];
    [plain, slow(tests![a_guest_gets_its_lease_and_its_replies_behind_guards])].concat()
}

const HOST: &str = "192.0.2.254";
const FILE_LEN: usize = 1_000_003;

fn machine(switch: &TestSwitch, port: &str, number: u8) -> QemuMachine {
    QemuMachine::new([TestNic::new(switch.socket(port), number)])
}

/// Gives `interface` the host's address, and serves one lease on it.
fn serve_dhcp(switch: &TestSwitch, interface: &str) -> ChildConsole {
    sh(&format!("ip address add {HOST}/24 dev {interface}"));
    let [config, leases] = ["udhcpd.conf", "leases"].map(|name| switch.folder().join(name));
    let pool =
        format!("start 192.0.2.50\nend 192.0.2.50\nmax_leases 1\noption subnet 255.255.255.0\noption router {HOST}");
    fs::write(&config, format!("interface {interface}\nlease_file {}\n{pool}\n", leases.display())).unwrap();
    fs::write(leases, "").unwrap();
    ChildConsole::spawn(Command::new("busybox").args(["udhcpd", "-f", "-a", "1"]).arg(config), UnixUser::current())
}

/// A random file goes to the host, and comes back on the same connection after `meanwhile`.
fn transfer(switch: &TestSwitch, guest: &LinuxGuest, meanwhile: impl FnOnce()) {
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    let hash = guest.run(&format!("head -c {FILE_LEN} /dev/urandom >/tmp/file; rm -f /tmp/back; md5sum </tmp/file"));
    let client = format!("cat /tmp/file; head -c {FILE_LEN} | md5sum >/tmp/back");
    guest.run(&format!("nc {HOST} {port} -e /bin/sh -c '{client}' &"));
    set_socket_timeout(&listener, Timeout::Recv, Some(GUEST_PATIENCE)).unwrap();
    let (mut connection, mut file) = (listener.accept().expect("the guest connects").0, vec![0; FILE_LEN]);
    connection.set_write_timeout(Some(GUEST_PATIENCE)).unwrap();
    connection.read_exact(&mut file).expect("the file arrives");
    let copy = switch.folder().join("file");
    fs::write(&copy, &file).unwrap();
    assert_eq!(sh(&format!("md5sum <{}", copy.display())), hash);
    meanwhile();
    connection.write_all(&file).unwrap();
    assert_eq!(guest.run_until_it_succeeds("grep . /tmp/back"), hash);
}

/// The guest counts in Redis, and reads what the host has put there.
fn use_redis(switch: &TestSwitch, guest: &LinuxGuest) {
    // This is the server, from the package that installs no service.
    let mut server = Command::new("redis-check-rdb");
    server.arg0("redis-server").args(["--bind", HOST, "--protected-mode", "no", "--save", ""]);
    let server = ChildConsole::spawn(server.current_dir(switch.folder()), UnixUser::current());
    server.read_until("Ready to accept connections");
    sh(&format!("redis-cli -h {HOST} set greeting from-the-host"));
    let commands = r"{ yes 'INCR n' | head -n 1000; printf 'GET greeting\nQUIT\n'; cat >/tmp/answers; }";
    guest.run(&format!("nc {HOST} 6379 -e /bin/sh -c \"{commands}\""));
    assert!(guest.run("tr -d '\\r' </tmp/answers | tail -n 4").starts_with(":1000\n$13\nfrom-the-host"));
    assert_eq!(sh(&format!("redis-cli -h {HOST} get n")), "1000");
}

fn a_guest_reaches_the_host_through_a_tap_and_then_on_a_wire(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "tap:t0"]);
    let ([guest], _dhcp) = (boot([machine(&switch, "a", 1)]), serve_dhcp(&switch, "t0"));
    assert_eq!(guest.take_lease(), format!("192.0.2.50 {HOST}"));
    transfer(&switch, &guest, || upgrade(&switch));
    use_redis(&switch, &guest);

    switch.succeed(&["port", "set", "t0", "peer=a", "direct=on"]);
    transfer(&switch, &guest, || {});
    assert_eq!(switch.port("t0").direct_frames > 0, rig.strategy == "copy");
    guest.assert_unharmed();
}

fn a_guest_gets_its_lease_and_its_replies_behind_guards(rig: &Rig) {
    isolate();
    let guarded = format!("a,allow-ip=192.0.2.50,allow-in=nothing,allow-out={HOST}:1024-65535");
    let switch = rig.switch(&[&guarded, "tap:t0,peer=a,direct=on"]);
    let [guest] = boot([machine(&switch, "a", 1)]);
    let _dhcp = serve_dhcp(&switch, "t0");
    assert_eq!(guest.take_lease(), format!("192.0.2.50 {HOST}"));
    transfer(&switch, &guest, || upgrade(&switch));
    let row = switch.port("a");
    assert_eq!(["ip_not_allowed", "in_not_allowed", "uncheckable"].map(|reason| row.dropped(reason)), [0; 3]);

    sh("! ping -c 1 -W 0.1 192.0.2.50");
    switch.wait_for_port("a", "drops the echo", |row| row.dropped("in_not_allowed") > 0);
    guest.run(&format!("ifconfig eth0 192.0.2.51; ! ping -c 1 -W 1 {HOST}"));
    switch.wait_for_port("a", "drops the new address", |row| row.dropped("ip_not_allowed") > 0);
    assert_eq!(switch.port("t0").direct_frames, 0);
    guest.assert_unharmed();
}

fn an_emulated_nic_on_a_stream_port_reaches_the_host_through_xdp(rig: &Rig) {
    isolate();
    add_nic(1);
    // A veth leaves checksums to a NIC that is not there.
    sh("ethtool -K far tx off");
    let switch = rig.switch(&["stream:s", "xdp:nic"]);
    let netdev = format!("stream,id=n,server=off,addr.type=unix,addr.path={}", switch.socket("s").display());
    let [guest] =
        boot([QemuMachine::new([]).arguments(&["-netdev", &netdev, "-device", "virtio-net-pci,netdev=n,romfile="])]);
    let _dhcp = serve_dhcp(&switch, "far");
    assert_eq!(guest.take_lease(), format!("192.0.2.50 {HOST}"));
    transfer(&switch, &guest, || upgrade(&switch));
    use_redis(&switch, &guest);
    guest.assert_unharmed();
}

/// Becomes the name server of what this thread starts from now on, and answers every question with the host's address.
fn serve_names(switch: &TestSwitch) {
    let file = switch.folder().join("resolv.conf");
    fs::write(&file, format!("nameserver {HOST}\n")).unwrap();
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }.unwrap();
    sh(&format!("mount --make-rprivate /; mount --bind {} /etc/resolv.conf", file.display()));
    let socket = UdpSocket::bind((HOST, 53)).unwrap();
    socket.set_read_timeout(Some(GUEST_PATIENCE)).unwrap();
    thread::spawn(move || {
        let mut question = [0; 512];
        while let Ok((len @ 12.., client)) = socket.recv_from(&mut question) {
            let header = [question[0], question[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
            let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 192, 0, 2, 254];
            socket.send_to(&[&header, &question[12..len], &record].concat(), client).unwrap();
        }
    });
}

/// Under copy, this is the README's three guests.
fn a_guest_reaches_the_host_through_nat_without_root(rig: &Rig) {
    isolate();
    sh(&format!("ip address add {HOST}/32 dev lo"));
    let mut switch = rig.unstarted_switch(&["a", "b", "c", "nat,forward=2222:22,allow-host=all"]);
    serve_names(&switch);
    switch.run_by(UnixUser::unprivileged()).start();
    let machine = |port, number| machine(&switch, port, number).run_by(UnixUser::unprivileged());
    match &*rig.strategy {
        "copy" => use_nat(&switch, &boot([machine("a", 1), machine("b", 2), machine("c", 3)])),
        _ => use_nat(&switch, &boot([machine("a", 1)])),
    }
}

fn use_nat(switch: &TestSwitch, guests: &[LinuxGuest]) {
    for (guest, number) in guests.iter().zip(15..) {
        assert_eq!(guest.take_lease(), format!("10.0.2.{number} 10.0.2.2 10.0.2.3"));
        assert!(guest.run_until_it_succeeds("nslookup -type=a host.test 10.0.2.3").contains(HOST));
    }
    assert!(guests[0].run("nslookup -type=a a.internal 10.0.2.3").contains("10.0.2.15"));
    guests[1..].iter().for_each(|guest| drop(guest.run_until_it_succeeds("ping -c 1 -W 1 10.0.2.15")));
    let [first, last] = [&guests[0], &guests[guests.len() - 1]];
    transfer(switch, last, || upgrade(switch));
    use_redis(switch, first);

    first.run("nc -ll -p 22 -e /bin/rev & until netstat -ltn | grep -q :22; do usleep 10000; done");
    eventually("the forwarded port answers", || {
        let (mut connection, mut answer) = (TcpStream::connect("127.0.0.1:2222").unwrap(), String::new());
        connection.set_read_timeout(Some(GUEST_PATIENCE)).unwrap();
        connection.write_all(b"forward\n").and_then(|()| connection.shutdown(Shutdown::Write)).unwrap();
        connection.read_to_string(&mut answer).is_ok() && answer == "drawrof\n"
    });
    guests.iter().for_each(LinuxGuest::assert_unharmed);
}
