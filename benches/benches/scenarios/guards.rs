//! What share of the plain rate a guarded port keeps, with the daemon on one core and its guests on the other.

use std::time::{Duration, Instant};

use etherparse::{PacketBuilder, TcpHeader};
use vuswitch_benches::load::{for_about, submit_offloaded};
use vuswitch_benches::{Xorshift, daemon, paired};
use vuswitch_guest_driver::{DriverHeader, Guest, GuestConfig, feature};
use vuswitch_suite::{PATIENCE, TestSwitch};

const HEADERS: usize = 54;
const LARGE: usize = 14 + 65_535;
const ALLOW_IP: [&str; 2] = [",allow-ip=10.0.0.1+2001:db8::/64", ""];
const ALLOW_IN: [&str; 2] = ["", ",allow-in=22+udp:53+10.0.0.0/8:5432+icmp"];

/// TCP segments from one guest to another, each of a random one of their established connections.
struct ConnectionLoad {
    guests: [Guest; 2],
    heads: Vec<[u8; HEADERS]>,
    header: DriverHeader,
    len: usize,
    random: Xorshift,
    switch: TestSwitch,
}

impl ConnectionLoad {
    fn new([sender_keys, receiver_keys]: [&str; 2], connections: u16, len: usize) -> Self {
        let switch = daemon::start("copy", &[format!("a{sender_keys}"), format!("b{receiver_keys}")]);
        let mut config = GuestConfig::default();
        let mut header = DriverHeader::default();
        if len == LARGE {
            config = config.with(feature::CSUM | feature::HOST_TSO4 | feature::GUEST_CSUM | feature::GUEST_TSO4);
            config = config.sending(len);
            config.tx.size = 16;
            config.rx.size = 16;
            config.rx.buffer_len = 12 + len;
            header.flags = DriverHeader::NEEDS_CSUM;
            header.gso_type = DriverHeader::GSO_TCPV4;
            header.gso_size = 1448;
            header.csum_start = 34;
            header.csum_offset = 16;
        }
        let mut guests = ["a", "b"].map(|port| daemon::join(&switch, port, &config));
        let macs = guests.each_ref().map(|guest| guest.mac);
        let segment = |from: usize, port, syn, ack, len| {
            let ports = [port, 5432];
            let addresses = [[10, 0, 0, 1], [10, 0, 0, 2]];
            let tcp = TcpHeader { syn, ack, ..TcpHeader::new(ports[from], ports[1 - from], 1, 512) };
            let packet = PacketBuilder::ethernet2(macs[from], macs[1 - from]);
            let mut bytes = Vec::new();
            let packet = packet.ipv4(addresses[from], addresses[1 - from], 64).tcp_header(tcp);
            packet.write(&mut bytes, &vec![0; len - HEADERS]).expect("the packet is valid");
            bytes
        };
        let mut heads = Vec::new();
        for port in (10_000..).take(connections.into()) {
            for (from, syn, ack) in [(0, true, false), (1, true, true), (0, false, true)] {
                guests[from].send(&segment(from, port, syn, ack, 64)).expect("the frame is sent");
                let sent = Instant::now();
                while guests[1 - from].try_receive().expect("the ring is sound").is_none() {
                    assert!(sent.elapsed() < PATIENCE, "a handshake was lost: {:?}", switch.ports());
                }
            }
            heads.push(*segment(0, port, false, true, len).first_chunk().expect("it has its headers"));
        }
        Self { guests, heads, header, len, random: Xorshift(1), switch }
    }

    /// Frames a second.
    fn rate(&mut self) -> f64 {
        let [from, to] = &mut self.guests;
        let burst = from.tx().buffers() / 8;
        let most = from.tx().buffers() - burst;
        let mut sent = 0;
        let mut arrived = 0;
        let mut pump = |is_sending| {
            arrived += to.rx().discard().expect("the ring is sound");
            to.rx().refill();
            if is_sending && sent - arrived <= most && from.tx().reclaim().expect("the ring is sound") <= most {
                for _ in 0..burst {
                    let head = &self.heads[self.random.below(self.heads.len() as u32) as usize];
                    submit_offloaded(from.tx(), self.header, head, self.len);
                }
                from.tx().ring.publish();
                sent += burst;
            }
            sent - arrived
        };
        let seconds = for_about(Duration::from_millis(100), || _ = pump(true));
        let stopped = Instant::now();
        while pump(false) > 0 {
            assert!(stopped.elapsed() < PATIENCE, "frames were lost: {:?}", self.switch.ports());
        }
        arrived as f64 / seconds
    }
}

fn compare(name: &str, keys: [&str; 2], connections: u16, len: usize) {
    let mut guarded = ConnectionLoad::new(keys, connections, len);
    let mut plain = ConnectionLoad::new([""; 2], connections, len);
    let it = paired(15, || guarded.rate() / 1e6, || plain.rate() / 1e6);
    println!("  {name}: {:.3} Mpps, {:.2} x the plain rate ({:.3} Mpps)", it.ours, it.ratio, it.baseline);
}

pub fn small_frames() {
    compare("allow-ip", ALLOW_IP, 1, 64);
    compare("allow-in", ALLOW_IN, 1, 64);
    compare("allow-in among 10,000 connections", ALLOW_IN, 10_000, 64);
}

pub fn large_frames() {
    compare("allow-ip", ALLOW_IP, 1, LARGE);
    compare("allow-in", ALLOW_IN, 1, LARGE);
}
