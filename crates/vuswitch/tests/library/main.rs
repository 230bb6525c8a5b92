//! The library, as a VMM uses it.

mod operation;
mod vm;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use vm::*;
use vuswitch::{Memory, Poller, Queue, Switch};
use vuswitch_guest_driver::traffic::TrafficFlow;
use vuswitch_guest_driver::{DriverDescriptor, DriverTx, Guest, GuestConfig, PAGE};

fn pair(switch: &Switch, features: u64) -> [Vm; 2] {
    [Vm::boot(switch, features), Vm::boot(switch, features)]
}

fn is_readable(poller: &Poller, within: Option<Duration>) -> bool {
    let timeout = within.map(|time| Timespec::try_from(time).unwrap());
    poll(&mut [PollFd::new(poller, PollFlags::IN)], timeout.as_ref()).unwrap() == 1
}

#[test]
fn split_and_packed_guests_exchange_frames_on_two_workers() {
    let switch = Switch::new().unwrap();
    switch.add_worker(None).unwrap();
    let [mut a, mut b] = [SPLIT, PACKED].map(|features| Vm::boot(&switch, features));
    carry(&mut flow(), &mut a.tx, &mut b.rx, 2000, || {});
    b.port.reset();
    let mut b = Vm::boot(&switch, PACKED);
    carry(&mut TrafficFlow::new([2, 0, 0, 0, 0, 2], [2, 0, 0, 0, 0, 1], 300), &mut b.tx, &mut a.rx, 3000, || {});
    let report = a.port.report();
    assert_eq!((report.rx_frames, report.tx_frames, report.drops.len(), report.fault), (2000, 3000, 0, None));
}

#[test]
fn a_poller_moves_frames_only_when_stepped_and_says_when_it_may_sleep() {
    let (switch, mut poller) = Switch::polled().unwrap();
    let ([mut a, mut b], mut flow) = (pair(&switch, SPLIT), flow());
    until(|| poller.step().is_none() && !is_readable(&poller, Some(Duration::ZERO)));

    flow.send(&mut a.tx, 1).unwrap();
    assert!(is_readable(&poller, Some(Duration::ZERO)));
    assert_eq!(b.port.report().tx_frames, 0);
    assert_eq!(poller.step(), Some(Duration::ZERO));
    assert_eq!(b.port.report().tx_frames, 1);
    carry(&mut flow, &mut a.tx, &mut b.rx, 1000, || _ = poller.step());
    until(|| poller.step().is_none() && !is_readable(&poller, Some(Duration::ZERO)));
}

#[test]
fn a_poller_that_sleeps_in_another_thread_hears_of_every_change() {
    let ((switch, mut poller), is_over) = (Switch::polled().unwrap(), Arc::new(AtomicBool::new(false)));
    let seen = is_over.clone();
    let event_loop = std::thread::spawn(move || {
        while !seen.load(SeqCst) {
            let timeout = poller.step();
            is_readable(&poller, timeout.or(seen.load(SeqCst).then_some(Duration::ZERO)));
        }
    });
    let ([mut a, mut b], mut flow) = (pair(&switch, PACKED), flow());
    for _ in 0..20 {
        a.port.pause();
        flow.send(&mut a.tx, 10).unwrap();
        a.port.resume().unwrap();
        carry(&mut flow, &mut a.tx, &mut b.rx, 100, || {});
    }
    is_over.store(true, SeqCst);
    drop(a);
    event_loop.join().unwrap();
}

