//! What frames cost the switch, in this process.

use std::thread;
use std::time::Duration;

use vuswitch_benches::in_process::{InProcessGuest, InProcessNetwork, address};
use vuswitch_benches::load::{OneWayLoad, ethernet, for_about, submit};
use vuswitch_benches::offloads::{FRAME_LEN, LargeFrames, PlainCopy};
use vuswitch_benches::{SWITCH_CPU, Xorshift, median, paired, pin_to};
use vuswitch_core::{BATCH, MacAddr, PolledWorker, Tick};
use vuswitch_guest_driver::GuestConfig;

pub fn large_frames() {
    const FRAMES: u64 = 4000;
    pin_to(SWITCH_CPU);
    let gigabits = |time: Duration| (FRAMES * FRAME_LEN as u64 * 8) as f64 / time.as_nanos() as f64;
    let mut plain = PlainCopy::default();
    for (how, receiver_takes_them) in [("whole", true), ("segmented", false)] {
        let mut large = LargeFrames::new(receiver_takes_them);
        let it = paired(21, || gigabits(large.time(FRAMES)), || gigabits(plain.time(FRAMES)));
        println!("  {how}: {:.0} Gbit/s, {:.2} x memcpy ({:.0} Gbit/s)", it.ours, it.ratio, it.baseline);
    }
}

/// Returns a measurement of the nanoseconds for a frame between two random ones of `count` addresses.
fn frames_among(count: u32) -> impl FnMut() -> f64 {
    const BATCHES: usize = 10_000;
    let mut network = InProcessNetwork::new(1);
    let mut random = Xorshift(1);
    let each = count / 2;
    let mut guests = network.pair([&GuestConfig::default(); 2], 0);
    for (owner, guest) in (0..).zip(&mut guests) {
        for number in 0..each {
            network.introduce(guest, address(owner, number));
        }
    }
    move || {
        let [from, to] = &mut guests;
        let one = |_| {
            for _ in 0..BATCH {
                submit(&mut from.tx, &ethernet(address(1, random.below(each)), address(0, random.below(each))), 64);
            }
            let time = network.run_until_sent(&mut from.tx);
            assert_eq!(to.empty(), BATCH);
            time
        };
        (0..BATCHES).map(one).sum::<Duration>().as_nanos() as f64 / (BATCHES * BATCH) as f64
    }
}

pub fn many_addresses() {
    pin_to(SWITCH_CPU);
    // With 2 addresses a whole batch shares one lookup. With 100, each frame has its own.
    for few in [2, 100] {
        let it = paired(21, frames_among(100_000), frames_among(few));
        let ours = it.ours;
        let ratio = it.ratio;
        let baseline = it.baseline;
        println!("  a 64 B frame: {ours:.1} ns with 100,000 addresses, {ratio:.2} x the {baseline:.1} ns with {few}");
    }
}

pub fn broadcast() {
    const FRAMES: usize = 8;
    pin_to(SWITCH_CPU);
    let mut config = GuestConfig::default().sending(64);
    config.rx.size = FRAMES as u16;
    config.rx.buffer_len = 128;
    config.tx.size = FRAMES as u16;
    vuswitch_benches::daemon::raise_descriptor_limit();
    for ports in [10, 100, 1000] {
        let mut network = InProcessNetwork::new(1);
        let mut sender = network.join(&config, 0);
        let mut receivers: Vec<_> = (0..ports).map(|_| network.join(&config, 0)).collect();
        let one = |_| {
            for _ in 0..FRAMES {
                submit(&mut sender.tx, &ethernet(MacAddr::BROADCAST.0, sender.mac), 64);
            }
            let time = network.run_until_sent(&mut sender.tx);
            assert!(receivers.iter_mut().all(|receiver| receiver.empty() == FRAMES));
            time.as_nanos() as f64 / (FRAMES * ports) as f64
        };
        println!("  to {ports} ports: {:.1} ns for each frame and port", median((0..501).map(one).collect()));
    }
}

/// Each core runs a worker and the two guests that it serves.
pub fn two_workers() {
    let mut network = InProcessNetwork::new(2);
    let pairs = [0, 1].map(|worker| network.pair([&GuestConfig::default(); 2], worker));
    let lanes = pairs.map(|guests| (OneWayLoad::new(guests[0].mac, guests[1].mac, 64), guests));
    let lanes = std::cell::RefCell::new(lanes);
    let run = |cpu, worker: &PolledWorker, (stream, [from, to]): &mut (OneWayLoad, [InProcessGuest; 2])| {
        pin_to(cpu);
        let before = stream.arrived;
        let seconds = for_about(Duration::from_millis(80), || {
            stream.pump(&mut from.tx, &mut to.rx);
            worker.step(Tick::now());
        });
        (stream.arrived - before) as f64 / seconds / 1e6
    };
    let total = |count: usize| {
        let mut lanes = lanes.borrow_mut();
        thread::scope(|scope| {
            let work = network.workers.iter().zip(lanes.iter_mut()).enumerate().take(count);
            let threads: Vec<_> =
                work.map(|(cpu, (worker, lane))| scope.spawn(move || run(cpu, worker, lane))).collect();
            threads.into_iter().map(|thread| thread.join().expect("the worker ran")).sum()
        })
    };
    let it = paired(15, || total(2), || total(1));
    println!("  two workers: {:.1} Mpps, {:.2} x one ({:.1} Mpps)", it.ours, it.ratio, it.baseline);
}
