//! Guests and commands that several modules use.

use vuswitch_suite::TestSwitch;
use vuswitch_suite::qemu::{LinuxGuest, QemuMachine, TestNic};

/// A machine with QEMU's default NIC on a port.
pub fn plain(switch: &TestSwitch, port: &str, number: u8) -> QemuMachine {
    QemuMachine::new([TestNic::new(switch.socket(port), number)])
}

/// A running guest for a part that needs Linux but not QEMU.
pub fn uml(switch: &TestSwitch, port: &str, number: u8) -> LinuxGuest {
    vuswitch_suite::uml::UmlMachine::new([TestNic::new(switch.socket(port), number)]).boot()
}

#[track_caller]
pub fn upgrade(switch: &TestSwitch) {
    assert!(switch.succeed(&["upgrade"]).contains("has taken over"));
}
