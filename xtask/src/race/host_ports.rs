//! Races through host ports. Each contender has two devices in a network namespace of its own.
//!
//! Frames go from one guest to the first device, through the kernel to the second, and on to the other guest. So each
//! frame that is counted has left the switch and come back.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail};

use super::contender_processes::ContenderProcesses;
use super::guest::testpmd;
use super::namespace::RaceNamespace;
use super::options::{DIRECT, HostRace, RaceOptions, RacePrograms, SWITCH_CPU};
use super::process::{pinned, wait_for};
use super::switch::{SwitchKind, start_open_vswitch};
use crate::shell::{RunCommand, command};

pub const DEVICES: [&str; 2] = ["host0", "host1"];
impl HostRace {
    /// Moves this thread into a new namespace, and starts a switch there. Returns once its devices are up.
    pub fn start(
        self,
        switch: &SwitchKind<'_>,
        processes: &mut ContenderProcesses,
        options: &RaceOptions,
        programs: &RacePrograms,
    ) -> Result<()> {
        RaceNamespace::enter_new()?;
        let mtu = options.mtu();
        if self == Self::Xdp {
            command(&format!("ip link add host0 mtu {mtu} type veth peer name host1 mtu {mtu}")).read()?;
            DEVICES.iter().try_for_each(|device| command(&format!("ip link set {device} up")).read().map(drop))?;
        }
        match (switch, self) {
            (SwitchKind::Vuswitch { strategy, keys }, _) => self.start_vuswitch(strategy, keys, processes, programs)?,
            (SwitchKind::Dpdk, Self::Tap | Self::Xdp) => self.start_dpdk(processes, options)?,
            (SwitchKind::OpenVswitch { has_own_taps }, Self::Tap | Self::Tcp) => {
                start_open_vswitch(processes, false, &self.bridges(mtu, *has_own_taps))?;
            }
            _ => bail!("it has no part in this race; name one of {}, or a strategy", self.default_field().join(", ")),
        }
        if self != Self::Tcp {
            processes.sockets().iter().try_for_each(|socket| processes.await_file(socket))?;
        }
        for device in DEVICES {
            wait_for(device, || {
                sleep(Duration::from_millis(20));
                let link = command(&format!("ip link set {device} up"))
                    .succeeds()
                    .then(|| command(&format!("ip link show {device}")).read());
                Ok(link.transpose()?.filter(|link| link.contains("LOWER_UP")))
            })?;
        }
        if self == Self::Tap { join_taps(mtu) } else { Ok(()) }
    }

    fn start_vuswitch(
        self,
        strategy: &str,
        keys: &str,
        processes: &mut ContenderProcesses,
        programs: &RacePrograms,
    ) -> Result<()> {
        let mut daemon = pinned(SWITCH_CPU);
        let control = processes.folder().join("control");
        daemon.arg(&programs.vuswitch).args(["run", "--control"]).arg(&control);
        daemon.args(["--strategy", if strategy == DIRECT { "copy" } else { strategy }]);
        for (device, socket) in DEVICES.into_iter().zip(processes.sockets()) {
            let kind = if self == Self::Xdp { "xdp" } else { "tap" };
            let socket = socket.display();
            let ports = match self {
                Self::Tcp => vec![format!("{kind}:{device}{keys}")],
                _ if strategy == DIRECT => {
                    vec![format!("{kind}:{device}"), format!("{socket},peer={device},direct=on{keys}")]
                }
                _ => vec![format!("{kind}:{device},network={device}"), format!("{socket},network={device}{keys}")],
            };
            daemon.args(ports.into_iter().map(|port| format!("--port={port}")));
        }
        processes.spawn(&mut daemon)?;
        processes.await_file(&control)
    }

    /// Two bare wires: testpmd pairs its ports in order.
    fn start_dpdk(self, processes: &mut ContenderProcesses, options: &RaceOptions) -> Result<()> {
        let driver = if self == Self::Xdp { "net_af_xdp" } else { "net_tap" };
        let sockets = processes.sockets();
        let pair = |n: usize| {
            [format!("net_vhost{n},iface={}", sockets[n].display()), format!("{driver}{n},iface={}", DEVICES[n])]
        };
        let testpmd = testpmd(SWITCH_CPU, &[], [0, 1].into_iter().flat_map(pair), options);
        // Its AF_XDP driver looks for the interfaces in sysfs, and pins its program.
        let mounts = r#"mount -t sysfs sysfs /sys; mount -t bpf bpf /sys/fs/bpf; exec "$@""#;
        let mut wires = Command::new("unshare");
        wires.args(["--mount", "sh", "-ec", mounts, "sh"]).arg(testpmd.get_program()).args(testpmd.get_args());
        wires.args(["--total-num-mbufs=16384", "--forward-mode=io", "--stats-period=1000"]);
        processes.spawn(wires.arg(format!("--max-pkt-len={}", options.mtu() + 18)))
    }

    fn bridges(self, mtu: u16, has_own_taps: bool) -> String {
        let half = |(n, guest): (usize, &str)| {
            let device = DEVICES[n];
            let bridge = if self == Self::Tcp { 0 } else { n };
            let port = |name: &str, kind: &str| {
                format!(" -- add-port br{bridge} {name} -- set Interface {name} mtu_request={mtu} type={kind}")
            };
            // DPDK's driver wants as many receive queues as it is given to send on, and reads none that is empty.
            let of_dpdk = format!("dpdk options:n_rxq=2 options:dpdk-devargs=net_tap{n},iface={device}");
            let tap = if has_own_taps { port(device, "tap") } else { port(&format!("p{n}"), &of_dpdk) };
            let guest = if self == Self::Tcp { String::new() } else { port(guest, "dpdkvhostuser") };
            format!(" -- --may-exist add-br br{bridge} -- set bridge br{bridge} datapath_type=netdev{guest}{tap}")
        };
        ["a", "b"].into_iter().enumerate().map(half).collect()
    }
}

/// The cheapest way from each TAP device to the other, and the same for every contender.
fn join_taps(mtu: u16) -> Result<()> {
    for (from, to) in [(DEVICES[0], DEVICES[1]), (DEVICES[1], DEVICES[0])] {
        for step in [
            format!("ip link set {from} mtu {mtu}"),
            format!("tc qdisc replace dev {from} root noqueue"),
            format!("tc qdisc replace dev {from} ingress"),
            format!("tc filter add dev {from} ingress u32 match u32 0 0 action mirred egress redirect dev {to}"),
        ] {
            command(&step).read()?;
        }
    }
    Ok(())
}
