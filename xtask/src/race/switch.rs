//! How each switch is started, with two ports, on its one core.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::contender_processes::ContenderProcesses;
use super::guest::testpmd;
use super::namespace::RaceNamespace;
use super::options::{RaceOptions, RacePrograms, SWITCH_CPU};
use super::process::pinned;
use crate::shell::{RunCommand, command};

#[derive(PartialEq)]
pub enum SwitchKind<'a> {
    /// DPDK's vhost library as a bare wire: no lookup at all, so its best case.
    Dpdk,
    /// Open vSwitch on DPDK as a learning switch, with one polling thread. That thread serves DPDK's TAP ports,
    /// and its main thread serves its own.
    OpenVswitch { has_own_taps: bool },
    /// One bare copy with no checks: what the hardware allows.
    Floor,
    /// `keys` is empty or starts with a comma.
    Vuswitch { strategy: &'a str, keys: &'a str },
}

impl<'a> SwitchKind<'a> {
    pub fn named(name: &'a str) -> Self {
        match name {
            "dpdk" => Self::Dpdk,
            "ovs" | "ovs-tap" => Self::OpenVswitch { has_own_taps: name == "ovs-tap" },
            "floor" => Self::Floor,
            _ => {
                let (strategy, keys) = name.split_at(name.find(',').unwrap_or(name.len()));
                Self::Vuswitch { strategy, keys }
            }
        }
    }

    /// Returns once the guest can start.
    pub fn start(
        &self,
        processes: &mut ContenderProcesses,
        options: &RaceOptions,
        programs: &RacePrograms,
    ) -> Result<()> {
        let sockets = processes.sockets();
        match self {
            Self::Dpdk => {
                let offloads = if options.guest.is_like_linux() { ",tso=1" } else { "" };
                let devices = [0, 1].map(|n| format!("net_vhost{n},iface={}{offloads}", sockets[n].display()));
                let mut wire = testpmd(SWITCH_CPU, &[], devices, options);
                processes.spawn(wire.args(["--forward-mode=io", "--stats-period=1000"]))?;
            }
            Self::OpenVswitch { .. } => {
                let mtu = options.mtu();
                // It offers segmentation offload only on ports where it is the client.
                let connects = options.guest.is_like_linux();
                let [a, b] = [("a", &sockets[0]), ("b", &sockets[1])].map(|(port, socket)| {
                    let role = match connects {
                        true => format!("type=dpdkvhostuserclient options:vhost-server-path={}", socket.display()),
                        false => "type=dpdkvhostuser".to_owned(),
                    };
                    format!("-- add-port br0 {port} -- set Interface {port} {role} mtu_request={mtu}")
                });
                RaceNamespace::enter_new()?;
                let bridge = format!("add-br br0 -- set bridge br0 datapath_type=netdev {a} {b}");
                start_open_vswitch(processes, connects, &bridge)?;
                if connects {
                    return Ok(());
                }
            }
            Self::Floor => processes.spawn(pinned(SWITCH_CPU).arg(&programs.floor).args(&sockets))?,
            Self::Vuswitch { strategy, keys } => {
                let mut daemon = pinned(SWITCH_CPU);
                daemon.arg(&programs.vuswitch).args(["run", "--strategy", strategy]);
                daemon.arg("--control").arg(processes.folder().join("control"));
                for socket in &sockets {
                    daemon.arg("--port").arg(format!("{}{keys}", socket.display()));
                }
                processes.spawn(&mut daemon)?;
            }
        }
        sockets.iter().try_for_each(|socket| processes.await_file(socket))
    }

    /// Open vSwitch picks up new queues once a second.
    pub fn time_to_notice_queues(&self) -> Duration {
        Duration::from_millis(if matches!(self, Self::OpenVswitch { .. }) { 1100 } else { 200 })
    }
}

/// It makes devices, so this thread must be in a namespace of its own. `bridges` are words for `ovs-vsctl`.
pub fn start_open_vswitch(processes: &mut ContenderProcesses, has_offloads: bool, bridges: &str) -> Result<()> {
    let folder = processes.folder().to_owned();
    // These keep every tool away from an Open vSwitch that the host itself runs.
    let tool = |words: &str| -> Command {
        let mut tool = command(words);
        tool.envs(["OVS_RUNDIR", "OVS_LOGDIR", "OVS_DBDIR", "OVS_SYSCONFDIR"].map(|name| (name, &folder)));
        tool
    };
    let database = folder.join("db");
    let socket = folder.join("db.sock");

    tool("ovsdb-tool create").arg(&database).arg("/usr/share/openvswitch/vswitch.ovsschema").read()?;
    processes.spawn(tool("ovsdb-server").arg(&database).arg(format!("--remote=punix:{}", socket.display())))?;
    processes.await_file(&socket)?;

    tool("ovs-vsctl --timeout=20 --no-wait init -- set Open_vSwitch . other_config:dpdk-init=true")
        .args(["pmd-cpu-mask", "dpdk-lcore-mask"].map(|mask| format!("other_config:{mask}={:x}", 1 << SWITCH_CPU)))
        .arg("other_config:dpdk-extra=--no-pci --no-telemetry")
        .arg(format!("other_config:userspace-tso-enable={has_offloads}"))
        .read()?;
    let mut daemon = tool("/usr/lib/openvswitch-switch-dpdk/ovs-vswitchd-dpdk");
    processes.spawn(daemon.arg(format!("unix:{}", socket.display())))?;

    tool(&format!("ovs-vsctl --timeout=20 {bridges}")).read()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::SwitchKind;

    #[test]
    fn a_contender_that_is_no_rival_is_a_strategy_with_keys_for_its_ports() {
        assert!(SwitchKind::named("copy") == SwitchKind::Vuswitch { strategy: "copy", keys: "" });
        assert!(
            SwitchKind::named("s2h,tenant=t,mtu=1500")
                == SwitchKind::Vuswitch { strategy: "s2h", keys: ",tenant=t,mtu=1500" }
        );
    }
}
