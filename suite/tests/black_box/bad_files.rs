//! Files that shrink, and kick or call descriptors that are not what they should be.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::ftruncate;
use vuswitch_guest_driver::protocol::{request, words};
use vuswitch_guest_driver::{DirtyBitmap, DriverHeader, DriverRegion, GuestConfig, PAGE};
use vuswitch_suite::{Rig, TestCase, eventually};

use crate::scene::ContainmentSetup;
use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    let shrinking = over_layouts![costs_only_its_port:
        the_senders_buffers_shrink,
        the_receivers_buffers_shrink,
        the_rings_shrink,
        the_dirty_log_shrinks,
        the_dirty_log_is_too_short,
    ];
    let eventfds = cases![is_harmless_as_call_or_kick:
        a_full_blocking_eventfd,
        an_eventfd_that_never_runs_dry,
        a_full_blocking_socket,
        a_full_blocking_pipe,
        a_socket_with_no_reader,
        a_pipe_with_no_reader,
        a_pipe_with_no_writer,
        a_regular_file,
    ];
    [shrinking, eventfds].concat()
}

fn costs_only_its_port(rig: &Rig, config: GuestConfig, misbehave: fn(&mut ContainmentSetup)) {
    let mut scene = ContainmentSetup::new(rig, config);
    // Twice, because a signal handler may work only once.
    for _ in 0..2 {
        misbehave(&mut scene);
        scene.switch.wait_for_port("a", "stops", |port| port.state != "up");
        scene.expect_progress();
        scene.recover_by_reconnection();
    }
    scene.switch.wait_for_log(&["port a: stopped:"]);
    scene.finish();
}

// Once a file has shrunk, this process must not touch its memory either.

fn the_senders_buffers_shrink(ContainmentSetup { hostile, peer, .. }: &mut ContainmentSetup) {
    let sent = frame(peer.mac, hostile.mac, 1000);
    assert!(hostile.tx().push(DriverHeader::default(), &sent).unwrap());
    ftruncate(hostile.regions[1].file(), 0).unwrap();
    hostile.tx().ring.publish();
}

fn the_receivers_buffers_shrink(ContainmentSetup { hostile, peer, .. }: &mut ContainmentSetup) {
    ftruncate(hostile.regions[1].file(), 0).unwrap();
    peer.say(hostile.mac, 1000);
}

fn the_rings_shrink(ContainmentSetup { hostile, peer, .. }: &mut ContainmentSetup) {
    ftruncate(hostile.regions[0].file(), 0).unwrap();
    hostile.tx().ring.kick();
    peer.say(hostile.mac, 1000);
}

fn the_dirty_log_shrinks(ContainmentSetup { hostile, peer, .. }: &mut ContainmentSetup) {
    let log = DirtyBitmap::new(hostile.memory_end()).unwrap();
    hostile.set_log(Some(&log)).unwrap();
    ftruncate(log.region().file(), 0).unwrap();
    peer.say(hostile.mac, 1000);
}

/// It covers the rings and not the buffers. To carry on would corrupt the migrated guest.
fn the_dirty_log_is_too_short(ContainmentSetup { hostile, peer, .. }: &mut ContainmentSetup) {
    let _ = hostile.set_log(Some(&DirtyBitmap::new(16 << 20).unwrap()));
    peer.say(hostile.mac, 1000);
}

/// The descriptor to send, and one to keep open meanwhile.
type FdPair = (OwnedFd, Option<OwnedFd>);

/// The switch may refuse the descriptor or put up with it, but must neither block nor spin.
fn is_harmless_as_call_or_kick(rig: &Rig, open: fn() -> FdPair) {
    for request in [request::SET_VRING_CALL, request::SET_VRING_KICK] {
        let mut scene = ContainmentSetup::new(rig, split());
        let (file, _other_end) = open();
        for index in 0..2 {
            let _ = scene.hostile.connection.tell(request, &words(&[index as u64]), &[file.as_fd()]);
            scene.hostile.ring(index).enable_interrupts();
        }
        // The switch shares the descriptor's flags, and may have changed them.
        rustix::io::ioctl_fionbio(&file, false).unwrap();
        for _ in 0..5 {
            scene.hostile.say(scene.peer.mac, 60);
            scene.peer.say(scene.hostile.mac, 60);
            scene.peer.wait_until_sent().unwrap();
            scene.hostile.ring(0).enable_interrupts();
        }
        let config = scene.hostile.config.clone();
        let hang_up = scene.hostile.connection.stream().try_clone().unwrap();
        scene.finish_then(|switch| {
            eventually("the switch sleeps", || switch.is_asleep());
            let _ = hang_up.shutdown(std::net::Shutdown::Both);
            switch.wait_for_state("a", "waiting");
            let mut next = join(switch, "a", config);
            next.say(BROADCAST, 60);
            next.wait_until_sent().unwrap();
        });
    }
}

fn filled_eventfd(flags: EventfdFlags) -> FdPair {
    let event = eventfd(0, flags | EventfdFlags::CLOEXEC).unwrap();
    rustix::io::write(&event, &(u64::MAX - 1).to_ne_bytes()).unwrap();
    (event, None)
}

fn a_full_blocking_eventfd() -> FdPair {
    filled_eventfd(EventfdFlags::empty())
}

fn an_eventfd_that_never_runs_dry() -> FdPair {
    filled_eventfd(EventfdFlags::SEMAPHORE)
}

fn a_full_blocking_socket() -> FdPair {
    let (mut near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    while near.write(&[0; 4096]).is_ok() {}
    near.set_nonblocking(false).unwrap();
    (near.into(), Some(far.into()))
}

fn a_full_blocking_pipe() -> FdPair {
    let (reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(&[0; 4096]).is_ok() {}
    (writer.into(), Some(reader.into()))
}

fn a_socket_with_no_reader() -> FdPair {
    (UnixStream::pair().unwrap().0.into(), None)
}

fn a_pipe_with_no_reader() -> FdPair {
    (std::io::pipe().unwrap().1.into(), None)
}

fn a_pipe_with_no_writer() -> FdPair {
    (std::io::pipe().unwrap().0.into(), None)
}

fn a_regular_file() -> FdPair {
    (DriverRegion::new(0, PAGE).unwrap().file().try_clone_to_owned().unwrap(), None)
}
