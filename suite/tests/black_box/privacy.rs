//! No byte of one guest reaches another, beyond the frames that are meant for it.

use vuswitch_guest_driver::{DriverHeader, Guest, GuestConfig};
use vuswitch_suite::{Rig, TestCase, eventually};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    over_layouts![
        a_receiver_gets_the_bytes_of_its_frames_and_no_others,
        unused_header_fields_carry_nothing_across,
        a_third_guest_sees_nothing_of_a_conversation,
    ]
}

/// Bytes that no frame of these tests holds.
const SECRET: u8 = 0xa5;
const BLANK: u8 = 0xee;

fn with_mac(config: &GuestConfig, last: u8) -> GuestConfig {
    GuestConfig { mac: Some([2, 0, 0, 0, 0, last]), ..config.clone() }
}

fn a_receiver_gets_the_bytes_of_its_frames_and_no_others(rig: &Rig, config: GuestConfig) {
    for (cuts, through_backlog) in [(vec![], false), (vec![12, 21, 40], false), (vec![], true)] {
        let mut config = GuestConfig { refill: false, ..config.clone().sending(5000) };
        (config.rx.size, config.rx.cuts, config.tx.cuts) = (1024, cuts.clone(), cuts);
        let (switch, [mut a, mut b]) = strangers(rig, [with_mac(&config, 1), with_mac(&config, 2)]);
        eventually("some frames arrive", || {
            b.reset().unwrap();
            a.regions[1].span().fill(SECRET);
            b.regions[1].span().fill(BLANK);
            if !through_backlog {
                b.rx().refill();
            }
            let before = switch.port("b");
            let lengths = || [5000, 2037, 1514].into_iter().chain((14..200).rev());
            lengths().for_each(|len| _ = a.say(b.mac, len));
            a.wait_until_sent().unwrap();
            b.rx().refill();
            let goal = before.tx_frames + before.all_dropped() + lengths().count() as u64;
            switch.wait_for_port("b", "accounts for the frames", |port| port.tx_frames + port.all_dropped() == goal);

            let arrivals = std::iter::from_fn(|| b.try_receive().unwrap());
            let arrived: usize = arrivals.map(|got| 12 + got.bytes.len()).sum();
            let memory = b.regions[1].span().to_vec();
            assert!(!memory.contains(&SECRET), "bytes from around the sender's frames arrived");
            assert_eq!(
                memory.iter().filter(|&&byte| byte != BLANK).count(),
                arrived,
                "bytes beyond the frames changed"
            );
            arrived > 0
        });
    }
}

fn unused_header_fields_carry_nothing_across(rig: &Rig, config: GuestConfig) {
    let config = crate::offloads::offloading(config);
    let (_switch, [mut a, mut b]) = network(rig, [config.clone(), config]);
    let secret = u16::from_ne_bytes([SECRET; 2]);
    let header = DriverHeader {
        hdr_len: secret,
        gso_size: secret,
        csum_start: secret,
        csum_offset: secret,
        ..DriverHeader::default()
    };
    let sent = frame(b.mac, a.mac, 100);
    a.send_on(0, header, &sent).unwrap();
    b.expect(&sent);
}

fn a_third_guest_sees_nothing_of_a_conversation(rig: &Rig, config: GuestConfig) {
    let (_switch, [mut a, mut b, c]) = network(rig, [config.clone(), config.clone(), config]);
    let buffers = |guest: &Guest| guest.regions[1].span().to_vec();
    let before = buffers(&c);
    exchange(&mut a, &mut b, 1514, 5000);
    assert!(buffers(&c) == before);
}
