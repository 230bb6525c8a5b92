//! Three kinds of network namespace: the switch's host, a world outside of it, and guests.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::Value;
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{PATIENCE, Rig, TestSwitch, eventually};

use crate::host::*;

/// The host is .1 and ::1 beside them.
pub const SERVER: &str = "192.0.2.2";
pub const SERVER6: &str = "2001:db8::2";

pub struct GatewayWorld {
    pub switch: TestSwitch,
    host: TestNamespace,
    outside: TestNamespace,
}

/// The switch has a stream port for each guest.
pub fn in_world(rig: &Rig, guests: &[&str], gateway: &str, test: impl FnOnce(&mut GatewayWorld)) {
    let streams: Vec<_> = guests.iter().map(|guest| format!("stream:{guest}")).collect();
    let ports: Vec<_> = streams.iter().map(String::as_str).chain([gateway]).filter(|it| !it.is_empty()).collect();
    let mut world = GatewayWorld::around(rig.unstarted_switch(&ports));
    world.switch.start();
    test(&mut world);
}

fn isolate_with_ipv6() -> TestNamespace {
    let namespace = isolate();
    sh(
        "cd /proc/sys/net; echo 0 | tee ipv6/conf/default/disable_ipv6 ipv6/conf/default/accept_dad; echo 0 2147483647 >ipv4/ping_group_range",
    );
    namespace
}

impl GatewayWorld {
    pub fn around(switch: TestSwitch) -> Self {
        let outside = isolate_with_ipv6();
        let host = isolate_with_ipv6();
        sh(&format!("ip link add out up type veth peer name eth0 netns {}", outside.path()));
        sh("ip address add 192.0.2.1/24 dev out; ip address add 2001:db8::1/64 dev out");
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }.unwrap();
        sh("mount --make-rprivate /");
        let world = Self { switch, host, outside };
        for (name, text) in [("resolv.conf", format!("nameserver {SERVER}\n")), ("hosts", String::new())] {
            fs::write(world.file(name), text).unwrap();
            sh(&format!("mount --bind {} /etc/{name}", world.file(name).display()));
        }
        world.outside(|| {
            sh(&format!(
                "ip address add {SERVER}/24 dev eth0; ip address add {SERVER6}/64 dev eth0; ip link set eth0 up"
            ))
        });
        eventually("the host reaches the outside", || {
            succeeds(&format!("ping -c 1 -W 0.2 {SERVER} && ping -c 1 -W 0.2 {SERVER6}"))
        });
        world
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.switch.folder().join(name)
    }

    pub fn outside<T>(&self, work: impl FnOnce() -> T) -> T {
        self.within(&self.outside, work)
    }

    fn within<T>(&self, namespace: &TestNamespace, work: impl FnOnce() -> T) -> T {
        namespace.enter();
        let result = work();
        self.host.enter();
        result
    }

    /// Starts a program in the switch's folder and in this thread's namespace, and waits until it listens.
    pub fn serve(&self, port: u16, command: &str) -> ChildConsole {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {command} 2>>servers.log")]).current_dir(self.switch.folder());
        let server = ChildConsole::spawn(&mut shell, UnixUser::current());
        eventually(command, || !sh(&format!("ss -Hlntu sport = :{port}")).is_empty());
        server
    }

    /// Serves `www.example.org`, an alias of the server, and `secret.example.com`.
    pub fn name_server(&self) -> ChildConsole {
        let names = format!(
            "--host-record=cdn.example.net,secret.example.com,{SERVER},{SERVER6} --cname=www.example.org,cdn.example.net"
        );
        let flags = "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ --log-queries --log-facility=$PWD/queries";
        self.outside(|| {
            self.serve(
                53,
                &format!("dnsmasq {flags} {names} --txt-record=long.example.org$(printf ',%0250d' 1 2 3 4 5 6 7 8)"),
            )
        })
    }

    /// A namespace whose `eth0` is on that port, and has no address yet.
    pub fn guest(&self, port: &str, number: u8) -> NamespaceGuest<'_> {
        let namespace = isolate_with_ipv6();
        let tap = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
        let mut request = [0u8; 40];
        request[..4].copy_from_slice(b"eth0");
        request[16..18].copy_from_slice(&((libc::IFF_TAP | libc::IFF_NO_PI) as u16).to_ne_bytes());
        // SAFETY: the request is as long as an `ifreq`.
        assert_eq!(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }, 0);
        self.host.enter();
        let mut guest = NamespaceGuest { world: self, namespace, tap, port: port.to_owned(), cable: None };
        guest.plug();
        guest.sh(&format!("ip link set eth0 address 02:00:00:00:00:{number:02x} txqueuelen 4000 up"));
        guest
    }

    /// A guest that has taken its lease.
    pub fn booted(&self, port: &str, number: u8) -> NamespaceGuest<'_> {
        let guest = self.guest(port, number);
        guest.take_lease();
        guest
    }

    pub fn leases(&self) -> Vec<String> {
        let leases: Vec<Value> = self.switch.json("leases");
        leases.iter().map(|it| format!("{} {}", it["port"], it["addresses"][0]).replace('"', "")).collect()
    }

    #[track_caller]
    pub fn expect_finding(&self, port: &str, problem: &str) {
        eventually(&format!("doctor names {problem} at {port}"), || {
            let findings: Vec<Value> =
                serde_json::from_slice(&self.switch.command(&["doctor", "--json"]).stdout).unwrap();
            findings.iter().any(|it| it["port"] == port && it["problem"] == problem)
        });
    }
}

