#!/bin/sh -e
# Undoes load_helper and load_kvm.
unload kvm_helper
echo 0 >/sys/devices/system/cpu/cpu1/online
kill "$(pidof keep_vm)"
unload kvm_amd
unload kvm
