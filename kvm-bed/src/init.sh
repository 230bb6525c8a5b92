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

load_kvm || poweroff -f

for step in /steps/*; do
    echo "@@begin"
    sh -e "$step"
    printf '\n@@end %d\n' $?
done

# Changing the line's settings waits until all output has left.
stty -F /dev/ttyS1 -echo
poweroff -f
