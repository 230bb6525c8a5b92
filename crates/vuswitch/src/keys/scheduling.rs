//! The keys that say how the workers serve a port.

use vuswitch_core::{PortSettings, Priority};
use vuswitch_keys::{Key, PortKind, values};

pub const MTU: Key<PortSettings> =
    Key::new("mtu", "BYTES|auto", "The port's MTU. Default: what the VMM names, or else 9000.", |port, text| {
        port.mtu = values::number_or_auto(text, 68..=u16::MAX)?;
        Ok(())
    });

pub const KEYS: &[Key<PortSettings>] = &[
    MTU,
    Key::<PortSettings>::new("send-rate", "100mbit|10kpps|off", "A limit on what the port sends.", |port, text| {
        port.send_rate = values::rate(text)?;
        Ok(())
    })
    .also_for(&[PortKind::VSOCK]),
    Key::<PortSettings>::new(
        "priority",
        "high|normal|low",
        "The port's class in the scheduler. Default: normal.",
        |port, text| {
            use Priority::{High, Low, Normal};
            port.priority = values::choice(text, &[("high", High), ("normal", Normal), ("low", Low)])?;
            Ok(())
        },
    )
    .also_for(&[PortKind::VSOCK]),
    Key::<PortSettings>::new("worker", "N|auto", "Pins the port's queues to one worker.", |port, text| {
        port.worker = values::number_or_auto(text, 0..=255)?;
        Ok(())
    })
    .also_for(&[PortKind::VSOCK]),
    Key::<PortSettings>::new(
        "direct",
        "on|off",
        "On a wire, reads a TAP's frames straight into the guest. Default: off.",
        |port, text| {
            port.cuts_through = values::switch(text)?;
            Ok(())
        },
    )
    .only_for(&[PortKind::TAP, PortKind::VHOST_USER, PortKind::IN_PROCESS]),
];
