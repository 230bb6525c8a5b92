#!/bin/sh -e
# unload MODULE: fails if it stays in use, as after a leak of an area, a view or a VM.
[ -d "/sys/module/$1" ] || exit 0
# The kernel may close a dead process's files a little later.
for _ in $(seq 300); do
    [ "$(cat "/sys/module/$1/refcnt")" = 0 ] && break
    sleep 0.1
done
rmmod "$1"
