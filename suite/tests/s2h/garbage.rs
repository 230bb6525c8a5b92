//! A real switch under a mock setter that turns hostile, and the other way round.

use std::os::unix::net::UnixListener;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use serde_json::{Value, json};
use vuswitch::Setter;
use vuswitch_guest_driver::Guest;
use vuswitch_strategy_s2h::channel::{Channel, RingId, SIZE};
use vuswitch_strategy_s2h::protocol::send;
use vuswitch_suite::{PATIENCE, eventually};

use crate::mocks::{MockSetter, MockSwitch};
use crate::support::*;
use crate::switch;

fn ring(channel: &Channel, way: RingId) {
    rustix::io::write(channel.frames_eventfd(way), &1u64.to_ne_bytes()).unwrap();
}

/// Each spoils the ring that the mock writes, or the one that it reads.
const SPOILERS: [fn(&Channel, RingId, RingId); 4] = [
    |channel, written, _| channel.ring(written).producer.position.store(1 << 20, SeqCst),
    |channel, written, _| {
        channel.ring(written).descriptors[0].store(u64::MAX, SeqCst);
        channel.ring(written).producer.position.store(1, SeqCst);
    },
    |channel, _, read| channel.ring(read).consumer.position.store(1 << 20, SeqCst),
    |channel, _, _| {
        let mut random = SplitMix(7);
        let noise: Vec<_> = (0..SIZE / 8).flat_map(|_| random.word().to_le_bytes()).collect();
        rustix::io::pwrite(channel.descriptors()[0], &noise, 0).unwrap();
    },
];

#[test]
fn garbage_from_a_setter_stops_its_own_port_and_no_other() {
    let switch = switch(&["a,setter=external", "x", "y"]);
    let [mut x, mut y] = ["x", "y"].map(|port| join(&switch, port, split()));
    for (earlier, spoil) in SPOILERS.into_iter().enumerate() {
        let mut setter = MockSetter::attach(&switch, "a");
        setter.say(&json!({ "type": "presence", "presence": "receiving" }));
        setter.say(&json!({ "type": "sync", "mtu": null }));
        assert_eq!(setter.reader.receive::<Value>(Some(Instant::now() + PATIENCE)).unwrap()["type"], "synced");
        assert!(rustix::fs::ftruncate(setter.channel.descriptors()[0], 0).is_err());
        spoil(&setter.channel, RingId::ToSwitch, RingId::ToSetter);
        ring(&setter.channel, RingId::ToSwitch);
        y.expect(&x.say(BROADCAST, 60));
        eventually("the port stops", || switch.log_lines(&["port a: stopped:", "switch and setter"]).len() > earlier);
        converse(&mut x, &mut y);
        drop(setter);
        switch.wait_for_state("a", "waiting");
    }
}

#[test]
fn a_setters_words_stay_plain_text_and_cannot_fill_the_log() {
    let switch = switch(&["a,setter=external"]);
    let mut setter = MockSetter::attach(&switch, "a");
    for _ in 0..10 {
        (0..50).for_each(|_| setter.say(&json!({ "type": "log", "is_warning": false, "text": "x\nforged\u{1b}[2J" })));
        setter.say(&json!({ "type": "sync", "mtu": null }));
        setter.reader.receive::<Value>(Some(Instant::now() + PATIENCE)).unwrap();
    }
    setter.say(&json!({ "type": "nonsense" }));
    switch.wait_for_log(&["port a:", "garbled"]);
    let lines = switch.log_lines(&["forged"]);
    assert!((1..100).contains(&lines.len()) && lines.iter().all(|line| line.contains("port a: x?forged?[2J")));
}

#[test]
fn a_setter_of_another_version_is_told_apart() {
    let switch = switch(&["a,setter=external"]);
    let socket = dial(&switch, "a");
    send(&socket, &json!({ "version": 2 }), &[]).unwrap();
    switch.wait_for_log(&["port a:", "version 2"]);
}

#[test]
fn a_setter_leaves_a_switch_that_writes_garbage_and_keeps_its_guest() {
    let switch = switch(&["b"]);
    let listener = UnixListener::bind(switch.socket("a")).unwrap();
    let (_setter, connection) = Setter::start(switch.socket("a")).unwrap();
    let guest = std::thread::spawn(|| Guest::over(connection, split()).unwrap());
    let (mut starting, mut guest) = (Some(guest), None);
    for spoil in SPOILERS {
        let mut mock = MockSwitch::welcome(listener.accept().unwrap().0);
        eventually("the guest starts", || mock.answer() && starting.as_ref().is_none_or(|it| it.is_finished()));
        let guest: &mut Guest = guest.get_or_insert_with(|| starting.take().unwrap().join().unwrap());
        mock.expect_a_frame_from(guest);

        spoil(&mock.channel, RingId::ToSetter, RingId::ToSwitch);
        ring(&mock.channel, RingId::ToSetter);
        guest.say(BROADCAST, 60);
        eventually("the setter hangs up", || !mock.answer());
    }
    drop(listener);
    let spec = format!("{},setter=external", switch.socket("a").display());
    assert!(switch.command(&["port", "add", &spec]).status.success());
    let (mut a, mut b) = (guest.unwrap(), join(&switch, "b", split()));
    a.reach(&mut b);
    b.reach(&mut a);
}
