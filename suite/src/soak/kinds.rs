//! In each round, a port of every other kind comes, carries verified traffic, and goes. The guest that talks to it has
//! every stage, and a mirror.

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use fastrand::Rng;
use rustix::thread::{UnshareFlags, unshare_unsafe};
use vuswitch_guest_abi::verbs::{opcode, status};
use vuswitch_guest_driver::{Guest, GuestConfig, Mac};

use super::operator::SoakOperator;
use crate::vsock::{TestAgent, TestQueuePair};
use crate::{PATIENCE, eventually, eventually_some};

const GUEST: [u8; 4] = [10, 0, 2, 100];
const STAGES: &str = "allow-ip=10.0.2.100,allow-in=22,allow-out=icmp,snooping=on,send-rate=1gbit,receive-rate=1gbit,\
                      flood-rate=10kpps,delay=1ms,jitter=500us,loss=10%,duplicate=10%";

/// Linux's own stack, in a namespace with one process, which ends when its input closes.
pub struct FarHost(Child);

fn sh(script: &str) {
    let output = Command::new("sh").args(["-ec", script]).output().expect("sh runs");
    assert!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
}

impl FarHost {
    /// Also moves this thread into a new namespace, with cables to the far host.
    pub fn create() -> Self {
        let isolate = || {
            // SAFETY: the table of descriptors stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("the soak runs as root");
            sh("ip link set lo up; echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6 || true");
        };
        isolate();
        let far = Self(Command::new("cat").stdin(Stdio::piped()).spawn().expect("cat runs"));
        isolate();
        let pid = far.0.id();
        sh(&format!(
            "for name in nic under; do ip link add $name up type veth peer name $name netns {pid}; done
             ip address add 192.0.2.1/24 dev under"
        ));
        far.sh(
            "ip link add vx up type vxlan id 7 remote 192.0.2.1 dstport 4789; ip link set nic up; ip link set under up
             ip address add 192.0.2.2/24 dev under; ip address add 10.0.2.2/32 dev lo",
        );
        far
    }

    fn sh(&self, script: &str) {
        sh(&format!("nsenter -t {} -n sh -ec '{script}'", self.0.id()));
    }

    /// Returns how many frames, and writes of lanes and RDMA, it has verified.
    pub fn visit_every_kind(&self, operator: &SoakOperator, random: &mut Rng) -> u64 {
        let add = |spec: &str| operator.command(&["port", "add", &format!("{spec},name=other,network=kinds")]);
        operator.add_port("staged", &format!("network=kinds,{STAGES}"));
        operator.add_port("mirror", "mirror=staged");
        let [mut guest, mut mirror] = ["staged", "mirror"].map(|port| {
            Guest::connect(operator.switch.socket(port), GuestConfig::default()).expect("the guest starts")
        });
        let mut verified = 0;
        let netns = format!("netns:/proc/{}/ns/net,ifname=ns", self.0.id());
        for (spec, interface) in
            [("xdp:nic", "nic"), ("vxlan:192.0.2.2,vni=7", "vx"), (&netns, "ns"), ("tap:tap0", ""), ("nat", "")]
        {
            add(spec);
            operator.command(&["wait", "other"]);
            match spec {
                "nat" => {}
                "tap:tap0" => sh("ip address add 10.0.2.2/24 dev tap0; ip link set tap0 up"),
                _ => self.sh(&format!("ip link set {interface} up; ip route replace 10.0.2.0/24 dev {interface}")),
            }
            verified += ping(&mut guest, spec, random);
            operator.remove_port("other");
        }
        mirror.receive(PATIENCE).expect("the mirror has copies");
        let socket = operator.switch.socket("other");
        add(&format!("stream:{}", socket.display()));
        verified += talk_to_stream(&mut guest, UnixStream::connect(&socket).expect("it listens"), random);
        ["other", "mirror", "staged"].into_iter().for_each(|port| operator.remove_port(port));

        operator.command(&["port", "add", &format!("shared:{},size=1M", socket.display())]);
        let mut member = UnixStream::connect(&socket).expect("it listens");
        member.set_read_timeout(Some(PATIENCE)).and_then(|()| member.read_exact(&mut [0; 32])).expect("it is greeted");
        operator.remove_port("other");
        verified + use_vsock(operator, random)
    }
}

