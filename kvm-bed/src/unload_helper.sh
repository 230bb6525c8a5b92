#!/bin/sh -e
# Unloads the helper. Fails if it stays in use, as after a leak of an area or a view.
[ -d /sys/module/kvm_helper ] || exit 0
# The kernel may close a dead process's files a little later.
for _ in $(seq 300); do
    [ "$(cat /sys/module/kvm_helper/refcnt)" = 0 ] && break
    sleep 0.1
done
rmmod kvm_helper
