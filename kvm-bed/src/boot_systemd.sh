#!/bin/sh -e
# Makes a root of the real host's shared folders, whose changes stay in memory, and has systemd run the steps there.
for module in irqbypass kvm helper; do insmod /modules/$module.ko; done
mkdir /new
mount -t tmpfs -o mode=755 root /new
cd /new
while read -r folder; do
    mkdir -p ".$folder" ".changes$folder/upper" ".changes$folder/work"
    changes=/new/.changes$folder
    mount -t overlay -o "lowerdir=/host$folder,upperdir=$changes/upper,workdir=$changes/work" overlay ".$folder"
done </shared
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
mkdir -p dev proc sys run home root srv opt var/log
mkdir -m 1777 tmp var/tmp
ln -s /run var/run
cp -a /steps /bin/run_steps /opt/* opt

# Nothing that the real host has set up may start, and no hardware needs looking after.
rm -rf etc/systemd/system etc/fstab etc/machine-id usr/sbin/policy-rc.d
mkdir etc/systemd/system
echo 0123456789abcdef0123456789abcdef >etc/machine-id
for unit in systemd-udevd systemd-udev-trigger systemd-modules-load systemd-sysctl systemd-binfmt ldconfig \
    systemd-journal-catalog-update systemd-hwdb-update kmod-static-nodes apparmor; do
    ln -s /dev/null etc/systemd/system/$unit.service
done
# udev would do this.
chmod 666 /dev/net/tun
cat >etc/systemd/system/steps.service <<'END'
[Service]
ExecStart=/bin/sh -c '/opt/run_steps /opt/steps >/dev/ttyS1 2>&1; poweroff --force --force'
END
mount --move /dev dev
# The shared folders stay mounted in the old root, which `switch_root` does not descend into.
exec switch_root /new /lib/systemd/systemd --unit=steps.service --show-status=no <dev/null >dev/console 2>&1
