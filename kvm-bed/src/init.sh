#!/bin/busybox sh
# The emulated host's first process: runs each step, then powers off.
/bin/busybox --install -s /bin
export PATH=/usr/local/bin:/bin
mkdir -p /dev /proc /sys /tmp
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t debugfs debug /sys/kernel/debug
mount -t cgroup2 cgroup /sys/fs/cgroup
exec </dev/null >/dev/ttyS1 2>&1

if [ -e /shared ]; then
    for driver in $(cat /drivers/order); do insmod "/drivers/$driver.ko"; done
    number=0
    while read -r folder; do
        mkdir -p "/host$folder"
        mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 shared$number "/host$folder" || poweroff -f
        number=$((number + 1))
    done </shared
fi
[ ! -e /bin/boot_systemd ] || exec boot_systemd

load_kvm && run_steps /steps
poweroff -f
