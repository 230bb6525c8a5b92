//! A running guest, and the shell on its serial port.

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{ChildConsole, GUEST_PATIENCE, TestNic, monitor, show_on_failure};
use crate::within;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum VmmKind {
    Qemu,
    Uml,
}

/// A running QEMU or User-Mode Linux. Dropping it kills it, and shows its logs if the test has failed.
pub struct LinuxGuest {
    front_end: VmmKind,
    process: ChildConsole,
    folder: TempDir,
    nics: Vec<TestNic>,
}

impl LinuxGuest {
    pub(crate) fn new(front_end: VmmKind, process: ChildConsole, folder: TempDir, nics: Vec<TestNic>) -> Self {
        Self { front_end, process, folder, nics }
    }

    /// Waits for the shell of a machine that was launched, and brings up its first NIC.
    #[track_caller]
    pub fn await_boot(&self) {
        self.answer();
        if !self.nics.is_empty() {
            self.bring_up(0);
        }
    }

    /// Restarts the guest's kernel, in the same process of the host.
    #[track_caller]
    pub fn reboot(&self) {
        if self.front_end == VmmKind::Qemu {
            self.monitor("set-action", json!({ "reboot": "reset" }));
        }
        self.process.say("reboot -f");
        self.await_boot();
    }

    pub fn nic(&self, index: usize) -> &TestNic {
        &self.nics[index]
    }

    /// The front end's working folder.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Runs a line of shell in the guest. Its output is the error if it fails.
    #[track_caller]
    pub fn try_run(&self, command: &str) -> Result<String, String> {
        self.process.say(command);
        let (output, succeeded) = self.answer();
        if succeeded { Ok(output) } else { Err(output) }
    }

    /// Runs a line of shell that must succeed, and returns its output.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        match self.try_run(command) {
            Ok(output) => output,
            Err(output) => panic!("`{command}` failed in the guest:\n{output}"),
        }
    }

    /// Repeats a line of shell until it succeeds.
    #[track_caller]
    pub fn run_until_it_succeeds(&self, command: &str) -> String {
        within(GUEST_PATIENCE, &format!("`{command}` succeeds in the guest"), || self.try_run(command).ok())
    }

    /// Runs a QMP command that must succeed.
    #[track_caller]
    pub fn monitor(&self, command: &str, arguments: Value) -> Value {
        monitor::execute(&self.folder().join("monitor"), command, arguments)
    }

    #[track_caller]
    pub fn bring_up(&self, index: usize) {
        if self.front_end == VmmKind::Uml {
            self.run(&format!("ip link set eth{index} address {}", self.nics[index].mac()));
        }
        self.run(&format!("ifconfig eth{index} {} netmask 255.255.255.0 up", self.nics[index].ipv4()));
    }

    /// Sets the first NIC up by DHCP. Returns its address, its router and its name server.
    #[track_caller]
    pub fn take_lease(&self) -> String {
        let script = r#"[ $1 != bound ] || { ifconfig eth0 $ip netmask $subnet; route add default gw $router; echo $ip $router $dns >/tmp/lease; echo nameserver $dns >/etc/resolv.conf; }"#;
        self.run(&format!(
            "mkdir -p /etc; printf '#!/bin/sh\\n%s\\n' '{script}' >/tmp/bound; chmod +x /tmp/bound; ifconfig eth0 0 up"
        ));
        self.run_until_it_succeeds("udhcpc -f -q -n -T 1 -i eth0 -s /tmp/bound");
        self.run("cat /tmp/lease")
    }

    /// Unloads and loads the NICs' driver, which resets them, and brings up the first again.
    #[track_caller]
    pub fn reload_driver(&self) {
        self.run("rmmod virtio_net && modprobe virtio_net");
        self.bring_up(0);
    }

    /// Pings until an answer comes. A starved guest misses frames and deadlines, so one try proves nothing.
    #[track_caller]
    pub fn ping(&self, nic: &TestNic) {
        self.run_until_it_succeeds(&format!("ping -c 1 -W 1 {}", nic.ipv4()));
    }

    /// Whether the driver and the device agreed on a virtio feature.
    #[track_caller]
    pub fn negotiated(&self, index: usize, bit: usize) -> bool {
        self.run(&format!("cat /sys/class/net/eth{index}/device/features")).as_bytes()[bit] == b'1'
    }

    /// Fails if the guest has seen a malformed frame, a bad checksum or a broken ring. TCP would hide all three.
    #[track_caller]
    pub fn assert_unharmed(&self) {
        let errors = self
            .run("cat /sys/class/net/eth*/statistics/rx_length_errors /sys/class/net/eth*/statistics/rx_frame_errors");
        assert!(errors.lines().all(|count| count == "0"), "the driver counted malformed frames:\n{errors}");

        // Each protocol has a line of names and then a line of values.
        let counters = self.run("cat /proc/net/snmp");
        for pair in counters.lines().collect::<Vec<_>>().chunks(2) {
            for (name, count) in pair[0].split(' ').zip(pair[1].split(' ')) {
                let is_damage = matches!(name, "InCsumErrors" | "InHdrErrors");
                assert!(!is_damage || count == "0", "the guest counted {count} {name}:\n{counters}");
            }
        }

        let complaints = self.try_run("dmesg | grep -E 'not a head|out of range|bad gso|BUG:|Oops|WARNING:.*virtio'");
        assert_eq!(complaints.ok(), None, "the guest's kernel complained");
    }

    #[track_caller]
    fn answer(&self) -> (String, bool) {
        let (output, status) = self.process.read_until("@status ");
        (output.trim().to_owned(), status == "0")
    }
}

impl Drop for LinuxGuest {
    fn drop(&mut self) {
        for log in ["qemu.log", "kernel.log"].into_iter().filter(|log| self.folder().join(log).exists()) {
            show_on_failure(&format!("{log} of {:?}", self.nics.first().map(TestNic::ipv4)), &self.folder().join(log));
        }
    }
}
