//! Sleeping, waking and interrupts.

use std::time::{Duration, Instant};

use vuswitch_guest_driver::feature::{EVENT_IDX, LOG_ALL};
use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, eventually, tests};

use crate::migration::start_logging;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![
        no_frame_or_interrupt_is_lost_around_sleep_in_io_uring,
        no_frame_or_interrupt_is_lost_around_sleep_in_epoll,
        a_guest_that_wants_no_interrupts_gets_none,
        an_interrupt_comes_at_the_event_index,
        no_held_interrupt_is_lost_in_a_pause_a_migration_or_an_upgrade,
    ];
    [both, tests![poll_keeps_a_worker_awake_also_after_an_upgrade, poll_refuses_what_is_no_time]].concat()
}

fn no_frame_or_interrupt_is_lost_around_sleep_in_io_uring(rig: &Rig, config: GuestConfig) {
    send_at_random_gaps(&rig.switch(&["a", "b"]), &config);
}

fn no_frame_or_interrupt_is_lost_around_sleep_in_epoll(rig: &Rig, config: GuestConfig) {
    let mut switch = rig.unstarted_switch(&["a", "b"]);
    switch.env("VUSWITCH_IO_URING", "off").start();
    send_at_random_gaps(&switch, &config);
}

/// Both guests wait on their call eventfds, so a lost kick or interrupt is a timeout.
fn send_at_random_gaps(switch: &TestSwitch, config: &GuestConfig) {
    let mut random = SplitMix(3);
    for features in [0, EVENT_IDX] {
        let [mut a, mut b] = ["a", "b"].map(|port| join(switch, port, config.clone().with(features)));
        for round in 0..1500 {
            // From nothing to 2 ms, as often short as long, to straddle any polling time.
            let longest = 1000 << random.below(12);
            let until = Instant::now() + Duration::from_nanos(random.below(longest));
            while Instant::now() < until {
                std::hint::spin_loop();
            }
            if round % 500 == 0 {
                eventually("the switch sleeps", || switch.is_asleep());
            }
            if random.below(4) == 0 {
                std::mem::swap(&mut a, &mut b);
            }
            a.tell(&mut b, 60);
            a.wait_until_sent().unwrap();
        }
    }
}

/// Sends a frame that `to` finds by polling, and counts the interrupts that it got meanwhile.
fn interrupts_for_a_frame(switch: &TestSwitch, from: &mut Guest, to: &mut Guest) -> u64 {
    from.say(to.mac, 60);
    eventually("the frame arrives", || to.try_receive().unwrap().is_some());
    eventually("the switch sleeps", || switch.is_asleep());
    to.take_interrupts(&[0], Duration::ZERO).unwrap()
}

fn a_guest_that_wants_no_interrupts_gets_none(rig: &Rig, config: GuestConfig) {
    let (switch, [mut a, mut b]) = strangers(rig, [split(), config]);
    // A device may interrupt once as it starts.
    interrupts_for_a_frame(&switch, &mut a, &mut b);
    for _ in 0..5 {
        assert_eq!(interrupts_for_a_frame(&switch, &mut a, &mut b), 0);
    }
    assert!(b.rx().ring.enable_interrupts());
    a.say(b.mac, 60);
    assert_eq!(b.take_interrupts(&[0], PATIENCE).unwrap(), 1);
}

pub fn an_interrupt_comes_at_the_event_index(rig: &Rig, mut config: GuestConfig) {
    config.rx.size = 8;
    let (switch, [mut a, mut b]) = strangers(rig, [split(), config.with(EVENT_IDX)]);
    interrupts_for_a_frame(&switch, &mut a, &mut b);
    // Enough rounds that the index lies beyond the ring's end in some.
    for _ in 0..4 {
        b.rx().ring.interrupt_after(4);
        for _ in 0..4 {
            assert_eq!(interrupts_for_a_frame(&switch, &mut a, &mut b), 0);
        }
        let early = interrupts_for_a_frame(&switch, &mut a, &mut b);
        assert_eq!(if early == 0 { b.take_interrupts(&[0], PATIENCE).unwrap() } else { early }, 1);
    }
}

/// Neighbours keep the worker busy, and the second frame of each pair comes just after the first one's interrupt.
fn no_held_interrupt_is_lost_in_a_pause_a_migration_or_an_upgrade(rig: &Rig, config: GuestConfig) {
    let receiver = config.with(EVENT_IDX | LOG_ALL);
    let (switch, [mut a, mut b, c, d]) = network(rig, [split(), receiver, split(), split()]);
    let neighbours = talk(c, d);
    let mut log = None;
    for round in 1..=60 {
        a.tell(&mut b, 60);
        b.take_interrupts(&[0], Duration::ZERO).unwrap();
        assert!(b.rx().ring.enable_interrupts());
        let second = a.say(b.mac, 60);
        match round {
            _ if round % 30 == 0 => drop(switch.succeed(&["upgrade"])),
            _ if round % 10 == 3 => log = Some(start_logging(&mut b)),
            _ if round % 10 == 5 => b.set_log(None).unwrap(),
            _ if round % 10 == 7 => {
                b.send_memory_table().unwrap();
                b.connection.sync().unwrap();
            }
            _ => {}
        }
        assert_ne!(b.take_interrupts(&[0], PATIENCE).unwrap(), 0, "round {round}");
        b.expect(&second);
    }
    drop(log);
    assert_flawless(neighbours.stop());
}

fn poll_keeps_a_worker_awake_also_after_an_upgrade(rig: &Rig) {
    for time in ["always", "60s"] {
        let mut switch = rig.unstarted_switch(&["a", "b"]);
        switch.flags(&["--poll", time]).start();
        let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
        for _ in 0..2 {
            converse(&mut a, &mut b);
            // Far longer than a worker would poll by itself.
            std::thread::sleep(Duration::from_millis(50));
            let workers: Vec<serde_json::Value> = switch.json("workers");
            let modes: Vec<_> = workers[0]["queues"].as_array().unwrap().iter().map(|queue| &queue["mode"]).collect();
            assert_eq!(modes.iter().filter(|&&mode| mode == "polling").count(), 2, "{time}: {modes:?}");
            switch.succeed(&["upgrade"]);
        }
        drop((a, b));
        eventually("the switch sleeps", || switch.is_asleep());
    }
}

fn poll_refuses_what_is_no_time(rig: &Rig) {
    let switch = rig.unstarted_switch(&[]);
    for time in ["50", "61s", "soon"] {
        assert!(switch.refuse(&["run", "--poll", time]).contains("such as 200us, or always"), "{time}");
    }
}
