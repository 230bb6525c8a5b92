//! The gateway beside pasta and passt, with Linux's TCP in network namespaces as its clients. It takes root.
//!
//! PASST names a folder with other builds of `pasta` and `passt` than those in the PATH.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use vuswitch_benches::daemon;
use vuswitch_benches::namespaces::{BenchNamespace, aside, bulk_rate, compare, sh};
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{TestSwitch, eventually};

const TIME: Duration = Duration::from_secs(1);
/// An address of the host, which all contenders reach as they would any other.
const SERVER: &str = "192.0.2.1";

struct GatewayBench {
    host: BenchNamespace,
    switch: TestSwitch,
    listener: TcpListener,
}

/// A client's namespace, and a listener that it reaches.
type ClientPath<'a> = (&'a BenchNamespace, &'a TcpListener);

impl GatewayBench {
    fn new() -> Self {
        let host = BenchNamespace::create();
        sh(
            "ip link add out up type veth peer name far; ip link set far up; echo 0 2147483647 >/proc/sys/net/ipv4/ping_group_range",
        );
        sh(&format!(
            "ip address add {SERVER}/24 dev out; ip address add 198.51.100.1/24 dev far; ip route add default via 198.51.100.2"
        ));
        sh("echo 1 >/proc/sys/net/ipv4/tcp_tw_reuse");
        let mut switch = daemon::unstarted("copy", &["nat,allow-host=all".to_owned()]);
        switch.start();
        Self { host, switch, listener: TcpListener::bind((SERVER, 0)).expect("the address is free") }
    }

    fn guest(&self, number: u8, keys: &str) -> BenchNamespace {
        let guest = BenchNamespace::create();
        self.switch.succeed(&["port", "add", &format!("netns:{},name=g{number}{keys}", guest.path())]);
        sh(&format!("ip address add 10.0.2.{}/24 dev eth0; ip route add default via 10.0.2.2", 100 + number));
        guest
    }

    fn pasta(&self, mtu: u16) -> (BenchNamespace, ChildConsole) {
        let client = BenchNamespace::create();
        self.host.enter();
        let probe = TcpListener::bind((SERVER, 0)).expect("the address is free");
        // It gives up the right to open this process's descriptors.
        let file = self.switch.folder().join(mtu.to_string());
        sh(&format!("touch {0}; mount --bind {1} {0}", file.display(), client.path()));
        let mut pasta = Command::new(std::env::var_os("PASST").map(PathBuf::from).unwrap_or_default().join("pasta"));
        pasta.args(
            "-f -q -4 --runas 0 --no-netns-quit --config-net -i far -a 10.0.2.15 -n 24 -g 10.0.2.2 -t none -u none -T none -U none"
                .split(' '),
        );
        let pasta =
            ChildConsole::spawn(pasta.args(["-m", &mtu.to_string(), "--netns"]).arg(&file), UnixUser::current());
        client.enter();
        eventually("pasta has set its client up", || {
            TcpStream::connect_timeout(&probe.local_addr().expect("it is bound"), TIME).is_ok()
        });
        sh(&format!("umount -l {}", file.display()));
        (client, pasta)
    }
}

/// The client's end, and the server's.
fn connect((client, listener): ClientPath<'_>) -> [TcpStream; 2] {
    client.enter();
    let near = TcpStream::connect(listener.local_addr().expect("it is bound")).expect("the server is reached");
    [near, listener.accept().expect("the connection is there").0]
}

