//! A switch of the first release with every kind of port, each with a guest or a peer that is busy.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use vuswitch_guest_driver::{Guest, GuestConfig, feature, traffic};
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{PATIENCE, Rig, TestSwitch, binary, eventually, eventually_some};

use crate::host::{OUTSIDE, RawSocket, add_nic, isolate};
use crate::support::*;

const PORTS: [&str; 20] = [
    "a,mtu=1500,priority=high",
    "b,socket=connect",
    "copy,strategy=copy,network=mixed,vlan=10",
    "remap,strategy=remap,network=mixed,vlan=10,swap-from=512",
    "child,strategy=s2h,network=setters",
    "external,strategy=s2h,setter=external,network=setters",
    "tenant1,strategy=s2h,tenant=acme,network=acme",
    "tenant2,strategy=s2h,tenant=acme,network=acme",
    "wire1,peer=wire2",
    "wire2",
    "eager,strategy=copy,network=backlog",
    "starved,strategy=copy,network=backlog",
    "tap:tap0,network=tap",
    "to-tap,network=tap",
    "xdp:nic,network=xdp",
    "to-xdp,network=xdp",
    "stream:stream,network=stream",
    "to-stream,network=stream",
    "nat,network=nat,forward=2222:22",
    "to-nat,network=nat",
];
/// Between two rounds of a conversation, so that all of them together leave the switch some time.
const PAUSE: Duration = Duration::from_millis(5);

/// A thread that exchanges frames, and fails if one is lost or changed.
struct TrafficThread {
    name: &'static str,
    rounds: Arc<AtomicU64>,
    thread: BackgroundThread<()>,
}

impl TrafficThread {
    /// `work` is given a function to call after each round, which says whether to go on.
    fn start(name: &'static str, work: impl FnOnce(&dyn Fn() -> bool) + Send + 'static) -> Self {
        let rounds = Arc::new(AtomicU64::new(0));
        let counter = rounds.clone();
        let thread = BackgroundThread::start(move |go_on| {
            work(&|| {
                counter.fetch_add(1, Relaxed);
                sleep(PAUSE);
                go_on()
            });
        });
        Self { name, rounds, thread }
    }

    fn repeating(name: &'static str, mut round: impl FnMut() + Send + 'static) -> Self {
        Self::start(name, move |go_on| {
            while go_on() {
                round();
            }
        })
    }

    fn between(name: &'static str, guests: [Guest; 2]) -> Self {
        let [mut a, mut b] = introduced(guests);
        Self::start(name, move |go_on| {
            let mut frames = 0;
            // Only a round in which frames arrived counts.
            let go_on =
                |report: &traffic::TrafficReport| std::mem::replace(&mut frames, report.frames) == frames || go_on();
            assert_flawless(traffic::exchange_while(&mut a, &mut b, 700, go_on).expect("the rings are sound"));
        })
    }
}

pub struct ReleasedSwitch {
    conversations: Vec<TrafficThread>,
    /// Sends to a guest that has no buffers, and returns how many frames.
    eager: BackgroundThread<(Guest, u64)>,
    starved: Guest,
    _setter: ChildConsole,
    pub switch: TestSwitch,
}

