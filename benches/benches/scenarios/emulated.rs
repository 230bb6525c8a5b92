//! Lanes and RDMA in Linux guests under QEMU's emulation. It takes root, for a network namespace.

use std::process::Command;

use serde_json::Value;
use vuswitch_benches::daemon;
use vuswitch_benches::namespaces::{BenchNamespace, aside, compare};
use vuswitch_suite::TestSwitch;
use vuswitch_suite::qemu::{self, ChildConsole, LinuxGuest, QemuMachine, TestNic, UnixUser, boot, socket_cases};

const RUN: &str = "vuswitch-guest run";

fn machine(switch: &TestSwitch, host: u8) -> QemuMachine {
    let [nic, vsock] = ["n", "v"].map(|kind| switch.socket(&format!("{kind}{host}")));
    switch.succeed(&["port", "add", &nic.to_string_lossy()]);
    switch.succeed(&["port", "add", &format!("vsock:{},cid=10.0.2.{host},lanes=on,rdma=on", vsock.display())]);
    QemuMachine::new([TestNic::new(nic, host)]).with_vsock(&vsock, "")
}

/// One guest, behind a gateway, and a server on the host.
fn with_server(switch_flags: &[&str], qemu_flags: &[&str], measure: impl FnOnce(&TestSwitch, &LinuxGuest)) {
    qemu::prepare_full_image();
    let _host = BenchNamespace::create();
    let _server = ChildConsole::spawn(Command::new(socket_cases()).args(["serve", "7000"]), UnixUser::current());
    let mut switch = daemon::unstarted("copy", &["nat,allow-host=all".to_owned()]);
    daemon::on_switch_cpu(|| switch.flags(switch_flags).start());
    let [guest] = boot([machine(&switch, 15).arguments(qemu_flags)]);
    guest.start_agent("10.0.2.15");
    // The tests' guests have small sockets. These are Linux's defaults.
    guest.run("sysctl -qw net.ipv4.tcp_rmem='4096 131072 6291456' net.ipv4.tcp_wmem='4096 16384 4194304'");
    measure(&switch, &guest);
}

/// QEMU counts them, idle time apart.
pub fn instructions() {
    const KIB: u64 = 256 << 10;
    aside(|| {
        with_server(&[], &["-icount", "shift=0"], |_, guest| {
            let executed = || {
                let replay = guest.monitor("query-replay", serde_json::json!({}));
                replay["icount"].as_f64().expect("QEMU counts instructions")
            };
            let cost = |run: &str, case: &str| {
                let instructions = |kib: u64| {
                    let before = executed();
                    let output = guest.run(&format!("{run} socket-cases 10.0.2.2 7000 {case} {kib}"));
                    assert!(output.ends_with(&format!(" {kib}")), "{output}");
                    executed() - before
                };
                // Without the cost of starting and connecting.
                (instructions(KIB + 64) - instructions(64)) / KIB as f64
            };
            for case in ["bulk_up", "bulk_down"] {
                let contenders: [(_, &dyn Fn() -> f64); 3] = [
                    ("lane", &|| cost(&format!("{RUN} --"), case)),
                    ("lane, --spin 0s", &|| cost(&format!("{RUN} --spin 0s --"), case)),
                    ("virtio-net", &|| cost("", case)),
                ];
                compare(&format!("{case}: the guest's instructions for each KiB"), &contenders);
            }
        });
    });
}

pub fn round_trips() {
    const TRIPS: f64 = 20_000.0;
    aside(|| {
        with_server(&["--poll", "100ms"], &[], |switch, guest| {
            let notifications = || {
                let workers: Vec<Value> = switch.json("workers");
                let queues = workers.iter().flat_map(|worker| worker["queues"].as_array().expect("it has queues"));
                let counts = queues.flat_map(|queue| ["kicks", "interrupts"].map(|field| queue[field].as_f64()));
                counts.flatten().sum::<f64>()
            };
            for (name, run) in [("lane, spinning", "vuswitch-guest run --spin 100ms --"), ("virtio-net", "")] {
                let before = notifications();
                let output = guest.run(&format!("{run} socket-cases 10.0.2.2 7000 round_trips {TRIPS}"));
                assert!(output.ends_with(&format!(" {TRIPS}")), "{output}");
                println!("  {name}: {:.3} kicks and interrupts a round trip", (notifications() - before) / TRIPS);
            }
        });
    });
}

pub fn perftest() {
    aside(|| {
        let mut switch = daemon::unstarted("copy", &[]);
        switch.start();
        let [a, b] = boot([15, 16].map(|host| machine(&switch, host)));
        for (guest, address) in [(&a, "10.0.2.15"), (&b, "10.0.2.16")] {
            guest.run("ifconfig eth0 mtu 9000");
            guest.start_agent(address);
            guest.start_rdma();
        }
        let frames =
            || switch.ports().iter().filter(|port| port.name.starts_with('n')).map(|it| it.rx_frames).sum::<u64>();
        for program in ["ib_write_bw", "ib_read_bw", "ib_send_bw"] {
            let most_frames = std::cell::Cell::new(0);
            let rate = |run: &str, messages: u32| {
                let command = format!("{run} {program} -F -s 65536 -n {messages} --report_gbits --output=bandwidth");
                let before = frames();
                b.start("server", &command);
                b.await_listener(18515);
                let output = a.run(&format!("{command} 10.0.2.16"));
                b.finish("server");
                most_frames.set(most_frames.get().max(if run.is_empty() { 0 } else { frames() - before }));
                output
                    .split_whitespace()
                    .last()
                    .and_then(|rate| rate.parse().ok())
                    .unwrap_or_else(|| panic!("{output}"))
            };
            let (engine, soft_roce) = (|| rate(&format!("{RUN} --"), 20_000), || rate("", 500));
            compare(&format!("{program}, in Gbit/s"), &[("engine", &engine), ("soft RoCE", &soft_roce)]);
            println!("    the engine's runs took at most {} Ethernet frames", most_frames.get());
        }
    });
}
