//! What a front end needs that has no VMM, as User-Mode Linux has none.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vuswitch_guest_driver::feature::{CTRL_VQ, MQ};
use vuswitch_guest_driver::protocol::{halves, protocol_feature, request, words};
use vuswitch_guest_driver::{DriverDescriptor, DriverRegion, DriverTx, FrontEndSocket, Guest, GuestConfig, PAGE};
use vuswitch_suite::{PATIENCE, Rig, TestCase, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let both = over_layouts![the_port_serves_the_configuration_and_the_control_queue];
    let calls = cases![carries_interrupts_through_an_upgrade: a_pipe, a_socket];
    let single = tests![qemu_is_not_offered_the_configuration, a_fresh_packed_ring_may_have_a_base_of_zero];
    [both, calls, single].concat()
}

fn qemu_is_not_offered_the_configuration(rig: &Rig) {
    let (switch, extra) = (rig.switch(&["a", "b"]), protocol_feature::CONFIG | protocol_feature::BACKEND_REQ);
    let [qemu, uml] = ["a", "b"].map(|port| FrontEndSocket::new(dial(&switch, port)).unwrap());
    qemu.get(request::GET_FEATURES).unwrap();
    for (connection, expected) in [(qemu, 0), (uml, extra)] {
        connection.tell(request::SET_OWNER, &[], &[]).unwrap();
        assert_eq!(connection.get(request::GET_PROTOCOL_FEATURES).unwrap() & extra, expected);
    }
}

fn the_port_serves_the_configuration_and_the_control_queue(rig: &Rig, config: GuestConfig) {
    let switch = rig.switch(&["a,mtu=9000", "b"]);
    // The second pair's receive ring stands in for the control queue.
    let config = GuestConfig { pairs: 2, refill: false, ..config.with(CTRL_VQ | MQ) };
    let mut a = Guest::unstarted(dial(&switch, "a"), config).unwrap();
    let (mut channel, theirs) = UnixStream::pair().unwrap();
    a.connection.tell(request::SET_BACKEND_REQ_FD, &[], &[theirs.as_fd()]).unwrap();
    drop(theirs);
    let question = [halves(0, 12), vec![0; 4 + 12]].concat();
    let space = a.connection.ask(request::GET_CONFIG, &question, &[]).unwrap();
    assert_eq!(space[12 + 6..], [1, 0, 1, 0, 0x28, 0x23], "the link is up, with one pair and an MTU of 9000");
    let page = DriverRegion::new(SPARE_ADDRESS, PAGE).unwrap();
    a.regions.push(page.clone());
    a.vrings[3].enabled = false;
    a.rx().refill();
    a.start().unwrap();

    let mut b = join(&switch, "b", split());
    let (command, answer) = (page.span().part(0, 4), page.span().part(64, 1));
    for (pairs, expected) in [(1, 0), (2, 1), (1, 0)] {
        command.write(0, &[4, 0, pairs, 0]);
        answer.fill(0xff);
        a.ring(2).add(
            &[DriverDescriptor::of(&command, 0), DriverDescriptor::of(&answer, DriverDescriptor::WRITE)],
            DriverTx::FOREIGN,
        );
        a.ring(2).publish();
        a.wait_for_used(&[2], PATIENCE).unwrap();
        assert_eq!((a.ring(2).pop().unwrap().unwrap().len, answer.load8(0)), (1, expected));
        converse(&mut a, &mut b);
        switch.succeed(&["upgrade"]);
    }
    channel.set_nonblocking(true).unwrap();
    assert!(channel.read(&mut [0]).is_err(), "the back end's channel stays open");
}

fn a_pipe() -> [OwnedFd; 2] {
    let (reader, writer) = std::io::pipe().unwrap();
    [reader.into(), writer.into()]
}

fn a_socket() -> [OwnedFd; 2] {
    <[_; 2]>::from(UnixStream::pair().unwrap()).map(Into::into)
}

fn carries_interrupts_through_an_upgrade(rig: &Rig, open: fn() -> [OwnedFd; 2]) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let [reader, writer] = open();
    a.connection.tell(request::SET_VRING_CALL, &words(&[0]), &[writer.as_fd()]).unwrap();
    rustix::io::ioctl_fionbio(&reader, true).unwrap();
    for round in 0..20 {
        if round == 10 {
            switch.succeed(&["upgrade"]);
        }
        while rustix::io::read(&reader, &mut [0; 8]).is_ok() {}
        a.ring(0).enable_interrupts();
        let sent = b.say(a.mac, 60);
        let timeout = Timespec::try_from(PATIENCE).unwrap();
        assert_eq!(poll(&mut [PollFd::new(&reader, PollFlags::IN)], Some(&timeout)), Ok(1));
        vuswitch_suite::eventually("the frame has come", || a.ring(0).has_used());
        a.expect(&sent);
    }
}

fn a_fresh_packed_ring_may_have_a_base_of_zero(rig: &Rig) {
    let switch = rig.switch(&["a", "b"]);
    let mut a = Guest::unstarted(dial(&switch, "a"), packed()).unwrap();
    a.vrings.iter_mut().for_each(|vring| vring.base = 0);
    a.start().unwrap();
    exchange(&mut a, &mut join(&switch, "b", split()), 100, 2000);
}
