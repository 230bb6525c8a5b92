//! The switch keeps room for itself, whatever front ends ask of it.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::process::{Resource, Rlimit, prlimit};
use vuswitch_guest_driver::protocol::{protocol_feature, request, words};
use vuswitch_guest_driver::{DriverDescriptor, DriverTx, FrontEndSocket, Guest, GuestConfig, PAGE};
use vuswitch_suite::{PATIENCE, Rig, TestCase, TestSwitch, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        sixteen_vmms_of_8_tib_leave_room_for_the_switch_and_a_small_guest,
        under_a_limit_on_address_space_a_large_guest_can_still_reset,
        under_a_limit_on_data_a_large_file_may_shrink,
        vmms_that_take_many_descriptors_leave_some_for_everyone_else,
        connections_are_refused_before_they_take_the_last_descriptors,
        frames_in_untouched_pages_cost_a_bounded_amount_of_page_tables,
        a_sealed_file_stops_its_port_when_its_page_tables_are_too_many,
    ]
}

const GIB: u64 = 1 << 30;
const LARGE_AT: u64 = 1 << 40;

fn sparse_file(len: u64) -> OwnedFd {
    let file = memfd_create("sparse", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&file, len).unwrap();
    file
}

/// Adds a region that this process does not map.
fn add_region(connection: &FrontEndSocket, file: &OwnedFd, address: u64, len: u64) -> io::Result<()> {
    connection.tell(request::ADD_MEM_REG, &words(&[0, address, len, address, 0]), &[file.as_fd()])
}

fn greet(switch: &TestSwitch, port: &str) -> io::Result<FrontEndSocket> {
    let mut connection = FrontEndSocket::new(dial(switch, port))?;
    connection.greet(Some(protocol_feature::ALL))?;
    Ok(connection)
}

fn bring_memory(switch: &TestSwitch, port: &str, len: u64) -> io::Result<FrontEndSocket> {
    let connection = greet(switch, port)?;
    add_region(&connection, &sparse_file(len), LARGE_AT, len)?;
    Ok(connection)
}

/// The ports a, b and c, and `more` that are called p0, p1 and so on.
fn switch_with(rig: &Rig, more: usize) -> (TestSwitch, Vec<String>) {
    let names: Vec<_> = (0..more).map(|number| format!("p{number}")).collect();
    (rig.switch(&["a", "b", "c"].into_iter().chain(names.iter().map(String::as_str)).collect::<Vec<_>>()), names)
}

