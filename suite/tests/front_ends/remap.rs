//! The example forwarder, in a Linux guest. Its area is plain shared memory here, so frames are copied.

use vuswitch_guest_driver::{Guest, GuestConfig, Mac};
use vuswitch_suite::qemu::{GUEST_PATIENCE, boot};
use vuswitch_suite::{Rig, TestCase, example, tests, within};

use crate::support::plain;

const AREA: [&str; 4] =
    ["-object", "memory-backend-memfd,id=area,size=2M,share=on", "-device", "ivshmem-plain,memdev=area"];
const FORWARDER: Mac = [0x52, 0x54, 0, 0, 0, 1];
const SINK: Mac = [2, 0, 0, 0, 0, 0x0b];

pub fn all() -> Vec<TestCase> {
    tests![the_example_forwards_frames_from_a_linux_guests_user_space]
}

fn the_example_forwards_frames_from_a_linux_guests_user_space(rig: &Rig) {
    let switch = rig.switch(&["linux", "source,strategy=copy", "sink"]);
    let [linux] = boot([plain(&switch, "linux", 1).arguments(&AREA).with_program(example("forward"))]);
    let complaint = linux.try_run("forward nonsense").expect_err("that is no address");
    assert!(complaint.contains("usage: forward"), "{complaint}");
    linux.run("forward 02:00:00:00:00:0b >/tmp/said 2>&1 &");
    let said = within(GUEST_PATIENCE, "the forwarder speaks", || linux.try_run("grep . /tmp/said").ok());
    assert_eq!(said, "forwarding");

    let connect = |port, config| {
        let guest = Guest::connect(switch.socket(port), config).expect("the guest starts");
        switch.wait_for_state(port, "up");
        guest
    };
    let mut source = connect("source", GuestConfig::default().sending(9014));
    let mut sink = connect("sink", GuestConfig { mac: Some(SINK), ..GuestConfig::default() });
    switch.wait_for_state("linux", "up");
    // Enough to take every ring round more than once.
    for (number, len) in [60, 1514, 9014].into_iter().cycle().take(600).enumerate() {
        let payload: Vec<u8> = (number..).map(|at| (at % 251) as u8).take(len - 12).collect();
        source.send(&[&FORWARDER[..], &source.mac, &payload].concat()).expect("the frame is sent");
        // The first frame is flooded, so the sink also gets it directly.
        let mut arrivals = std::iter::repeat_with(|| sink.receive(GUEST_PATIENCE).expect("a frame arrives").bytes);
        let forwarded = arrivals.find(|frame| frame.starts_with(&SINK));
        assert!(forwarded == Some([&SINK[..], &FORWARDER, &payload].concat()), "frame {number} differs");
    }
    let row = switch.port("linux");
    assert_eq!((row.swapped.len(), row.copied.get("no_area")), (0, Some(&row.tx_frames)), "{row:?}");
    assert_eq!(switch.log_lines(&["port linux:", "copies instead of swapping"]).len(), 1);
}
