//! How the cost of running a switch grows with ten times the ports or bytes, and what holds a command up.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use vuswitch_benches::daemon::{self, join, memory_kib, names};
use vuswitch_benches::in_process::address;
use vuswitch_benches::load::ethernet;
use vuswitch_benches::{PairedMedians, paired};
use vuswitch_guest_driver::GuestConfig;
use vuswitch_suite::{PATIENCE, TestSwitch, binary, eventually};

/// The most that ten times the input may cost.
const TARGET: f64 = 12.0;
const ROUNDS: usize = 5;
const PORTS: [usize; 2] = [410, 4096];
/// The larger is just under the limit of a config file.
const BYTES: [usize; 2] = [419_000, 4_190_000];

/// Prepares a measurement for each size, takes them in turn, and prints the ratio.
fn compare<M: FnMut() -> f64>(what: &str, [few, many]: [usize; 2], unit: &str, prepare: impl Fn(usize) -> M) {
    let PairedMedians { ours, baseline, ratio } = paired(ROUNDS, prepare(many), prepare(few));
    let verdict = if ratio <= TARGET { "within" } else { "OVER" };
    println!("  {few} to {many} {what}: {baseline:.1} to {ours:.1} {unit}, {ratio:.1} x, {verdict} {TARGET} x");
}

fn milliseconds<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64() * 1e3, result)
}

/// A config file in which every port has `keys`.
fn config(ports: usize, keys: &str) -> String {
    names(ports).iter().map(|name| format!("[[port]]\npath = \"{name}.sock\"\n{keys}\n")).collect()
}

fn write_config(switch: &TestSwitch, text: &str) -> String {
    let path = switch.folder().join("config.toml");
    fs::write(&path, text).expect("the config is written");
    path.display().to_string()
}

fn unstarted_with_config(text: &str) -> TestSwitch {
    let mut switch = daemon::unstarted("copy", &[]);
    let path = write_config(&switch, text);
    switch.flags(&["--config", &path]);
    switch
}

/// Returns the milliseconds until the switch tells its service manager that it is ready.
fn start_with(switch: &mut TestSwitch, ports: usize) -> f64 {
    let path = switch.folder().join("notify");
    let manager = UnixDatagram::bind(&path).expect("the socket is made");
    manager.set_read_timeout(Some(PATIENCE * 3)).expect("the socket takes a timeout");
    switch.env("NOTIFY_SOCKET", &path.display().to_string());
    let mut message = [0; 64];
    let (time, _) = milliseconds(|| {
        daemon::on_switch_cpu(|| switch.spawn());
        manager.recv(&mut message).expect("the switch gets ready")
    });
    assert!(message.starts_with(b"READY=1"));
    assert_eq!(switch.ports().len(), ports);
    time
}

fn running(ports: usize, keys: &str) -> TestSwitch {
    let mut switch = unstarted_with_config(&config(ports, keys));
    start_with(&mut switch, ports);
    switch
}

fn command_time(switch: &TestSwitch, arguments: &[&str]) -> f64 {
    milliseconds(|| switch.succeed(arguments)).0
}

/// What `ports --json` says of the last port.
fn last_port(switch: &TestSwitch) -> Value {
    switch.json::<Vec<Value>>("ports").pop().expect("there are ports")
}

pub fn start() {
    compare("ports", PORTS, "ms", |ports| {
        move || start_with(&mut unstarted_with_config(&config(ports, "vlan = 10")), ports)
    });
}

pub fn reload() {
    compare("unchanged ports", PORTS, "ms", |ports| {
        let switch = running(ports, "vlan = 10");
        move || command_time(&switch, &["reload"])
    });
    compare("ports that all change their VLAN", PORTS, "ms", |ports| {
        let switch = running(ports, "vlan = 10");
        let mut vlan = 10;
        move || {
            vlan += 1;
            write_config(&switch, &config(ports, &format!("vlan = {vlan}")));
            let time = command_time(&switch, &["reload"]);
            assert_eq!(last_port(&switch)["settings"]["vlan"], vlan.to_string());
            time
        }
    });
}

pub fn upgrade() {
    compare("ports", PORTS, "ms", |ports| {
        let switch = running(ports, "vlan = 10");
        move || {
            let time = command_time(&switch, &["upgrade"]);
            assert_eq!(switch.ports().len(), ports);
            time
        }
    });
}

pub fn port_set() {
    compare("saved ports on wires", PORTS, "ms", |ports| {
        let mut switch = daemon::unstarted("copy", &[]);
        let saved = |number: usize| {
            let name = format!("p{number}");
            let port = json!({ "path": switch.socket(&name), "settings": { "peer": format!("p{}", number ^ 1) } });
            json!({ "name": name, "port": port })
        };
        let state = switch.folder().join("state.json");
        let text = json!({ "version": 1, "changes": (0..ports).map(saved).collect::<Vec<_>>() }).to_string();
        fs::write(&state, text).expect("the state is written");
        switch.flags(&["--state", &state.display().to_string()]);
        start_with(&mut switch, ports);
        let mut mtu = 1400;
        move || {
            mtu += 1;
            let time = command_time(&switch, &["port", "set", "p0", &format!("mtu={mtu}")]);
            assert!(fs::read_to_string(&state).expect("the state is there").contains(&format!("\"{mtu}\"")));
            time
        }
    });
}

