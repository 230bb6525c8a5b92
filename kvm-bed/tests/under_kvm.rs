//! QEMU 10 under KVM, with a Linux guest. Only there does a kick come by an ioeventfd, and an interrupt go by an irqfd.

use std::path::Path;

use anyhow::Result;
use vuswitch_kvm_bed::{DebianKernel, EmulatedHost, KernelSeries};

/// Answers each connection with the hash of the 500,000 bytes that it brings.
const GUEST_INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
for driver in $(grep -E 'virtio|failover' /drivers/order | grep -v 9p); do insmod /drivers/$driver.ko; done
ifconfig eth0 192.0.2.1 up
while :; do nc -l -p 5000 -e sh -c 'head -c 500000 | md5sum'; done"#;

const PRELUDE: &str = r#"
    cd /tmp
    trap '[ $? = 0 ] || { tail -n 20 switch.log qemu.log guest.log trace; vuswitch ports; }' EXIT
    eventually() { for _ in $(seq 200); do "$@" && return; sleep 1; done; return 1; }
    start_switch() {
        vuswitch run --port a.sock --port tap:vu0 "$@" 2>>switch.log &
        echo $! >switch.pid
        eventually vuswitch ports >/dev/null 2>&1
    }
    crash() { kill -KILL $(cat switch.pid); eventually test ! -e /proc/$(cat switch.pid); }
    send_file() { timeout 120 nc 192.0.2.1 5000 <file >hash; }
    # An irqfd injects the interrupt in the thread that signals it. A write that an ioeventfd takes never reaches QEMU.
    check_traffic() {
        eventually ping -q -c 1 -W 2 192.0.2.1 >/dev/null
        eventually send_file
        test "$(cat hash)" = "$(md5sum <file)"
        echo >/sys/kernel/debug/tracing/trace
        for _ in $(seq 20); do ping -q -c 1 -W 60 192.0.2.1 >/dev/null; done
        cp /sys/kernel/debug/tracing/trace trace
        test "$(grep -c 'worker.*kvm_msi_set_irq' trace)" -ge 10
        test "$(grep -c 'kvm_userspace_exit.*MMIO' trace)" = 0
    }
"#;

const BOOT: &str = r#"
    mkdir -p guest/bin
    cp /bin/busybox guest/bin
    cp -r /drivers guest
    cp /guest-init guest/init
    (cd guest; find . | cpio -o -H newc) >initramfs
    head -c 500000 /dev/urandom >file
    tunctl -t vu0
    ifconfig vu0 192.0.2.9 up
    start_switch

    ln -s "/host$(cat /shared)" /qemu
    QEMU_MODULE_DIR=/qemu/lib/x86_64-linux-gnu/qemu qemu-system-x86_64 -L /qemu/share/qemu -L /qemu/share/seabios \
        -accel kvm -cpu host -m 160 -nodefaults -display none -no-reboot -serial file:guest.log \
        -object memory-backend-memfd,id=ram,size=160M,share=on -machine memory-backend=ram \
        -chardev socket,id=c,path=a.sock,reconnect-ms=500 -netdev vhost-user,id=n,chardev=c \
        -device virtio-net-pci,netdev=n,romfile= -kernel /vmlinuz -initrd initramfs \
        -append 'console=ttyS0 quiet nosoftlockup no_timer_check mitigations=off cryptomgr.notests' 2>qemu.log &
    for event in kvm_msi_set_irq kvm_userspace_exit; do echo 1 >/sys/kernel/debug/tracing/events/kvm/$event/enable; done"#;

#[test]
#[ignore = "slow: cargo xtask test --all"]
fn a_kvm_guest_is_kicked_and_interrupted_past_qemu_also_after_an_upgrade_and_a_crash() -> Result<()> {
    let kernel = DebianKernel::fetch(KernelSeries::V6_1, Path::new(env!("CARGO_TARGET_TMPDIR")))?;
    let qemu = vuswitch_suite::qemu_10_root().canonicalize()?;
    let mut machine = EmulatedHost::without_helper(&kernel)?;
    machine.share(&qemu.join("usr"))?;
    machine.add_program(&qemu.join("usr/bin/qemu-system-x86_64"))?;
    machine.add_program(vuswitch_suite::binary())?;
    machine.add_file("/vmlinuz", &kernel.image())?;
    machine.add_script("/guest-init", GUEST_INIT)?;

    let steps = [
        ("boot", BOOT),
        ("upgrade", "vuswitch upgrade"),
        ("crash", "crash; start_switch"),
        // A setter's sandbox has to suit this older kernel too.
        ("setter", "crash; start_switch --strategy s2h"),
    ];
    for (name, script) in steps.iter() {
        machine.step(name, &format!("{PRELUDE}{script}\ncheck_traffic"));
    }
    let transcript = machine.run()?;
    println!("{transcript}");
    steps.iter().try_for_each(|(name, _)| transcript.passed(name).map(drop))?;
    transcript.kernel_was_content()
}
