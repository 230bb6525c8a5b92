# What every guest's image is made with. The current folder's root/ has the guest's own scripts.
mkdir result

unpack() { # KERNEL_PACKAGE
    if ! apt-get -o Acquire::Retries=3 download "$1" busybox-static ethtool libc6 libmnl0; then
        echo "$1 and Debian's tools could not be downloaded: run 'apt-get update' as root, and try again" >&2
        exit 1
    fi
    for package in *.deb; do dpkg -x "$package" debian; done
}

take() { # FOLDER NAME...
    folder=root/$1
    shift
    mkdir -p "$folder"
    for name; do find debian -name "$name" -not -path '*/share/*' -not -path '*/etc/*' -not -lname '/*' -exec cp -L {} "$folder" \; -quit; done
}

pack() { # KERNEL_RELEASE MODULE...
    release=$1
    shift
    take bin busybox ethtool
    take lib64 ld-linux-x86-64.so.2
    take lib libc.so.6 libm.so.6 libmnl.so.0
    # Newer kernels have some of these built in, and compress the rest.
    for module in failover net_failover virtio_net "$@"; do take "lib/modules/$release" "$module.ko*"; done
    find root -name '*.ko.xz' -exec xz -d {} +
    # These would slow every boot.
    root/bin/busybox depmod -b "$PWD/root" "$release"
    for program in $(root/bin/busybox --list); do [ -e "root/bin/$program" ] || ln -s busybox "root/bin/$program"; done
    (cd root && find . | cpio --quiet -o -H newc -R 0:0) >result/initramfs
}
