//! Linux's TCP between two TAP ports, in network namespaces of its own. It takes root.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_tcp_congestion;
use vuswitch_benches::daemon;
use vuswitch_benches::namespaces::{BenchNamespace, sh};

/// How much of a full frame is data, with IPv4 and TCP's timestamps.
const DATA_SHARE: f64 = 1448.0 / 1514.0;

/// In bits of data a second.
fn throughput(limit: &str, delay: &str, congestion: &str) -> f64 {
    let far = BenchNamespace::create();
    let near = BenchNamespace::create();
    let ports = [format!("tap:t0,delay={delay}"), format!("tap:t1,delay={delay},receive-rate={limit}")];
    let _switch = daemon::start("copy", &ports);
    sh(&format!("ip link add cable type veth peer name eth0 netns {}", far.path()));
    sh("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore; ip address add 192.0.2.1/24 dev t0");
    sh("ip link add br0 up type bridge; ip link set t1 master br0; ip link set cable master br0 up");
    far.enter();
    sh("ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up");
    let listener = TcpListener::bind("192.0.2.2:5000").expect("the address is free");
    near.enter();
    let mut sender = TcpStream::connect("192.0.2.2:5000").expect("the far end answers");
    set_tcp_congestion(&sender, congestion).expect("the kernel has that congestion control");
    sender.set_write_timeout(Some(Duration::from_secs(10))).expect("the timeout is valid");
    let mut receiver = listener.accept().expect("the connection is there").0;
    let writer = thread::spawn(move || while sender.write_all(&[0; 1 << 16]).is_ok() {});
    let mut buffer = vec![0; 1 << 18];
    let mut read_for = |time| {
        let mut bytes = 0;
        let start = Instant::now();
        while start.elapsed() < time {
            bytes += receiver.read(&mut buffer).expect("the connection lasts");
        }
        8.0 * bytes as f64 / start.elapsed().as_secs_f64()
    };
    read_for(Duration::from_secs(3));
    let rate = read_for(Duration::from_secs(5));
    drop(receiver);
    writer.join().expect("the sender ends");
    rate
}

pub fn receive_rate() {
    for congestion in ["cubic", "reno"] {
        for (megabits, delay) in [(2, "off"), (50, "off"), (500, "off"), (2000, "off"), (50, "20ms")] {
            // A thread of its own, so that its namespaces end with it.
            let rate = thread::spawn(move || throughput(&format!("{megabits}mbit"), delay, congestion)).join();
            let share = rate.expect("the transfer works") / 1e4 / f64::from(megabits);
            println!(
                "  {congestion}, {megabits}mbit, delay={delay}: data {share:.1}% of the rate, frames {:.1}%",
                share / DATA_SHARE
            );
        }
    }
}
