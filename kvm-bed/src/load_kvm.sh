#!/bin/sh -e
# load_kvm [PARAMETER=VALUE]...: loads KVM, and only then starts the second processor: see keep_vm.c.
for module in $(cat /modules/order); do
    [ -d "/sys/module/$(echo "$module" | tr - _)" ] && continue
    [ "$module" = kvm ] && parameters="$*" || parameters=
    insmod "/modules/$module.ko" $parameters
done
keep_vm
echo 1 >/sys/devices/system/cpu/cpu1/online
