//! Guests that race the switch, or try to wear it out.

use std::time::Duration;

use rustix::process::kill_process_group;
use vuswitch_guest_driver::feature::INDIRECT_DESC;
use vuswitch_guest_driver::protocol::{halves, message, message_flag, request, words};
use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{DriverDescriptor, DriverHeader, DriverRegion, DriverTx, FrontEndSocket, GuestConfig};
use vuswitch_suite::{Rig, Signal, TestCase, tests};

use crate::offloads::offloading;
use crate::packets::{IpAddresses, TestPacket};
use crate::scene::ContainmentSetup;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![
        rings_that_overlap_harm_nobody,
        rings_rewritten_under_the_switch_harm_nobody,
        a_frame_rewritten_under_the_switch_arrives_as_it_was_checked,
        the_longest_chains_cannot_starve_another_port,
    ];
    let single = tests![
        a_storm_of_kicks_harms_nobody,
        a_storm_of_messages_harms_nobody,
        a_front_end_that_reads_no_replies_harms_nobody,
        a_storm_of_faults_and_connections_cannot_fill_the_log,
    ];
    [both, single].concat()
}

fn rings_that_overlap_harm_nobody(rig: &Rig, config: GuestConfig) {
    let mut scene = ContainmentSetup::new(rig, config);
    // Areas 0 to 2 are the receive ring's descriptor, device and driver areas; 3 to 5, the other's.
    for choice in [[3, 3, 3], [3, 5, 5], [3, 3, 5], [0, 1, 2], [3, 1, 5], [3, 0, 4]] {
        let ContainmentSetup { hostile, peer, .. } = &mut scene;
        hostile.stop_ring(1).unwrap();
        let rings = [&hostile.pairs[0].rx.ring, &hostile.pairs[0].tx.ring];
        let areas = rings.map(|ring| [ring.descriptor_area(), ring.device_area(), ring.driver_area()]);
        let addresses = choice.map(|area| areas.as_flattened()[area].host_address());
        let body = [halves(1, 0), words(&addresses), words(&[0])].concat();
        let _ = hostile.connection.tell(request::SET_VRING_ADDR, &body, &[]).and_then(|()| hostile.launch_ring(1));
        for _ in 0..20 {
            hostile.say(peer.mac, 60);
            hostile.tx().ring.kick();
            peer.say(hostile.mac, 60);
        }
        scene.expect_progress();
        scene.recover_by_reconnection();
    }
    scene.finish();
}

fn rings_rewritten_under_the_switch_harm_nobody(rig: &Rig, config: GuestConfig) {
    let mut config = config.with(INDIRECT_DESC);
    for queue in [&mut config.rx, &mut config.tx] {
        (queue.size, queue.cuts, queue.indirect_from) = (16, vec![12, 30], Some(0));
    }
    let mut scene = ContainmentSetup::new(rig, config);
    let mut random = SplitMix(5);
    for _ in 0..40 {
        let ContainmentSetup { hostile, peer, .. } = &mut scene;
        let memory = hostile.regions[0].span();
        TrafficFlow::new(peer.mac, hostile.mac, 500).send(peer.tx(), 16).unwrap();
        TrafficFlow::new(hostile.mac, peer.mac, 500).send(hostile.tx(), 16).unwrap();
        for _ in 0..5000 {
            // Each ring area and each set of tables starts a page.
            let page = random.below(memory.size() as u64 / 4096) as usize;
            let at = page * 4096 + 2 * random.below(128) as usize;
            let old = memory.load16(at);
            memory.store16(at, old ^ 1 << random.below(16));
            std::hint::spin_loop();
            memory.store16(at, old);
        }
        peer.wait_until_sent().unwrap();
        hostile.reset().unwrap();
        peer.rx().discard().unwrap();
        peer.rx().refill();
    }
    scene.recover_by_reset();
    scene.finish();
}