/// Setters that start later inherit it.
fn limit(switch: &TestSwitch, resource: Resource, most: u64) {
    prlimit(Some(switch.pid()), resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

/// A field of /proc/PID/status in bytes, over the daemon and its children.
fn status(switch: &TestSwitch, field: &str) -> u64 {
    let of_process = |pid: u32| -> Option<u64> {
        let text = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        text.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")?.trim().parse().ok())
    };
    switch.children().into_iter().chain([switch.pid().as_raw_pid() as u32]).filter_map(of_process).sum::<u64>() << 10
}

/// The running guests reset, a newcomer joins, and a backlog fills.
#[track_caller]
fn expect_room(switch: &TestSwitch, a: &mut Guest, b: &mut Guest) {
    a.reset().expect("a running guest can reset");
    a.reach(b);
    let _deaf = join(switch, "c", GuestConfig { refill: false, ..split() });
    for _ in 0..1000 {
        a.say(BROADCAST, 1500);
    }
    switch.wait_for_port("c", "has had a full backlog", |port| port.all_dropped() > 0);
    b.reach(a);
}

fn sixteen_vmms_of_8_tib_leave_room_for_the_switch_and_a_small_guest(rig: &Rig) {
    let (switch, ports) = switch_with(rig, 20);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    // Each takes as much as it can get.
    let take = |port: &String| (0..20).find_map(|shift| bring_memory(&switch, port, 8 << 40 >> shift).ok());
    let vmms: Vec<_> = ports.iter().filter_map(take).collect();
    assert!(vmms.len() >= 16);
    // A setter has an address space of its own.
    assert_eq!(switch.log_lines(&["address space", "strategy=s2h"]).is_empty(), rig.strategy == "s2h");
    expect_room(&switch, &mut a, &mut b);
}

fn under_a_limit_on_address_space_a_large_guest_can_still_reset(rig: &Rig) {
    let (switch, ports) = switch_with(rig, 1);
    limit(&switch, Resource::As, status(&switch, "VmSize:") + 16 * GIB);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    a.plug(&vuswitch_guest_driver::DriverRegion::new(LARGE_AT, 10 * GIB as usize).unwrap()).unwrap();
    let mut sizes = (1..=80).rev().map(|quarters| quarters * GIB / 4);
    let _greedy = sizes.find_map(|len| bring_memory(&switch, &ports[0], len).ok()).expect("some size fits");
    switch.wait_for_log(&["port p0:", "ulimit -v"]);
    expect_room(&switch, &mut a, &mut b);
}

fn send_from(guest: &mut Guest, address: u64) {
    while guest.tx().ring.free() == 0 {
        guest.wait_for_used(&[1], PATIENCE).unwrap();
        guest.tx().reclaim().unwrap();
    }
    guest.tx().ring.add(&[DriverDescriptor { address, len: 72, flags: 0 }], DriverTx::FOREIGN);
    guest.tx().ring.publish();
}

fn under_a_limit_on_data_a_large_file_may_shrink(rig: &Rig) {
    let (switch, _) = switch_with(rig, 1);
    limit(&switch, Resource::Data, status(&switch, "VmData:") + GIB);
    let [mut a, mut b, mut hostile] = ["a", "b", "p0"].map(|port| join(&switch, port, split()));
    let file = sparse_file(4 * GIB);
    add_region(&hostile.connection, &file, LARGE_AT, 4 * GIB).unwrap();
    ftruncate(&file, 0).unwrap();
    send_from(&mut hostile, LARGE_AT);
    assert!(switch.wait_for_state("p0", "faulted").fault.unwrap().contains("shrank"));
    expect_room(&switch, &mut a, &mut b);
}

fn vmms_that_take_many_descriptors_leave_some_for_everyone_else(rig: &Rig) {
    let (switch, ports) = switch_with(rig, 6);
    limit(&switch, Resource::Nofile, 1024);
    let mut many_queues = GuestConfig { pairs: 16, ..split() };
    (many_queues.rx.size, many_queues.tx.size) = (64, 64);
    let (mut a, mut b) = (join(&switch, "a", many_queues), join(&switch, "b", split()));
    let file = sparse_file(PAGE as u64);
    let take = |port: &String, regions: u64| -> io::Result<_> {
        let connection = greet(&switch, port)?;
        (0..regions).try_for_each(|slot| add_region(&connection, &file, slot * PAGE as u64, PAGE as u64))?;
        Ok(connection)
    };
    let most = |port| [509, 256, 128, 64, 33].into_iter().find_map(|regions| take(port, regions).ok());
    let vmms: Vec<_> = ports.iter().filter_map(most).collect();
    // A setter has descriptors of its own.
    assert_eq!(vmms.len() == ports.len(), rig.strategy == "s2h");
    assert_eq!(switch.log_lines(&["short of file descriptors", "ulimit -n"]).is_empty(), rig.strategy == "s2h");
    expect_room(&switch, &mut a, &mut b);
}

fn connections_are_refused_before_they_take_the_last_descriptors(rig: &Rig) {
    let streams: Vec<_> = (0..30).map(|number| format!("stream:s{number}")).collect();
    let switch = rig.switch(&["a", "b", "c"].into_iter().chain(streams.iter().map(String::as_str)).collect::<Vec<_>>());
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    let open = fs::read_dir(format!("/proc/{}/fd", switch.pid().as_raw_pid())).unwrap().count();
    limit(&switch, Resource::Nofile, open as u64 + 80);
    let connect = |number| {
        let peer = dial(&switch, &format!("s{number}"));
        let port = format!("port s{number}:");
        eventually("it is served or refused", || !switch.log_lines(&[&port, "connect"]).is_empty());
        peer
    };
    let _peers: Vec<_> = (0..streams.len()).map(connect).collect();
    switch.wait_for_log(&["port s29:", "short of file descriptors"]);
    // What is left is within one stream port's share of the reserve, and less than a guest needs.
    assert!(Guest::over(dial(&switch, "c"), split()).is_err());
    switch.wait_for_log(&["port c:", "short of file descriptors"]);
    a.reset().expect("a running guest can reset");
    a.reach(&mut b);
    assert_eq!(switch.port("a").state, "up");
}

const BLOCK: u64 = 2 << 20;

fn frames_in_untouched_pages_cost_a_bounded_amount_of_page_tables(rig: &Rig) {
    const FRAMES: u64 = 12_000;
    let (switch, _) = switch_with(rig, 0);
    let mut b = join(&switch, "b", split());
    let before = status(&switch, "VmPTE:");
    let mut a = join(&switch, "a", GuestConfig { refill: false, ..split() });
    let file = sparse_file(2 * FRAMES * BLOCK);
    add_region(&a.connection, &file, LARGE_AT, 2 * FRAMES * BLOCK).unwrap();
    // Without a bound, either half would cost 47 MiB.
    let expect_bound = || assert!(status(&switch, "VmPTE:") < before + (20 << 20));

    (0..FRAMES).for_each(|block| send_from(&mut a, LARGE_AT + block * BLOCK));
    expect_drops(&switch, "a", "bad_source", FRAMES);
    expect_bound();
    for first in (FRAMES..2 * FRAMES).step_by(100) {
        let mut sent = Vec::new();
        for block in first..first + 100 {
            a.rx().ring.add(
                &[DriverDescriptor { address: LARGE_AT + block * BLOCK, len: 72, flags: DriverDescriptor::WRITE }],
                0,
            );
            a.rx().ring.publish();
            sent.push((block, b.say(a.mac, 60)));
        }
        for (block, frame) in sent {
            a.wait_for_used(&[0], PATIENCE).unwrap();
            a.rx().ring.pop().unwrap();
            let mut got = [0; 60];
            rustix::io::pread(&file, &mut got, block * BLOCK + 12).unwrap();
            assert_same(&got, &frame);
        }
    }
    expect_bound();
    drop(a);
    eventually("they are all given back", || status(&switch, "VmPTE:") < before + (1 << 20));
}

fn a_sealed_file_stops_its_port_when_its_page_tables_are_too_many(rig: &Rig) {
    let (switch, _) = switch_with(rig, 1);
    let [mut a, mut b] = ["a", "b"].map(|port| join(&switch, port, split()));
    let mut config = split();
    config.tx.size = 8192;
    let (mut hostile, file) = (join(&switch, "p0", config), sparse_file(5000 * BLOCK));
    add_region(&hostile.connection, &file, LARGE_AT, 5000 * BLOCK).unwrap();
    fcntl_add_seals(&file, SealFlags::FUTURE_WRITE).unwrap();
    (0..5000).for_each(|block| send_from(&mut hostile, LARGE_AT + block * BLOCK));
    assert!(switch.wait_for_state("p0", "faulted").fault.unwrap().contains("sealed"));
    converse(&mut a, &mut b);
}
