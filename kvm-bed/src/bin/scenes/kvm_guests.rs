//! Two KVM guests under stock QEMU, each running `rom/guest.c`.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::time::Duration;

use vuswitch_guest_driver::{DriverBytes, DriverRegion, PAGE};
use vuswitch_suite::{Rig, TestCase, TestSwitch, tests, within};

const PATIENCE: Duration = Duration::from_secs(120);
/// Of a batch, until two in a row have the expected cost.
const TRIES: u32 = 12;
const RAM: usize = 4 << 20;
const MAILBOX: usize = 0x10000;
const POST: u32 = 1;
const SEND: u32 = 2;
const RECEIVE: u32 = 3;

pub fn all() -> Vec<TestCase> {
    tests![strangers_swap_portably, strangers_swap_in_place, one_tenants_pages_move_whole]
}

/// So many frames of one length.
#[derive(Clone, Copy)]
struct FrameBurst(u32, u32);

const ONE_PAGE: FrameBurst = FrameBurst(32, 1514);
const THREE_PAGES: FrameBurst = FrameBurst(8, 9014);

impl FrameBurst {
    fn pages(self) -> u64 {
        (self.0 * (12 + self.1).div_ceil(PAGE as u32)).into()
    }
}

struct KvmGuest {
    port: &'static str,
    qemu: Child,
    mailbox: DriverBytes,
}

impl KvmGuest {
    fn start(switch: &TestSwitch, port: &'static str, [own, peer]: [u32; 2]) -> Self {
        let path = switch.folder().join(format!("{port}.ram"));
        let ram = File::options().read(true).write(true).create_new(true).open(&path).expect("a file for the RAM");
        ram.set_len(RAM as u64).expect("room for the RAM");
        let mailbox = DriverRegion::map(ram.into(), 0, 0, RAM).expect("the RAM maps").span().part(MAILBOX, PAGE);
        mailbox.store32(4, own);
        mailbox.store32(8, peer);
        let arguments = format!(
            "-accel kvm -nodefaults -display none -no-reboot -bios /guest.rom -global kvm-apic.vapic=off \
             -machine pc,smm=off,memory-backend=ram -m {RAM}B \
             -object memory-backend-file,id=ram,mem-path={},size={RAM},share=on \
             -object memory-backend-file,id=area,mem-path=/dev/kvm-helper,size=2M,share=on \
             -device ivshmem-plain,memdev=area,addr=4 \
             -chardev socket,id=socket,path={} -netdev vhost-user,id=net,chardev=socket \
             -device virtio-net-pci,netdev=net,addr=3,vectors=0,romfile=",
            path.display(),
            switch.socket(port).display()
        );
        let qemu = Command::new("qemu-system-x86_64").args(arguments.split(' ')).spawn().expect("QEMU starts");
        Self { port, qemu, mailbox }
    }

    /// Returns how many bytes outside the frames came from the other guest.
    fn order(&mut self, order: u32, FrameBurst(frames, len): FrameBurst, seed: u32) -> u64 {
        for (offset, word) in [(12, frames), (16, len), (20, seed), (0, order)] {
            self.mailbox.store32(offset, word);
        }
        within(PATIENCE, &format!("guest {} carries out order {order}", self.port), || {
            assert_eq!(self.qemu.try_wait().expect("QEMU is our child"), None, "QEMU ended");
            (self.mailbox.load32(0) == 0).then_some(())
        });
        assert_eq!(self.mailbox.load32(24), 0, "guest {} got wrong bytes", self.port);
        self.mailbox.load32(28).into()
    }

    /// KVM's counts of nested faults and TLB flushes.
    fn costs(&self) -> [u64; 2] {
        let prefix = format!("{}-", self.qemu.id());
        let mut folders = fs::read_dir("/sys/kernel/debug/kvm").expect("debugfs is mounted").flatten();
        let folder = folders.find(|it| it.file_name().to_string_lossy().starts_with(&prefix)).expect("KVM has the VM");
        ["pf_taken", "remote_tlb_flush_requests"]
            .map(|name| fs::read_to_string(folder.path().join(name)).expect(name).trim().parse().expect("a number"))
    }
}

impl Drop for KvmGuest {
    fn drop(&mut self) {
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}

/// What one batch did to its sender and to its receiver.
struct BurstEffects {
    costs: [[u64; 2]; 2],
    foreign_bytes: [u64; 2],
}

fn transfer([from, to]: &mut [KvmGuest; 2], batch: FrameBurst, seed: u32) -> BurstEffects {
    to.order(POST, batch, seed);
    let before = [from.costs(), to.costs()];
    let foreign_bytes = [from.order(SEND, batch, seed), to.order(RECEIVE, batch, seed)];
    let after = [from.costs(), to.costs()];
    BurstEffects { costs: [0, 1].map(|vm| [0, 1].map(|kind| after[vm][kind] - before[vm][kind])), foreign_bytes }
}

/// Sends each kind of batch each way. `faults` is the cost of a page to each guest.
///
/// Each swap flushes, so one flush also shows that the batch took one ioctl.
fn exchange(switch: &TestSwitch, path: &str, faults: u64, foreign_bytes: fn(FrameBurst) -> [u64; 2]) {
    let mut vms = [KvmGuest::start(switch, "a", [0xaa, 0xbb]), KvmGuest::start(switch, "b", [0xbb, 0xaa])];
    for vm in &mut vms {
        vm.order(POST, FrameBurst(0, 0), 0);
        switch.wait_for_state(vm.port, "up");
    }
    for _ in 0..2 {
        for batch in [ONE_PAGE, THREE_PAGES] {
            let swapped = |port| switch.port(port).swapped.get(path).copied().unwrap_or(0);
            let mut seen = Vec::new();
            // A page's first swap costs more, and so does one made while QEMU changes its own mappings.
            let has_cost_least = (0..TRIES).any(|seed| {
                let before = swapped(vms[1].port);
                let effects = transfer(&mut vms, batch, seed);
                assert_eq!(effects.foreign_bytes, foreign_bytes(batch));
                seen.push((effects.costs, swapped(vms[1].port) - before));
                seen.ends_with(&[([[faults * batch.pages(), 1]; 2], batch.0.into()); 2])
            });
            assert!(has_cost_least, "each try's faults and flushes, and frames swapped {path}: {seen:?}");
        }
        assert_eq!(switch.port(vms[1].port).copied, [].into());
        vms.reverse();
    }
}

fn strangers_swap_portably(rig: &Rig) {
    exchange(&rig.switch(&["a", "b"]), "portable", 1, |_| [0, 0]);
}

fn strangers_swap_in_place(rig: &Rig) {
    exchange(&rig.switch(&["a,tenant=one", "b,tenant=other"]), "in_place", 0, |_| [0, 0]);
}

/// The sender finds none of its frames in its pages, and the receiver all that lay around them. No copy does that.
fn one_tenants_pages_move_whole(rig: &Rig) {
    exchange(&rig.switch(&["a,tenant=one", "b,tenant=one"]), "in_place", 0, |batch| {
        let all = batch.pages() * PAGE as u64;
        [all, all - u64::from(batch.0 * (12 + batch.1))]
    });
}
