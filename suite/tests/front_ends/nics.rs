//! The NICs that a person can configure in QEMU.

use vuswitch_suite::qemu::{LinuxGuest, QemuMachine, TcpTransfer, TestNic, boot};
use vuswitch_suite::{Rig, TestCase, TestSwitch, tests};

use crate::feature::*;
use crate::support::plain;

pub fn all() -> Vec<TestCase> {
    tests![every_kind_of_nic_exchanges_jumbo_frames_and_files_with_the_default_one]
}

const FULL_FRAME: u64 = 1514;

/// A port and its NIC, with the features that the guest must and must not end up with.
struct NicVariant {
    port: &'static str,
    properties: &'static str,
    has: &'static [usize],
    lacks: &'static [usize],
}

const OFFLOADS: &[usize] = &[CSUM, GUEST_CSUM, GUEST_TSO4, GUEST_TSO6, GUEST_ECN, HOST_TSO4, HOST_TSO6, HOST_ECN];
const KINDS: &[NicVariant] = &[
    NicVariant { port: "offloads", properties: "", has: OFFLOADS, lacks: &[RING_PACKED] },
    NicVariant {
        port: "no-offloads",
        properties: "csum=off,guest_csum=off,gso=off,guest_tso4=off,guest_tso6=off,guest_ecn=off,guest_ufo=off,\
                     host_tso4=off,host_tso6=off,host_ecn=off,host_ufo=off",
        has: &[VERSION_1, MRG_RXBUF, INDIRECT_DESC, EVENT_IDX],
        lacks: OFFLOADS,
    },
    NicVariant { port: "unmergeable", properties: "mrg_rxbuf=off", has: &[GUEST_TSO4], lacks: &[MRG_RXBUF] },
    NicVariant { port: "legacy", properties: "disable-modern=on", has: &[MRG_RXBUF], lacks: &[VERSION_1] },
    NicVariant {
        port: "legacy-unmergeable",
        properties: "disable-modern=on,mrg_rxbuf=off,any_layout=off",
        has: &[GUEST_TSO4],
        lacks: &[VERSION_1, MRG_RXBUF],
    },
    NicVariant { port: "packed", properties: "packed=on", has: &[RING_PACKED, MRG_RXBUF, EVENT_IDX], lacks: &[] },
    NicVariant {
        port: "packed-bare",
        properties: "packed=on,mrg_rxbuf=off,event_idx=off,indirect_desc=off",
        has: &[RING_PACKED],
        lacks: &[MRG_RXBUF, EVENT_IDX, INDIRECT_DESC],
    },
    NicVariant {
        port: "large-bare",
        properties: "event_idx=off,indirect_desc=off,rx_queue_size=1024,tx_queue_size=1024,host_mtu=9000",
        has: &[MTU],
        lacks: &[EVENT_IDX, INDIRECT_DESC],
    },
    NicVariant {
        port: "withheld,disable=packed+tso",
        properties: "packed=on",
        has: &[CSUM, GUEST_CSUM],
        lacks: &[RING_PACKED, GUEST_TSO4, GUEST_TSO6, HOST_TSO4, HOST_TSO6],
    },
];

impl NicVariant {
    fn name(&self) -> &'static str {
        self.port.split_once(',').map_or(self.port, |(name, _keys)| name)
    }
}

/// One guest has all the NICs and uses each in turn, since booting takes longer than the checks.
fn every_kind_of_nic_exchanges_jumbo_frames_and_files_with_the_default_one(rig: &Rig) {
    let switch = rig.switch(&KINDS.iter().map(|kind| kind.port).chain(["peer"]).collect::<Vec<_>>());
    let nics =
        KINDS.iter().zip(10..).map(|(kind, n)| TestNic::new(switch.socket(kind.name()), n).with(kind.properties));
    let [peer, guest] = boot([plain(&switch, "peer", 1), QemuMachine::new(nics)]);
    enable_ipv6(&peer, 0);

    for (index, kind) in KINDS.iter().enumerate() {
        let (name, nic) = (kind.name(), guest.nic(index));
        for &bit in kind.has.iter().chain(kind.lacks) {
            assert_eq!(guest.negotiated(index, bit), kind.has.contains(&bit), "feature {bit} of {name}");
        }
        guest.bring_up(index);
        enable_ipv6(&guest, index);
        guest.ping(peer.nic(0));

        let set_mtu = |mtu| {
            peer.run(&format!("ifconfig eth0 mtu {mtu}"));
            guest.run(&format!("ifconfig eth{index} mtu {mtu}"));
        };
        set_mtu(9000);
        // With its headers this fills the MTU, so that neither guest fragments it.
        guest.run_until_it_succeeds(&format!("ping -c 1 -W 1 -s 8972 {}", peer.nic(0).ipv4()));
        set_mtu(1500);

        for address in [nic.ipv4(), nic.ipv6()] {
            let size = mean_frame(&switch, name, || TcpTransfer::start(&peer, &guest, &address).finish());
            let takes_large_frames = !kind.lacks.contains(&GUEST_TSO4);
            assert_eq!(size > FULL_FRAME, takes_large_frames, "{name} got frames of {size} bytes at {address}");
        }
        TcpTransfer::start(&guest, &peer, &peer.nic(0).ipv4()).finish();
        guest.run(&format!("ifconfig eth{index} down"));
    }
    guest.assert_unharmed();
    peer.assert_unharmed();
    for port in switch.ports() {
        for reason in ["bad_offload", "buffer_too_small", "over_mtu", "oversize", "runt"] {
            assert_eq!(port.dropped(reason), 0, "{reason} at {}", port.name);
        }
    }
}

fn enable_ipv6(guest: &LinuxGuest, index: usize) {
    guest.run(&format!("sysctl -w net.ipv6.conf.eth{index}.disable_ipv6=0"));
    guest.run(&format!("ip address add {}/64 dev eth{index}", guest.nic(index).ipv6()));
}

/// The mean size of the frames that a port is given during `traffic`.
fn mean_frame(switch: &TestSwitch, port: &str, traffic: impl FnOnce()) -> u64 {
    let before = switch.port(port);
    traffic();
    let after = switch.wait_for_port(port, "has counted a frame", |port| port.tx_frames > before.tx_frames);
    (after.tx_bytes - before.tx_bytes) / (after.tx_frames - before.tx_frames)
}