#[test]
fn a_paused_guest_is_left_alone_and_carries_on_from_its_positions_on_another_switch() {
    for features in [SPLIT, PACKED] {
        let (switch, mut poller) = Switch::polled().unwrap();
        let ([mut a, mut b], mut flow) = (pair(&switch, features), flow());
        carry(&mut flow, &mut a.tx, &mut b.rx, 300, || _ = poller.step());
        a.port.pause();
        b.port.pause();
        // A ring has 256 descriptors, so a packed one's wrap counter is down.
        let position = if features == PACKED { 300 - 256 } else { 300 };
        assert_eq!(
            (a.port.position(1), b.port.position(0), b.port.position(2)),
            (Some(position), Some(position), None)
        );

        flow.send(&mut a.tx, 10).unwrap();
        let before = [&a, &b].map(|vm| vm.ram.span().to_vec());
        until(|| poller.step().is_none());
        assert!(before == [&a, &b].map(|vm| vm.ram.span().to_vec()));

        let other = Switch::new().unwrap();
        for vm in [&mut b, &mut a] {
            let mut port = other.add_port("moved", lend(&vm.ram, &Arc::default())).unwrap();
            for (index, queue) in (0..).zip(vm.queues.clone()) {
                port.start_queue(index, vm.features, queue.at(vm.port.stop_queue(index).unwrap())).unwrap();
            }
            vm.port = port;
        }
        carry(&mut flow, &mut a.tx, &mut b.rx, 300, || {});
    }
}

