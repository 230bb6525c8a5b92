//! Real programs in two User-Mode Linux guests, which share a core. They run the host's `iperf3` and `redis-tools`.

use serde_json::Value;
use vuswitch_benches::daemon::{self, cpu_time, names};
use vuswitch_benches::median;
use vuswitch_suite::TestSwitch;
use vuswitch_suite::qemu::{LinuxGuest, TestNic};
use vuswitch_suite::uml::UmlMachine;

const ROUNDS: usize = 5;

struct LinuxPair {
    client: LinuxGuest,
    server: LinuxGuest,
    switch: TestSwitch,
}

/// What the switch has spent.
#[derive(Clone, Copy)]
struct SwitchCosts {
    cpu_seconds: f64,
    kicks: f64,
    interrupts: f64,
}

impl LinuxPair {
    fn boot(strategy: &str, server_command: &str) -> Self {
        let switch = daemon::start(strategy, &names(2));
        let [client, server] = [0, 1].map(|number| {
            let guest = UmlMachine::new([TestNic::new(switch.socket(&format!("p{number}")), number + 1)]).boot();
            guest.run("mkdir /host && mount -t hostfs -o ro none /host && mount -t tmpfs none /host/tmp && mount --bind /dev /host/dev");
            // The tests' guests have small sockets. These are Linux's defaults.
            guest.run("sysctl -qw net.ipv4.tcp_rmem='4096 131072 6291456' net.ipv4.tcp_wmem='4096 16384 4194304'");
            guest
        });
        server.run(&format!("chroot /host /usr/bin/{server_command}"));
        client.ping(server.nic(0));
        Self { client, server, switch }
    }

    /// Under s2h, the kicks and interrupts are those between the switch and its setters.
    fn costs(&self) -> SwitchCosts {
        let workers: Vec<Value> = self.switch.json("workers");
        let queues = || workers.iter().flat_map(|worker| worker["queues"].as_array().expect("a worker has queues"));
        let sum = |field| queues().filter_map(|queue| queue[field].as_f64()).sum();
        let pids = self.switch.children().into_iter().map(u32::cast_signed).chain([self.switch.pid().as_raw_pid()]);
        let cpu_seconds = pids.map(|pid| cpu_time(pid).as_secs_f64()).sum();
        SwitchCosts { cpu_seconds, kicks: sum("kicks"), interrupts: sum("interrupts") }
    }

    /// Runs the client's command a few times. `read` finds its rate and its amount of work in its output.
    /// Returns the median rate, and the costs of one unit of work.
    fn measure(&self, command: &str, read: impl Fn(&str) -> Option<(f64, f64)>) -> (f64, SwitchCosts) {
        let command = format!("chroot /host /usr/bin/{}", command.replace("SERVER", &self.server.nic(0).ipv4()));
        self.client.run_until_it_succeeds(&command);
        let before = self.costs();
        let run = |_| {
            let output = self.client.run(&command);
            read(&output).unwrap_or_else(|| panic!("`{command}` printed no figures: {output}"))
        };
        let (rates, amounts): (Vec<_>, Vec<_>) = (0..ROUNDS).map(run).unzip();
        let after = self.costs();
        let amount: f64 = amounts.iter().sum();
        let costs = SwitchCosts {
            cpu_seconds: (after.cpu_seconds - before.cpu_seconds) / amount,
            kicks: (after.kicks - before.kicks) / amount,
            interrupts: (after.interrupts - before.interrupts) / amount,
        };
        (median(rates), costs)
    }
}

pub fn bulk_tcp() {
    for strategy in ["copy", "s2h"] {
        let (rate, byte) = LinuxPair::boot(strategy, "iperf3 --server --daemon").measure(
            "iperf3 --client SERVER --time 2 --json",
            |output| {
                let received = &serde_json::from_str::<Value>(output).ok()?["end"]["sum_received"];
                received["bits_per_second"].as_f64().zip(received["bytes"].as_f64())
            },
        );
        println!(
            "  {strategy}: {:.2} Gbit/s; {:.0} ms of CPU time a GB; {:.1} kicks and {:.1} interrupts a MB",
            rate / 1e9,
            byte.cpu_seconds * 1e12,
            byte.kicks * 1e6,
            byte.interrupts * 1e6
        );
    }
}

pub fn requests() {
    const REQUESTS: f64 = 5000.0;
    for strategy in ["copy", "s2h"] {
        // Under another name, the checker is the server.
        let server = "bash -c 'exec -a redis-server /usr/bin/redis-check-rdb --daemonize yes --protected-mode no --save \"\" --dir /tmp'";
        let client = format!("redis-benchmark -h SERVER -c 1 -n {REQUESTS} -t ping_inline --csv");
        let (rate, request) = LinuxPair::boot(strategy, server)
            .measure(&client, |output| Some((output.lines().last()?.split('"').nth(3)?.parse().ok()?, REQUESTS)));
        println!(
            "  {strategy}: {:.0} us there and back; {:.0} us of CPU time, {:.1} kicks and {:.1} interrupts a request",
            1e6 / rate,
            request.cpu_seconds * 1e6,
            request.kicks,
            request.interrupts
        );
    }
}