pub fn doctor() {
    let examine = |switch: TestSwitch| {
        move || {
            // It fails if it has findings, as it does for ports without guests.
            let (time, output) = milliseconds(|| switch.command(&["doctor", "--json"]));
            serde_json::from_slice::<Value>(&output.stdout).expect("doctor reports");
            time
        }
    };
    compare("ports", PORTS, "ms", |ports| examine(running(ports, "vlan = 10")));
    // Every other VLAN, so that no range shortens the list. A config file has room for 400 of these.
    let vlans: Vec<_> = (2..=4094).step_by(2).map(|vlan| vlan.to_string()).collect();
    let trunk = format!("trunk = [{}]", vlans.join(","));
    compare("trunks of 2,047 VLANs", [40, 400], "ms", |ports| examine(running(ports, &trunk)));
}

/// Runs the binary, and returns its exit code and its peak memory in MiB.
fn peak_memory(arguments: &[&str]) -> (Option<i32>, f64) {
    // GNU time stands between, because a child's peak starts at that of the process that spawned it.
    let mut time = Command::new("time");
    let output = time.arg("--format=%M").arg(binary()).args(arguments).output().expect("install GNU time");
    let kib = String::from_utf8_lossy(&output.stderr).lines().last().and_then(|line| line.parse::<f64>().ok());
    (output.status.code(), kib.expect("GNU time prints the peak") / 1024.0)
}

fn compare_checks(what: &str, sizes: [usize; 2], exit_code: i32, text_of: impl Fn(usize) -> String) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let file_of = |size| {
        let path = folder.path().join(format!("{size}.toml"));
        fs::write(&path, text_of(size)).expect("the config is written");
        path.display().to_string()
    };
    compare(what, sizes, "ms", |size| {
        let file = file_of(size);
        move || {
            let (time, output) = milliseconds(|| Command::new(binary()).args(["check", &file]).output());
            assert_eq!(output.expect("the binary runs").status.code(), Some(exit_code));
            time
        }
    });
    compare(what, sizes, "MiB", |size| {
        let file = file_of(size);
        move || {
            let (code, memory) = peak_memory(&["check", &file]);
            assert_eq!(code, Some(exit_code));
            memory
        }
    });
}

pub fn check() {
    compare_checks("ports", PORTS, 0, |ports| config(ports, "vlan = 10"));
    compare_checks("bytes in lines of `=`", BYTES, 1, |bytes| "=\n".repeat(bytes / 2));
    compare_checks("bytes in one broken line", BYTES, 1, |bytes| "= ".repeat(bytes / 2));
    compare_checks("bytes in a long line after a broken one", BYTES, 1, |bytes| {
        format!("=\nstrategy = [{}]\n", "1,".repeat(bytes / 2))
    });
}

/// Asks for the metrics. The answer is left for the caller to read.
fn scrape(address: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).expect("the metrics are served");
    socket.set_read_timeout(Some(PATIENCE * 3)).expect("the socket takes a timeout");
    socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").expect("the request is sent");
    socket
}

pub fn behind_scrapes() {
    const SCRAPES: usize = 40;
    const PORTS: usize = 1024;
    let mut switch = unstarted_with_config(&format!("metrics = \"127.0.0.1:0\"\n{}", config(PORTS, "")));
    start_with(&mut switch, PORTS);
    let announcement = switch.wait_for_log(&["metrics are at"]);
    let address = announcement.split('/').nth(2).expect("the log has a URL");

    let set = || command_time(&switch, &["port", "set", "p0", "mtu=1400"]);
    let set_behind_scrapes = || {
        std::thread::scope(|scope| {
            for _ in 0..SCRAPES {
                let mut socket = scrape(address);
                scope.spawn(move || {
                    let mut answer = Vec::new();
                    socket.read_to_end(&mut answer).expect("the metrics arrive");
                    assert!(answer.starts_with(b"HTTP/1.1 200"));
                });
            }
            // So that the switch has begun on them.
            std::thread::sleep(Duration::from_millis(10));
            set()
        })
    };
    let PairedMedians { ours, baseline, .. } = paired(3, set_behind_scrapes, set);
    println!("  `port set` among {PORTS} ports: {ours:.1} ms behind {SCRAPES} scrapes, and {baseline:.1} ms alone");
}

pub fn large_table() {
    const GUESTS: usize = 64;
    const ADDRESSES_EACH: u32 = 8192;
    let ports = names(GUESTS);
    let switch = daemon::start("copy", &ports);
    let mut guests: Vec<_> = ports.iter().map(|port| join(&switch, port, &GuestConfig::default())).collect();
    for (owner, guest) in (0..).zip(&mut guests) {
        // Its own address is known already.
        for mac in (1..ADDRESSES_EACH).map(|number| address(owner, number)) {
            guest.send(&ethernet(mac, mac)).expect("the frame is sent");
        }
        eventually("the switch takes the frames", || guest.tx().reclaim().expect("the ring is sound") == 0);
    }

    let rows = GUESTS * ADDRESSES_EACH as usize;
    let pid = switch.pid().as_raw_pid();
    let at_rest = memory_kib(pid, "VmRSS");
    let control = switch.control().display().to_string();
    for command in [&["fdb"][..], &["fdb", "--json"]] {
        // This makes the peak start again.
        fs::write(format!("/proc/{pid}/clear_refs"), "5").expect("the switch is our child");
        let (code, client) = peak_memory(&[command, &["--control", &control]].concat());
        assert_eq!(code, Some(0));
        let growth = (memory_kib(pid, "VmHWM") - at_rest) / 1024.0;
        let command = command.join(" ");
        println!("  `{command}` of {rows} rows: it peaks at {client:.0} MiB, and the switch at {growth:.0} MiB more");
    }
    assert_eq!(switch.fdb().len(), rows);
}