#[test]
fn memory_is_replaced_under_traffic_and_let_go_of_at_once() {
    let (switch, mut poller) = Switch::polled().unwrap();
    let ([mut a, mut b], witness) = (pair(&switch, PACKED), Arc::default());
    carry(&mut flow(), &mut a.tx, &mut b.rx, 3000, || {
        poller.step();
        a.port.set_memory(lend(&a.ram, &witness)).unwrap();
        b.port.set_memory(lend(&b.ram, &witness)).unwrap();
        assert_eq!(Arc::strong_count(&witness), 3);
    });
    drop((a, b));
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn every_page_that_the_switch_writes_is_marked_dirty() {
    for features in [SPLIT, PACKED] {
        let (switch, mut poller) = Switch::polled().unwrap();
        let ([mut a, mut b], mut flow) = (pair(&switch, features), flow());
        let pages = Arc::new(Mutex::new(BTreeSet::new()));
        let (marked, page) = (pages.clone(), |address| (address - RAM_AT) as usize / PAGE);
        let mark = move |address, len| marked.lock().unwrap().extend(page(address)..=page(address + len - 1));
        b.port.track_dirty_pages(mark).unwrap();

        pages.lock().unwrap().clear();
        let before = b.ram.span().to_vec();
        flow.send(&mut a.tx, 40).unwrap();
        until(|| poller.step().is_none());
        let after = b.ram.span().to_vec();
        let changed = (0..RAM_LEN / PAGE).filter(|page| before[page * PAGE..][..PAGE] != after[page * PAGE..][..PAGE]);
        let (changed, marked) = (changed.collect::<BTreeSet<_>>(), std::mem::take(&mut *pages.lock().unwrap()));
        assert!(changed.len() > 10 && changed.is_subset(&marked) && marked.len() < changed.len() + 8, "{marked:?}");

        b.port.stop_tracking_dirty_pages().unwrap();
        carry(&mut flow, &mut a.tx, &mut b.rx, 100, || _ = poller.step());
        assert_eq!((pages.lock().unwrap().len(), Arc::strong_count(&pages)), (0, 1));
    }
}

#[test]
fn interrupts_come_by_callback_or_by_eventfd_when_the_guest_asks_for_them() {
    let (switch, mut poller) = Switch::polled().unwrap();
    let ([mut a, mut b], mut flow) = (pair(&switch, SPLIT), flow());
    let (calls, irqfd) = (Arc::new(AtomicUsize::new(0)), eventfd(0, EventfdFlags::NONBLOCK).unwrap());
    let counter = calls.clone();
    let receive = b.queues[0].clone().interrupt_by_callback(move || _ = counter.fetch_add(1, SeqCst));
    b.port.start_queue(0, SPLIT, receive).unwrap();
    a.port.start_queue(1, SPLIT, a.queues[1].clone().interrupt_by_eventfd(&irqfd).unwrap()).unwrap();

    assert!(b.rx.ring.enable_interrupts() && a.tx.ring.enable_interrupts());
    for _ in 0..3 {
        flow.send(&mut a.tx, 1).unwrap();
        until(|| poller.step().is_none());
    }
    let mut count = [0; 8];
    rustix::io::read(&irqfd, &mut count).unwrap();
    assert_eq!((calls.load(SeqCst), u64::from_ne_bytes(count)), (1, 1));
}

#[test]
fn a_bad_guest_stops_its_own_port_until_it_is_reset() {
    let switch = Switch::new().unwrap();
    let ([mut a, mut b], mut bad) = (pair(&switch, SPLIT), Vm::boot(&switch, SPLIT));
    bad.tx.ring.add(&[DriverDescriptor { address: 0x1000, len: 100, flags: 0 }], DriverTx::FOREIGN);
    bad.tx.ring.publish();
    until(|| bad.port.report().fault.is_some_and(|cause| cause.contains("outside the guest's memory")));
    carry(&mut flow(), &mut a.tx, &mut b.rx, 100, || {});
    bad.port.reset();
    assert_eq!(bad.port.report().fault, None);

    let kick = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
    let refusals = [
        (128, 256, [RAM_AT, RAM_AT + 8192, RAM_AT + 16384], "64 pairs"),
        (0, 100, [RAM_AT, RAM_AT + 8192, RAM_AT + 16384], "power of two"),
        (0, 256, [RAM_AT, RAM_AT + 8192, 0], "outside the guest's memory"),
        (0, 256, [RAM_AT; 3], "overlap"),
    ];
    for (index, size, areas, cause) in refusals {
        let error = bad.port.start_queue(index, SPLIT, Queue::from_addresses(size, areas, &kick).unwrap()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        bad.port.reset();
    }
}

#[test]
fn read_only_regions_of_a_vm_memory_map_are_out_of_a_guests_reach() {
    use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};
    let flags = libc::MAP_ANONYMOUS | libc::MAP_PRIVATE;
    let (switch, kick) = (Switch::new().unwrap(), eventfd(0, EventfdFlags::CLOEXEC).unwrap());
    for (access, is_usable) in [(libc::PROT_READ, false), (libc::PROT_READ | libc::PROT_WRITE, true)] {
        let region = GuestRegionMmap::new(MmapRegion::build(None, 1 << 20, access, flags).unwrap(), GuestAddress(0));
        let memory: GuestMemoryMmap = GuestMemoryMmap::from_regions(vec![region.unwrap()]).unwrap();
        let mut port = switch.add_port("vm", Memory::from_vm_memory(&memory)).unwrap();
        drop(memory);
        let queue = Queue::from_addresses(256, [0, 8192, 16384], &kick).unwrap();
        assert_eq!(port.start_queue(1, SPLIT, queue).is_ok(), is_usable);
    }
}

#[test]
fn a_guest_of_another_process_joins_by_socket_and_no_signal_handler_appears() {
    let handlers = || {
        let handler = |signal| {
            // SAFETY: all zeroes are a valid `sigaction`, and a null action changes nothing.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                action.sa_sigaction
            }
        };
        (1..32).map(handler).collect::<Vec<_>>()
    };
    let (before, folder) = (handlers(), tempfile::tempdir().unwrap());
    let (switch, path) = (Switch::new().unwrap(), folder.path().join("a.sock"));
    let (outside, mut inside) = (switch.add_socket_port("a", &path).unwrap(), Vm::boot(&switch, SPLIT));
    let mut guest = Guest::connect(&path, GuestConfig::default()).unwrap();
    carry(&mut flow(), &mut inside.tx, guest.rx(), 1000, || {});
    until(|| outside.report().tx_frames == 1000);
    assert_eq!(handlers(), before);

    drop(outside);
    guest.connection.wait_for_close().unwrap();
    assert!(!path.exists());
}