pub fn succeeds(script: &str) -> bool {
    Command::new("sh").args(["-ec", script]).output().expect("sh runs").status.success()
}

pub struct NamespaceGuest<'w> {
    world: &'w GatewayWorld,
    namespace: TestNamespace,
    tap: File,
    port: String,
    cable: Option<UnixStream>,
}

impl NamespaceGuest<'_> {
    /// Connects to the port, as again after a restart of the switch.
    pub fn plug(&mut self) {
        let socket = UnixStream::connect(self.world.switch.socket(&self.port)).unwrap();
        self.world.switch.wait_for_state(&self.port, "up");
        let tap = self.tap.try_clone().unwrap();
        self.cable = socket.try_clone().ok();
        thread::spawn(move || carry_frames(tap, socket));
    }

    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        self.world.within(&self.namespace, work)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.namespace.enter();
        let output = sh(&format!("cd {}; {script}", self.world.switch.folder().display()));
        self.world.host.enter();
        output
    }

    /// Asks by udhcpc, and returns the address.
    pub fn take_lease(&self) -> String {
        let bound = r#"[ $1 != bound ] || { ip address replace $ip/$mask dev eth0; ip route replace default via $router; echo $ip; }"#;
        let script = format!("bound-{}", self.port);
        self.sh(&format!("printf '#!/bin/sh\\n%s\\n' '{bound}' >{script}; chmod +x {script}"));
        let output =
            self.sh(&format!("busybox udhcpc -f -q -n -T 1 -t 20 -i eth0 -x hostname:{} -s ./{script}", self.port));
        output.lines().last().unwrap().to_owned()
    }

    pub fn await_ipv6(&self) {
        eventually("the guest has an IPv6 route", || self.sh("ip -6 route; ip address").contains("inet6 fec0::"));
    }

    pub fn connect(&self, to: &str) -> std::io::Result<TcpStream> {
        let connection = self.run(|| TcpStream::connect_timeout(&to.parse().unwrap(), PATIENCE))?;
        connection.set_read_timeout(Some(PATIENCE))?;
        Ok(connection)
    }
}

impl Drop for NamespaceGuest<'_> {
    fn drop(&mut self) {
        self.cable.iter().for_each(|cable| drop(cable.shutdown(Shutdown::Both)));
    }
}

fn carry_frames(mut tap: File, mut socket: UnixStream) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let mut ends = [PollFd::new(&tap, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ends, None))?;
        let [from_guest, to_guest] = ends.map(|end| !end.revents().is_empty());
        if to_guest {
            let mut len = [0; 4];
            socket.read_exact(&mut len)?;
            let frame = &mut buffer[..u32::from_be_bytes(len) as usize];
            socket.read_exact(frame)?;
            // It fails while the interface is down.
            let _ = tap.write(frame);
        }
        if from_guest {
            let len = tap.read(&mut buffer)?;
            socket.write_all(&[&(len as u32).to_be_bytes(), &buffer[..len]].concat())?;
        }
    }
}

/// Sends back what each client sends, in this thread's namespace, until none has come for a while.
pub fn echo_at(address: &str) {
    let listener = TcpListener::bind(address).unwrap();
    rustix::net::sockopt::set_socket_timeout(
        &listener,
        rustix::net::sockopt::Timeout::Recv,
        Some(Duration::from_secs(120)),
    )
    .unwrap();
    thread::spawn(move || {
        for connection in listener.incoming().map_while(Result::ok) {
            connection.set_read_timeout(None).unwrap();
            thread::spawn(move || std::io::copy(&mut &connection, &mut &connection));
        }
    });
}

pub fn echoes(mut connection: &TcpStream) -> bool {
    let mut answer = [0; 5];
    connection.write_all(b"hello").is_ok() && connection.read_exact(&mut answer).is_ok() && answer == *b"hello"
}
