//! Direct receive: a TAP device on a wire to one guest.

use vuswitch_guest_driver::{DriverHeader, GuestConfig, feature};
use vuswitch_suite::{Rig, TestCase, eventually, tests};

use crate::host::*;
use crate::packets::{IpAddresses, TestPacket};
use crate::support::*;
use crate::tap::{expect_segments, offloading, udp_host};

pub fn all() -> Vec<TestCase> {
    tests![
        it_is_off_unless_asked_for,
        a_wire_carries_frames_in_order_into_every_shape_of_buffer,
        large_frames_are_read_whole_or_segmented_as_the_guest_needs,
        a_guest_without_buffers_gets_its_frames_later,
        the_mtu_the_link_and_captures_still_apply,
    ]
}

const WIRE: [&str; 2] = ["a", "tap:t0,peer=a,direct=on"];

fn it_is_off_unless_asked_for(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a", "tap:t0,peer=a"]);
    let (cable, mut a) = (RawSocket::on("t0"), join(&switch, "a", split()));
    cable.converse(&mut a, &[60, 1514]);
    assert_eq!(switch.port("t0").direct_frames, 0);
    switch.succeed(&["port", "set", "a", "direct=on"]);
    cable.converse(&mut a, &[60, 1514]);
    assert_eq!(switch.port("t0").direct_frames, if rig.strategy == "copy" { 2 } else { 0 });
}

fn a_wire_carries_frames_in_order_into_every_shape_of_buffer(rig: &Rig) {
    isolate();
    let switch = rig.switch(&WIRE);
    sh("ip link set t0 mtu 9000");
    let cable = RawSocket::on("t0");
    let shaped = |mut config: GuestConfig, buffer_len, cuts: &[usize], indirect_from| {
        (config.rx.buffer_len, config.rx.cuts, config.rx.indirect_from) = (buffer_len, cuts.to_vec(), indirect_from);
        config.sending(9014)
    };
    for config in [
        shaped(split(), 2048, &[], None),
        shaped(packed(), 2048, &[], None),
        shaped(packed(), 600, &[7, 100], None),
        shaped(split().with(feature::INDIRECT_DESC), 1000, &[12, 1], Some(0)),
        shaped(split().without(feature::MRG_RXBUF), 9100, &[12], None),
        shaped(split().without(feature::MRG_RXBUF | feature::VERSION_1), 9100, &[10], None),
    ] {
        let (before, mut a) = (switch.port("t0").direct_frames, join(&switch, "a", config));
        // Several laps of the ring, with frames that outgrow what was expected of them.
        (0..40).for_each(|_| cable.converse(&mut a, &[14, 60, 1514, 9014, 588, 589, 2036, 2037]));
        let direct = switch.port("t0").direct_frames - before;
        assert!(if rig.strategy == "copy" { direct >= 300 } else { direct == 0 }, "{direct} of 320 went directly");
        drop(a);
        switch.wait_for_state("a", "waiting");
    }
    assert_eq!([switch.port("t0").rx_frames, switch.port("a").tx_frames], [6 * 320; 2]);
}

fn large_frames_are_read_whole_or_segmented_as_the_guest_needs(rig: &Rig) {
    isolate();
    let switch = rig.switch(&WIRE);
    let (mut a, payload) =
        (join(&switch, "a", offloading()), TestPacket::udp(NOBODY, NOBODY, IpAddresses::V4, 60_500).payload);
    let host = udp_host(&a);
    for _ in 0..20 {
        host.send(&payload).unwrap();
        let got = a.next_frame();
        let (flags, gso_type) = (DriverHeader::NEEDS_CSUM, DriverHeader::GSO_UDP_L4);
        assert_eq!(
            got.header,
            DriverHeader { flags, gso_type, hdr_len: 42, gso_size: 1000, csum_start: 34, csum_offset: 6 }
        );
        assert_same(&got.bytes[42..], &payload);
    }
    assert_eq!(switch.port("t0").direct_frames, 19, "all but the first, whose length was a surprise");

    drop((a, host));
    switch.wait_for_state("a", "waiting");
    let mut plain = join(&switch, "a", split());
    let host = udp_host(&plain);
    for len in [60_500, 700, 60_500] {
        host.send(&payload[..len]).unwrap();
        expect_segments(&mut plain, &payload[..len]);
    }
}

fn a_guest_without_buffers_gets_its_frames_later(rig: &Rig) {
    isolate();
    let switch = rig.switch(&WIRE);
    let (mut config, cable) = (split(), RawSocket::on("t0"));
    config.rx.size = 16;
    let mut a = join(&switch, "a", config);
    let sent: Vec<_> = (0..100).map(|_| cable.say(a.mac, 1000)).collect();
    switch.wait_for_port("t0", "has read them all", |row| row.rx_frames == 100);
    sent[..16].iter().for_each(|bytes| a.expect(bytes));
    // On a busy machine the others may expire first, but none overtakes another, and each is counted.
    let mut rest = sent[16..].iter();
    eventually("every frame is delivered or counted", || {
        let row = switch.port("a");
        while let Some(got) = a.try_receive().unwrap() {
            assert!(rest.any(|bytes| *bytes == got.bytes), "a frame is damaged or out of order");
        }
        row.tx_frames + row.dropped("backlog_expired") == 100
    });
    assert!(switch.port("t0").direct_frames >= 16);
    cable.converse(&mut a, &[60]);
}

fn the_mtu_the_link_and_captures_still_apply(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a,mtu=1000", "tap:t0,peer=a,direct=on"]);
    let (mut a, cable) = (join(&switch, "a", split()), RawSocket::on("t0"));
    cable.say(a.mac, 1015);
    expect_drops(&switch, "a", "over_mtu", 1);
    switch.succeed(&["port", "set", "a", "link=down"]);
    cable.say(a.mac, 60);
    expect_drops(&switch, "t0", "link_down", 1);
    switch.succeed(&["port", "set", "a", "link=up"]);
    cable.converse(&mut a, &[1014]);
    crate::operation::expect_capture(&switch, "t0", |bytes| {
        cable.send(bytes);
        a.expect(bytes);
    });
}
