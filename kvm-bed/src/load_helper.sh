#!/bin/sh -e
# load_helper [--without-flush] [PARAMETER=VALUE]...: loads the helper afresh.
module=helper
if [ "$1" = --without-flush ]; then
    module=helper-without-flush
    shift
fi
unload kvm_helper
insmod "/modules/$module.ko" "$@"