impl ReleasedSwitch {
    /// Moves this thread into a network namespace of its own.
    pub fn new(rig: &Rig) -> Self {
        isolate();
        add_nic(1);
        let mut switch = rig.unstarted_switch(&PORTS);
        switch.flags(&["--workers", "2", "--metrics", "127.0.0.1:9464"]).start();

        let mut command = Command::new(binary());
        command.arg("setter").arg("--switch").arg(switch.socket("external")).arg("--socket").arg(switch.socket("vm"));
        command.stderr(File::create(switch.folder().join("setter.log")).unwrap());
        let setter = ChildConsole::spawn(&mut command, UnixUser::current());
        let external = eventually_some("the setter listens", || UnixStream::connect(switch.socket("vm")).ok());
        let vmm = UnixListener::bind(switch.socket("b")).unwrap();
        let over = |port, socket, config| {
            let guest = Guest::over(socket, small(config)).unwrap();
            switch.wait_for_state(port, "up");
            guest
        };
        let guest = |port, config| over(port, dial(&switch, port), config);

        let with_event_index = split().with(feature::EVENT_IDX);
        let conversations = vec![
            TrafficThread::between("a and b", [guest("a", packed()), over("b", vmm.accept().unwrap().0, split())]),
            TrafficThread::between("copy and remap", [guest("copy", with_event_index), guest("remap", packed())]),
            TrafficThread::between("setters", [guest("child", split()), over("external", external, packed())]),
            TrafficThread::between("a tenant", [guest("tenant1", split()), guest("tenant2", packed())]),
            TrafficThread::between("a wire", [guest("wire1", split()), guest("wire2", split())]),
            over_cable("tap0", guest("to-tap", split())),
            over_cable("far", guest("to-xdp", split())),
            over_stream(&switch, guest("to-stream", split())),
            with_gateway(guest("to-nat", split())),
        ];
        let starved = guest("starved", GuestConfig { refill: false, ..split() });
        let (mut eager, to) = (guest("eager", split()), starved.mac);
        let eager = BackgroundThread::start(move |go_on| {
            let mut sent = 0;
            while go_on() {
                eager.say(to, 60);
                sent += 1;
                sleep(PAUSE);
            }
            (eager, sent)
        });
        let scene = Self { conversations, eager, starved, _setter: setter, switch };
        scene.expect_progress();
        scene.switch.wait_for_port("starved", "has a backlog", |port| port.backlog_frames > 0);
        scene
    }

    #[track_caller]
    pub fn expect_progress(&self) {
        let goals: Vec<_> = self.conversations.iter().map(|it| it.rounds.load(Relaxed) + 10).collect();
        for (TrafficThread { name, rounds, .. }, goal) in self.conversations.iter().zip(goals) {
            eventually(&format!("frames go on crossing {name}"), || rounds.load(Relaxed) > goal);
        }
    }

    /// No conversation may have lost a frame, and each frame for the starved guest must arrive or be counted.
    pub fn finish(mut self) {
        let (_eager, sent) = self.eager.stop();
        self.starved.rx().post(4);
        let row = self.switch.wait_for_port("starved", "accounts for every frame", |port| {
            port.backlog_frames == 0 && port.tx_frames + port.all_dropped() >= sent
        });
        assert_eq!(row.tx_frames + row.all_dropped(), sent);
        self.conversations.into_iter().for_each(|conversation| conversation.thread.stop());
    }
}

fn small(mut config: GuestConfig) -> GuestConfig {
    (config.rx.size, config.tx.size) = (8, 8);
    config
}

fn over_cable(interface: &'static str, mut guest: Guest) -> TrafficThread {
    let cable = RawSocket::on(interface);
    TrafficThread::repeating(interface, move || cable.converse(&mut guest, &[60, 700]))
}

fn over_stream(switch: &TestSwitch, mut guest: Guest) -> TrafficThread {
    let mut peer = dial(switch, "stream");
    peer.set_read_timeout(Some(PATIENCE)).unwrap();
    let framed = |frame: &[u8]| [&(frame.len() as u32).to_be_bytes(), frame].concat();
    TrafficThread::repeating("the stream", move || {
        let inbound = frame(guest.mac, OUTSIDE, 700);
        peer.write_all(&framed(&inbound)).unwrap();
        guest.expect(&inbound);
        let outbound = framed(&guest.say(OUTSIDE, 700));
        let mut got = vec![0; outbound.len()];
        peer.read_exact(&mut got).unwrap();
        assert_same(&got, &outbound);
    })
}

/// Asks for the router's address again and again.
fn with_gateway(mut guest: Guest) -> TrafficThread {
    const ARP: [u8; 9] = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0];
    let mac = guest.mac;
    let request = [&BROADCAST[..], &mac, &ARP, &[1], &mac, &[10, 0, 2, 15], &[0; 6], &[10, 0, 2, 2], &[0; 18]].concat();
    TrafficThread::repeating("the NAT", move || {
        guest.send(&request).unwrap();
        // Router advertisements come in between, and a request may be lost while one gateway makes way for another.
        let asked = std::time::Instant::now();
        while !guest.receive(20 * PAUSE).is_ok_and(|frame| frame.bytes[12..22] == [&ARP[..], &[2]].concat()) {
            assert!(asked.elapsed() < PATIENCE, "the gateway does not answer");
            guest.send(&request).unwrap();
        }
    })
}
