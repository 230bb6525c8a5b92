//! Lanes and RDMA, with this thread as the guests. It takes root, for a network namespace.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use vuswitch_benches::load::for_about;
use vuswitch_benches::namespaces::{BenchNamespace, aside, compare};
use vuswitch_benches::{SWITCH_CPU, daemon, pin_to};
use vuswitch_guest_abi::verbs::{opcode, status};
use vuswitch_suite::TestSwitch;
use vuswitch_suite::vsock::{TestAgent, TestQueuePair};

const CHUNK: usize = 64 << 10;
const SLICE: Duration = Duration::from_millis(500);

fn two_agents(switch: &TestSwitch) -> [TestAgent; 2] {
    [15, 16].map(|host| {
        let (socket, address) = (switch.socket(&format!("v{host}")), Ipv4Addr::new(10, 0, 2, host));
        switch.succeed(&["port", "add", &format!("vsock:{},cid={address},lanes=on,rdma=on", socket.display())]);
        TestAgent::connect(&socket, address, false)
    })
}

/// `step` says how many bytes have arrived.
fn gigabits(mut step: impl FnMut() -> usize) -> f64 {
    let mut bytes = 0;
    let seconds = for_about(SLICE, || bytes += step());
    bytes as f64 * 8e-9 / seconds
}

/// Each contender has both cores.
pub fn lanes() {
    aside(|| {
        let _host = BenchNamespace::create();
        let switch = daemon::start("copy", &["nat,allow-host=all".to_owned()]);
        let listener = TcpListener::bind("127.0.0.1:0").expect("loopback is up");
        let address = listener.local_addr().expect("it is bound");
        let [mut a, mut b] = two_agents(&switch);
        let [from, to] = a.open_lane_to(&mut b);
        let outward =
            a.open_lane(SocketAddrV4::new([10, 0, 2, 2].into(), address.port())).expect("the gateway connects");
        let at_host = listener.accept().expect("the lane has come").0;
        at_host.set_nonblocking(true).expect("it is a socket");
        let state = RefCell::new((a, b, vec![1; CHUNK], vec![0; CHUNK]));

        let to_sibling = || {
            let (a, b, sent, received) = &mut *state.borrow_mut();
            gigabits(|| {
                a.send(&from, sent);
                b.receive(&to, received)
            })
        };
        let to_host = || {
            let (a, _, sent, received) = &mut *state.borrow_mut();
            gigabits(|| {
                a.send(&outward, sent);
                (&at_host).read(received).unwrap_or(0)
            })
        };
        let native = || {
            let mut sender = TcpStream::connect(address).expect("the listener is there");
            let mut receiver = listener.accept().expect("it has connected").0;
            thread::spawn(move || {
                pin_to(SWITCH_CPU);
                while sender.write_all(&[1; CHUNK]).is_ok() {}
            });
            let (.., received) = &mut *state.borrow_mut();
            gigabits(|| receiver.read(received).expect("the sender goes on"))
        };
        compare("in Gbit/s", &[("lane to a sibling", &to_sibling), ("loopback TCP", &native)]);
        compare("in Gbit/s", &[("lane to the host", &to_host), ("loopback TCP", &native)]);
    });
}

pub fn rdma() {
    let switch = daemon::start("copy", &[]);
    let [mut a, mut b] = two_agents(&switch);
    for (number, len) in [(1, CHUNK), (2, 16 << 20)] {
        let [ours, theirs] = [&mut a, &mut b].map(|agent| TestQueuePair::new(agent, number, len));
        ours.connect(&mut a, b.vsock.cid).and(theirs.connect(&mut b, a.vsock.cid)).expect("they are siblings");
        ours.region.fill(1);
        let offsets = || (0..len).step_by(CHUNK).cycle();
        let agent = RefCell::new(&mut a);
        let engine = |code| {
            let mut offsets = offsets();
            let mut post =
                || ours.post(&mut agent.borrow_mut(), code, offsets.next().unwrap_or(0) as u64, CHUNK as u32);
            (0..TestQueuePair::DEPTH).for_each(|_| post());
            let rate = gigabits(|| {
                let Some(outcome) = ours.poll() else { return 0 };
                assert_eq!(outcome, status::SUCCESS);
                post();
                CHUNK
            });
            std::iter::repeat_with(|| ours.poll()).flatten().take(TestQueuePair::DEPTH as usize).for_each(drop);
            rate
        };
        let memcpy = || {
            let mut offsets = offsets();
            gigabits(|| {
                let offset = offsets.next().unwrap_or(0);
                let [from, to] = [&ours, &theirs].map(|pair| pair.region.part(offset, CHUNK).host_address());
                // SAFETY: both are mapped for `CHUNK` bytes, in two guests, and the engine is idle.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, std::hint::black_box(to as *mut u8), CHUNK) };
                CHUNK
            })
        };
        for (name, code) in [("write", opcode::WRITE), ("read", opcode::READ)] {
            let title = format!("64 KiB at a time, over {} KiB, in Gbit/s", len >> 10);
            compare(&title, &[(name, &|| engine(code)), ("memcpy", &memcpy)]);
        }
    }
}