fn rate(paths: &[ClientPath<'_>], is_download: bool) -> f64 {
    let oriented = |[near, far]: [TcpStream; 2]| if is_download { [far, near] } else { [near, far] };
    bulk_rate(paths.iter().map(|&path| oriented(connect(path))).collect(), || thread::sleep(TIME))
}

/// Each carries one byte each way, and then ends.
fn connections_a_second(path: ClientPath<'_>) -> f64 {
    let start = Instant::now();
    let converse = |_: &usize| {
        let [mut near, mut far] = connect(path);
        let byte = &mut [0];
        near.write_all(byte)
            .and_then(|()| far.read_exact(byte))
            .and_then(|()| far.write_all(byte))
            .expect("the request arrives");
        drop(far);
        near.read_to_end(&mut Vec::new()).expect("the answer arrives");
        start.elapsed() < TIME / 2
    };
    (1..).take_while(converse).count() as f64 / start.elapsed().as_secs_f64()
}

pub fn rates() {
    aside(|| {
        let bench = GatewayBench::new();
        let guests: Vec<_> = (0..16).map(|number| bench.guest(number, "")).collect();
        let near = bench.guest(20, ",network=plain");
        let _far = bench.guest(21, ",network=plain");
        let neighbour = TcpListener::bind("10.0.2.121:0").expect("the address is free");
        let (small, _pasta) = bench.pasta(1500);
        let (large, _pasta) = bench.pasta(65_520);
        let all: Vec<_> = guests.iter().map(|guest| (guest, &bench.listener)).collect();
        let [small, large] = [(&small, &bench.listener), (&large, &bench.listener)];
        for (title, is_download) in [("uploads, in Gbit/s", false), ("downloads, in Gbit/s", true)] {
            compare(
                title,
                &[
                    ("gateway", &|| rate(&all[..1], is_download)),
                    ("gateway, 16 guests", &|| rate(&all, is_download)),
                    ("TAP to TAP", &|| rate(&[(&near, &neighbour)], is_download)),
                    ("pasta, MTU 1500", &|| rate(&[small], is_download)),
                    ("pasta, MTU 65520", &|| rate(&[large], is_download)),
                ],
            );
        }
    });
}

pub fn connections() {
    aside(|| {
        let bench = GatewayBench::new();
        let guest = bench.guest(0, "");
        let (client, _pasta) = bench.pasta(1500);
        let [ours, theirs] = [&guest, &client].map(|client| (client, &bench.listener));
        compare(
            "connections a second",
            &[("gateway", &|| connections_a_second(ours)), ("pasta", &|| connections_a_second(theirs))],
        );
    });
}

pub fn lossy_links() {
    aside(|| {
        let bench = GatewayBench::new();
        for (number, keys) in (0..).zip([",loss=2%", ",loss=2%,delay=20ms", ",receive-rate=100mbit"]) {
            let guest = bench.guest(number, keys);
            let [near, far] = connect((&guest, &bench.listener));
            let rate = bulk_rate(vec![[far, near]], || thread::sleep(3 * TIME));
            println!("  a download with {}: {:.1} Mbit/s", &keys[1..], 1e3 * rate);
        }
    });
}

pub fn ping_beside_bulk() {
    aside(|| {
        let bench = GatewayBench::new();
        let [busy, quiet] = [0, 1].map(|number| bench.guest(number, ""));
        for (title, is_download) in [("an upload", false), ("a download", true)] {
            let mut ends = connect((&busy, &bench.listener));
            ends.rotate_left(is_download.into());
            quiet.enter();
            bulk_rate(vec![ends], || {
                print!("  beside {title}: {}", sh(&format!("ping -q -c 400 -i 0.005 {SERVER} | tail -n 1")))
            });
        }
    });
}

pub fn idle_connections() {
    const CONNECTIONS: usize = 10_000;
    aside(|| {
        let bench = GatewayBench::new();
        let guest = bench.guest(0, "");
        let child = bench.switch.children()[0].cast_signed();
        // This process could not hold both ends of them all.
        let mut holders = Vec::new();
        for _ in 0..CONNECTIONS / 2500 {
            let open = |_| {
                let [mut near, mut far] = connect((&guest, &bench.listener));
                let page = &mut [0; 2000];
                near.write_all(page).and_then(|()| far.read_exact(page)).expect("the request arrives");
                far.write_all(page).and_then(|()| near.read_exact(page)).expect("the answer arrives");
                [near, far]
                    .into_iter()
                    .inspect(|end| rustix::io::fcntl_setfd(end, rustix::io::FdFlags::empty()).expect("it is open"))
            };
            let _ends: Vec<_> = (0..2500).flat_map(open).collect();
            holders.push(ChildConsole::spawn(Command::new("sleep").arg("60"), UnixUser::current()));
        }
        thread::sleep(2 * TIME);
        let kib: f64 = ["RssAnon", "RssShmem", "VmPTE"].iter().map(|field| daemon::memory_kib(child, field)).sum();
        println!(
            "  {CONNECTIONS} connections: {:.0} MiB, {:.3}% of a core",
            kib / 1024.0,
            100.0 * daemon::cpu_share(child, 3 * TIME)
        );
    });
}