/// The source address and the offload request flip between sound and forbidden values.
fn a_frame_rewritten_under_the_switch_arrives_as_it_was_checked(rig: &Rig, config: GuestConfig) {
    let mut scene = ContainmentSetup::new(rig, offloading(config));
    let ContainmentSetup { hostile, peer, .. } = &mut scene;
    let (header, bytes) = TestPacket::tcp(peer.mac, hostile.mac, IpAddresses::V4, 3000).large(1000);
    let region = DriverRegion::new(SPARE_ADDRESS, 4096).unwrap();
    hostile.plug(&region).unwrap();
    let buffer = region.span().part(0, 12 + bytes.len());
    buffer.write(0, &[&header.to_bytes()[..], &bytes].concat());
    let chain = [DriverDescriptor::of(&buffer, 0)];
    let scribbler = BackgroundThread::start(move |go_on| {
        // The segment size, checksum start, source address, IP header length and TCP header length.
        let fields = [(4, 0), (6, 0xfff0), (12 + 6, 0xffff), (12 + 14, 0x4f), (12 + 46, 0xf0)];
        while go_on() {
            for (at, forbidden) in fields.repeat(100) {
                let sound = buffer.load16(at);
                buffer.store16(at, forbidden);
                buffer.store16(at, sound);
            }
        }
    });
    for _ in 0..150 {
        (0..50).for_each(|_| hostile.tx().ring.add(&chain, DriverTx::FOREIGN));
        let marker = hostile.say(peer.mac, 60);
        for got in std::iter::repeat_with(|| peer.next_frame()).take_while(|got| got.bytes != marker) {
            assert_eq!((got.header, got.bytes[6] & 1), (DriverHeader::default(), 0));
            assert!(got.bytes.len() <= bytes.len());
        }
        hostile.wait_until_sent().unwrap();
    }
    scribbler.stop();
    scene.finish();
}

/// The order of arrival at a common receiver shows the turns, however loaded the machine is.
fn the_longest_chains_cannot_starve_another_port(rig: &Rig, config: GuestConfig) {
    const LONG: usize = 256;
    const SHORT: usize = 512;
    let (mut greedy, mut modest, mut roomy) = (config.with(INDIRECT_DESC), split(), split());
    (greedy.tx.size, modest.tx.size, roomy.rx.size) = (8192, 512, 4096);
    // As one tenant, they share a poll loop under s2h too. Between setters, the kernel gives the turns.
    let switch = rig.switch(&["a,tenant=t", "b,tenant=t", "c,tenant=t"]);
    let [mut a, mut b, mut c] = [("a", greedy), ("b", modest), ("c", roomy)].map(|(port, it)| join(&switch, port, it));
    let hello = c.say(BROADCAST, 60);
    a.expect(&hello);
    b.expect(&hello);

    let region = DriverRegion::new(SPARE_ADDRESS, 1 << 20).unwrap();
    a.plug(&region).unwrap();
    let long = frame(c.mac, a.mac, 8192 - 12);
    let mut memory = region.span();
    let (bytes, table) = (memory.take(2 * 8192), memory.take(8192 * DriverDescriptor::SIZE));
    let mut chain = Vec::new();
    for (index, &byte) in [0; 12].iter().chain(&long).enumerate() {
        bytes.write(2 * index, &[byte]);
        chain.push(DriverDescriptor::of(&bytes.part(2 * index, 1), 0));
    }
    let indirect = a.tx().ring.write_table(&table, 0, &chain);

    kill_process_group(switch.pid(), Signal::STOP).unwrap();
    (0..LONG).for_each(|_| a.tx().ring.add(&[indirect], DriverTx::FOREIGN));
    assert_eq!(TrafficFlow::new(b.mac, c.mac, 60).send(b.tx(), SHORT - 1).unwrap(), SHORT - 1);
    a.tx().ring.publish();
    kill_process_group(switch.pid(), Signal::CONT).unwrap();

    let arrivals: Vec<_> = (0..LONG + SHORT - 1).map(|_| c.next_frame().bytes == long).collect();
    assert_eq!(arrivals.iter().filter(|&&is_long| is_long).count(), LONG);
    let last_short = arrivals.iter().rposition(|&is_long| !is_long).unwrap();
    let ahead = arrivals[..last_short].iter().filter(|&&is_long| is_long).count();
    assert!(ahead < LONG / 2, "{ahead} chains of 8,192 descriptors went ahead of {SHORT} short frames");
}

