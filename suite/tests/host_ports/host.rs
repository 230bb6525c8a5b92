//! The host's side of a test: network namespaces, and raw frames on their interfaces.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;

use rustix::net::sockopt::{Timeout, set_socket_recv_buffer_size_force, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, recv, send, socket_with};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use vuswitch_guest_driver::{Guest, Mac};
use vuswitch_suite::{PATIENCE, Signal, TestPortRow, TestSwitch, eventually};

use crate::support::{GuestExt, assert_same, frame};

/// The address of whatever is behind a [`RawSocket`].
pub const OUTSIDE: Mac = [0x02, 0, 0, 0, 0, 0x0a];

/// A network namespace, which lasts while this or anything in it does.
pub struct TestNamespace(File);

/// Moves this thread, and what it starts from now on, into a new namespace that has only loopback.
pub fn isolate() -> TestNamespace {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("the tests of host ports run as root");
    // Interfaces then send nothing unasked. A kernel without IPv6 has no such file.
    let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    sh("ip link set lo up");
    TestNamespace(File::open("/proc/thread-self/ns/net").expect("/proc is mounted"))
}

impl TestNamespace {
    pub fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).expect("the namespace exists");
    }

    /// Its name for `ip`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

/// Runs lines of shell that must all succeed, and returns their output.
#[track_caller]
pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().expect("sh runs");
    assert!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// A veth pair: `nic` is for the switch, and `far` is the other end of its cable.
pub fn add_nic(queues: usize) {
    let queues = format!("numrxqueues {queues} numtxqueues {queues}");
    sh(&format!("ip link add nic {queues} type veth peer name far {queues}; ip link set far up; ip link set nic up"));
}

#[track_caller]
pub fn upgrade(switch: &TestSwitch) {
    assert!(switch.succeed(&["upgrade"]).contains("has taken over"));
}

/// What `vuswitch doctor` says, whatever its exit status.
pub fn diagnosis(switch: &TestSwitch) -> String {
    String::from_utf8_lossy(&switch.command(&["doctor"]).stdout).into_owned()
}

/// Sends `frames` frames to `guest` while the switch stands still. Each is then received by `port` or counted as
/// dropped by its device, and stays counted once.
pub fn expect_host_drops(switch: &TestSwitch, port: &str, cable: &RawSocket, guest: &Guest, frames: u64) {
    for round in 1..=2 {
        switch.signal(Signal::STOP);
        (0..frames).for_each(|_| drop(cable.try_send(&frame(guest.mac, OUTSIDE, 60))));
        switch.signal(Signal::CONT);
        let is_counted = |row: &TestPortRow| row.rx_frames + row.dropped("host_dropped") == round * frames;
        assert!(switch.wait_for_port(port, "counts every frame", is_counted).dropped("host_dropped") > 0);
        upgrade(switch);
        assert!(is_counted(&switch.port(port)));
    }
}

/// The frames that arrive on an interface, and a way to send others from it.
pub struct RawSocket(OwnedFd);

impl RawSocket {
    pub fn on(interface: &str) -> Self {
        // Linux sends nothing from an interface until a moment after its carrier has come.
        eventually("the interface is in service", || !sh(&format!("ip link show {interface}")).contains("NO-CARRIER"));
        let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None).unwrap();
        set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE)).unwrap();
        set_socket_recv_buffer_size_force(&socket, 16 << 20).unwrap();
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: netdevice::name_to_index(&socket, interface).expect("the interface exists") as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the address is as long as is said.
        let bound =
            unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) };
        assert_eq!(bound, 0);
        Self(socket)
    }

    pub fn send(&self, frame: &[u8]) {
        self.try_send(frame).expect("the interface is up");
    }

    fn try_send(&self, frame: &[u8]) -> std::io::Result<usize> {
        Ok(send(&self.0, frame, SendFlags::empty())?)
    }

    /// Sends a new frame of `len` bytes, and returns it.
    pub fn say(&self, to: Mac, len: usize) -> Vec<u8> {
        let bytes = frame(to, OUTSIDE, len);
        self.send(&bytes);
        bytes
    }

    #[track_caller]
    pub fn expect(&self, expected: &[u8]) {
        let mut bytes = vec![0; 70_000];
        let received = rustix::io::retry_on_intr(|| recv(&self.0, &mut bytes[..], RecvFlags::empty()));
        assert_same(&bytes[..received.expect("a frame arrives").0], expected);
    }

    /// A burst of these lengths each way, which must arrive whole, in order and with nothing between.
    #[track_caller]
    pub fn converse(&self, guest: &mut Guest, lens: &[usize]) {
        let sent: Vec<_> = lens.iter().map(|&len| guest.say(OUTSIDE, len)).collect();
        sent.iter().for_each(|bytes| self.expect(bytes));
        let sent: Vec<_> = lens.iter().map(|&len| self.say(guest.mac, len)).collect();
        sent.iter().for_each(|bytes| guest.expect(bytes));
    }
}