fn random_bytes(len: usize, random: &mut Rng) -> Vec<u8> {
    std::iter::repeat_with(|| random.u8(..)).take(len).collect()
}

fn arp(operation: u8, from: Mac, to: Mac) -> Vec<u8> {
    [&to[..], &from, &[8, 6, 0, 1, 8, 0, 6, 4, 0, operation], &from, &GUEST, &to, &[10, 0, 2, 2]].concat()
}

/// Pings 10.0.2.2 through a link that loses and repeats frames.
fn ping(guest: &mut Guest, what: &str, random: &mut Rng) -> u64 {
    const WANTED: u64 = 10;
    let payload = random_bytes(random.usize(20..1300), random);
    let (id, mut peer, mut answers) = (random.u16(..), None, 0);
    eventually(&format!("{what} answers"), || {
        let mut request = arp(1, guest.mac, [0xff; 6]);
        if let Some(peer) = peer {
            request.clear();
            let builder = PacketBuilder::ethernet2(guest.mac, peer).ipv4(GUEST, [10, 0, 2, 2], 64);
            builder.icmpv4_echo_request(id, 0).write(&mut request, &payload).expect("it fits");
        }
        guest.send(&request).expect("the ring is sound");
        while let Ok(frame) = guest.receive(Duration::from_millis(3)) {
            let source = *frame.bytes[6..].first_chunk().expect("it has a header");
            match SlicedPacket::from_ethernet(&frame.bytes).expect("it is well formed").transport {
                Some(TransportSlice::Icmpv4(reply)) if reply.bytes5to8()[..2] == id.to_be_bytes() => {
                    assert!(reply.payload() == payload, "{what} has damaged a frame");
                    answers += 1;
                }
                None if frame.bytes[12..14] == [8, 6] => {
                    peer = Some(source);
                    guest.send(&arp(2, guest.mac, source)).expect("the ring is sound");
                }
                _ => {}
            }
        }
        answers >= WANTED
    });
    answers
}

fn talk_to_stream(guest: &mut Guest, mut stream: UnixStream, random: &mut Rng) -> u64 {
    const PEER: Mac = [2, 0, 0, 0, 0, 9];
    let frame = [&arp(1, PEER, guest.mac)[..], &random_bytes(random.usize(20..1300), random)].concat();
    eventually("a stream's frame arrives", || {
        stream.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat()).expect("it is connected");
        std::iter::from_fn(|| guest.receive(Duration::from_millis(3)).ok()).any(|it| it.bytes == frame)
    });
    1
}

fn use_vsock(operator: &SoakOperator, random: &mut Rng) -> u64 {
    let [mut a, mut b] = [15, 16].map(|host| {
        let (socket, address) = (operator.switch.socket(&format!("vsock{host}")), Ipv4Addr::new(10, 0, 2, host));
        let keys = format!("cid={address},lanes=on,rdma=on,network=kinds");
        operator.command(&["port", "add", &format!("vsock:{},{keys}", socket.display())]);
        TestAgent::connect(&socket, address, random.bool())
    });
    let bytes = random_bytes(600_000, random);
    let [from, to] = a.open_lane_to(&mut b);
    let (mut sent, mut received, mut arrived) = (0, 0, vec![0; bytes.len()]);
    eventually("a lane's bytes arrive", || {
        sent += a.send(&from, &bytes[sent..]);
        received += b.receive(&to, &mut arrived[received..]);
        received == bytes.len()
    });
    let [ours, theirs] = [&mut a, &mut b].map(|agent| TestQueuePair::new(agent, 1, bytes.len()));
    ours.connect(&mut a, b.vsock.cid).and(theirs.connect(&mut b, a.vsock.cid)).expect("they are siblings");
    ours.region.write(0, &bytes);
    ours.post(&mut a, opcode::WRITE, 0, bytes.len() as u32);
    assert_eq!(eventually_some("a write completes", || ours.poll()), status::SUCCESS);
    assert!(arrived == bytes && theirs.region.to_vec().starts_with(&bytes), "a lane or RDMA has damaged bytes");
    // They go with their lanes and pairs in use.
    ours.post(&mut a, opcode::READ, 0, bytes.len() as u32);
    ["vsock15", "vsock16"].into_iter().for_each(|port| operator.remove_port(port));
    2
}