fn a_storm_of_kicks_harms_nobody(rig: &Rig) {
    let mut scene = ContainmentSetup::new(rig, split());
    let kicks: Vec<_> = scene.hostile.vrings.iter().map(|vring| vring.kick.clone()).collect();
    let storm = BackgroundThread::start(move |go_on| {
        while go_on() {
            for kick in &kicks {
                rustix::io::write(kick, &1u64.to_ne_bytes()).unwrap();
                // The count may be gone by the time the switch reads it.
                let _ = rustix::io::read(kick, &mut [0; 8]);
            }
        }
    });
    (0..10).for_each(|_| scene.expect_progress());
    storm.stop();
    converse(&mut scene.hostile, &mut scene.peer);
    scene.finish();
}

fn a_storm_of_messages_harms_nobody(rig: &Rig) {
    let mut scene = ContainmentSetup::new(rig, split());
    let connection = FrontEndSocket::new(scene.hostile.connection.stream().try_clone().unwrap()).unwrap();
    let toggle = [0, 1].map(|on| message(request::SET_VRING_ENABLE, message_flag::VERSION, &halves(0, on)));
    let storm =
        BackgroundThread::start(
            move |go_on| while go_on() && connection.send_raw(&toggle.concat().repeat(20), &[]).is_ok() {},
        );
    for _ in 0..5 {
        scene.expect_progress();
        scene.peer.reset().unwrap();
        scene.switch.wait_for_state("b", "up");
    }
    storm.stop();
    scene.recover_by_reconnection();
    scene.finish();
}

fn a_front_end_that_reads_no_replies_harms_nobody(rig: &Rig) {
    let mut scene = ContainmentSetup::new(rig, split());
    let connection = &scene.hostile.connection;
    connection.stream().set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let questions = message(request::GET_FEATURES, message_flag::VERSION, &[]).repeat(1000);
    let sent = (0..2000).take_while(|_| connection.send_raw(&questions, &[]).is_ok()).count();
    assert!(sent < 2000, "the switch buffers replies without limit");
    scene.expect_progress();
    scene.peer.reset().unwrap();
    scene.recover_by_reconnection();
    scene.finish();
}

fn a_storm_of_faults_and_connections_cannot_fill_the_log(rig: &Rig) {
    const ROUNDS: usize = 300;
    let mut scene = ContainmentSetup::new(rig, split());
    for _ in 0..ROUNDS {
        scene
            .hostile
            .tx()
            .ring
            .add(&[DriverDescriptor { address: SPARE_ADDRESS, len: 100, flags: 0 }], DriverTx::FOREIGN);
        scene.hostile.tx().ring.publish();
        FrontEndSocket::new(dial(&scene.switch, "a")).unwrap().wait_for_close().unwrap();
        scene.hostile.reset().unwrap();
    }
    drop(FrontEndSocket::new(scene.hostile.connection.stream().try_clone().unwrap()));
    for _ in 0..ROUNDS {
        let connection = FrontEndSocket::new(dial(&scene.switch, "a")).unwrap();
        connection.send_raw(&message(9999, message_flag::VERSION, &[]), &[]).unwrap();
        connection.wait_for_close().unwrap();
    }
    let lines = scene.switch.log().lines().count();
    assert!(lines < ROUNDS, "{lines} lines were logged");

    // The noisy port has not used up its neighbour's lines.
    FrontEndSocket::new(dial(&scene.switch, "b")).unwrap().wait_for_close().unwrap();
    scene.switch.wait_for_log(&["port b:", "refused"]);
    scene.recover_by_reconnection();
    scene.finish();
}
