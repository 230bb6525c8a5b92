//! The Debian package under a real systemd, and its hook under Debian's AppArmor profile for libvirtd. All tests share
//! one boot, and run in the order of this file.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, anyhow};
use vuswitch_kvm_bed::{DebianKernel, EmulatedHost, KernelSeries, Transcript, download};
use vuswitch_suite::Debs;

/// What each step may use.
const PRELUDE: &str = r#"
    trap '[ $? = 0 ] || { journalctl --no-pager -n 15 --output cat; dmesg | grep DENIED; }' EXIT
    config=/etc/vuswitch/vuswitch.toml
    eventually() { for _ in $(seq 300); do "$@" && return; sleep 0.3; done; return 1; }
    refuse() { words=$1; shift; if "$@" >/tmp/said 2>&1; then return 1; fi; cat /tmp/said; grep -q -- "$words" /tmp/said; }
    has_port() { vuswitch ports --json | grep -q "\"name\": \"$1\""; }
    is_in_state() { vuswitch port show "$1" --json | grep -q "\"state\": \"$2\""; }
    logged() { journalctl --unit vuswitch --priority "$1" --output cat | grep -q -- "$2"; }
    main_pid() { systemctl show --property MainPID --value vuswitch; }
    domain() {
        echo "<domain type='qemu'><name>$1</name><memory unit='MiB'>16</memory>
            <os><type arch='x86_64' machine='pc'>hvm</type></os>$2</domain>" >/tmp/domain.xml
        virsh --keepalive-interval=0 create --paused /tmp/domain.xml
    }
    wired_domain() {
        domain "$1" "<metadata><ports xmlns='urn:vuswitch:1'><port path='/run/vuswitch/$2' group='kvm'/></ports></metadata>
            <memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>
            <devices><interface type='vhostuser'><source type='unix' path='/run/vuswitch/$2' mode='client'/>
            <mac address='52:54:00:12:34:56'/><model type='virtio'/><rom enabled='no'/></interface></devices>"
    }
"#;

macro_rules! steps {
    ($($name:ident: $script:literal;)+) => {
        const STEPS: &[(&str, &str)] = &[$((stringify!($name), $script)),+];
        $(
            #[test]
            #[ignore = "slow: cargo xtask test --all"]
            fn $name() -> Result<()> {
                SHARED_BOOT.as_ref().map_err(|error| anyhow!("{error:#}"))?.passed(stringify!($name)).map(drop)
            }
        )+
    };
}

steps! {
    installing_the_package_starts_the_service: r#"
        dpkg --no-triggers --install /opt/vuswitch-1.deb
        systemctl is-active vuswitch
        test "$(stat --format %U /proc/$(main_pid))" = vuswitch
        vuswitch port add /run/vuswitch/a.sock,group=kvm
        eventually logged info..info 'running with 0 ports'"#;

    frames_cross_within_the_units_sandbox_under_every_strategy: r#"
        # udev would do this.
        chgrp kvm /dev/kvm-helper
        chmod 660 /dev/kvm-helper
        for strategy in copy remap s2h; do
            for port in x y; do vuswitch port add /run/vuswitch/$port,strategy=$strategy,network=test; done
            echo '9014 100 8' | /opt/paged-blast /run/vuswitch/x /run/vuswitch/y
            vuswitch port show y --json | grep '"tx_frames": [1-9]'
            [ $strategy != remap ] || vuswitch port show y --json | grep '"portable": [1-9]'
            for port in x y; do vuswitch port remove $port; done
        done
        vuswitch port add nat,network=test
        is_in_state nat up
        vuswitch port remove nat"#;

    a_reload_with_a_typo_fails_with_its_line_and_the_next_crash_is_survived: r#"
        printf '[[port]]\npath = "/run/vuswitch/b.sock"\n' >$config
        systemctl reload vuswitch
        has_port b
        echo 'vlna = 10' >>$config
        refuse failed systemctl reload vuswitch
        eventually logged warning 'line 3'
        systemctl kill --signal KILL vuswitch
        eventually logged warning 'has changed since'
        eventually has_port b
        has_port a
        test "$(systemctl show --property NRestarts --value vuswitch)" = 1
        sed -i s/vlna/vlan/ $config
        systemctl restart vuswitch
        vuswitch port show b --json | grep '"vlan": "10"'"#;

    a_socket_that_the_unit_forbids_is_refused_with_the_remedy: r#"
        for folder in /tmp /var/tmp /home /srv; do
            refuse '"/run/vuswitch/t.sock".*ReadWritePaths=' vuswitch port add $folder/t.sock
        done
        cp $config /tmp/good.toml
        printf '[[port]]\npath = "web.sock"\n' >>$config
        refuse /run/vuswitch/web.sock vuswitch check $config
        refuse /run/vuswitch/web.sock vuswitch reload
        cp /tmp/good.toml $config

        install -d -o vuswitch /srv/sockets
        mkdir /etc/systemd/system/vuswitch.service.d
        printf '[Service]\nReadWritePaths=/srv/sockets\n' >/etc/systemd/system/vuswitch.service.d/override.conf
        systemctl daemon-reload
        systemctl restart vuswitch
        vuswitch port add /srv/sockets/t.sock
        test -S /srv/sockets/t.sock"#;

    a_tap_port_works_once_its_remedy_is_followed: r#"
        refuse 'ip tuntap add' vuswitch port add tap:vu0
        sh -c "$(grep -o 'ip tuntap add[^`]*' /tmp/said | head -n 1)"
        vuswitch port add tap:vu0
        eventually is_in_state vu0 up"#;

    a_newer_package_takes_over_in_the_same_process: r#"
        before=$(main_pid)
        dpkg --no-triggers --install /opt/vuswitch-2.deb | grep 'has taken over'
        test "$(main_pid) $(readlink /proc/$before/exe)" = "$before /usr/bin/vuswitch"
        systemctl reload vuswitch
        has_port a"#;

    the_packages_hook_runs_under_the_apparmor_profile: r#"
        for package in apparmor libvirt-daemon-system; do dpkg --extract /opt/$package.deb /tmp/unpacked; done
        cp -r /tmp/unpacked/etc/apparmor.d /etc
        mkdir -p /etc/apparmor.d/local
        touch /etc/apparmor.d/local/usr.sbin.libvirtd
        /tmp/unpacked/sbin/apparmor_parser --skip-cache --replace /etc/apparmor.d/usr.sbin.libvirtd
        systemd-sysusers --inline 'u libvirt-qemu -' 'm libvirt-qemu kvm'
        printf '%s\n' 'security_driver = "none"' 'stdio_handler = "file"' 'namespaces = []' 'cgroup_controllers = []' \
            >/etc/libvirt/qemu.conf
        echo 'auth_unix_rw = "none"' >/etc/libvirt/libvirtd.conf
        # libvirt would probe each of them.
        find /usr/bin -name 'qemu-system-*' ! -name qemu-system-x86_64 -delete
        systemd-run --unit libvirtd --property Type=notify --property KillMode=process \
            --property TimeoutStartSec=600 /usr/sbin/libvirtd
        grep 'libvirtd (enforce)' /proc/$(systemctl show --property MainPID --value libvirtd)/attr/current

        wired_domain web web.sock
        eventually is_in_state libvirt/web/0 connected
        vuswitch port show libvirt/web/0 --json | grep '"mac": "52:54:00:12:34:56"'
        systemctl restart libvirtd
        virsh --keepalive-interval=0 domstate web | grep paused
        is_in_state libvirt/web/0 connected"#;

    a_domain_that_stopped_while_the_switch_was_down_starts_under_a_new_name: r#"
        refuse 'whose domain runs' wired_domain renamed web.sock
        systemctl stop vuswitch
        virsh --keepalive-interval=0 destroy web
        systemctl start vuswitch
        has_port libvirt/web/0
        wired_domain renamed web.sock
        eventually is_in_state libvirt/renamed/0 connected
        virsh --keepalive-interval=0 destroy renamed"#;

    a_hook_and_a_binary_that_were_installed_by_hand_run_under_the_profile: r#"
        mv /usr/bin/vuswitch /usr/local/bin
        cp --remove-destination /usr/bin/vuswitch-libvirt-hook /etc/libvirt/hooks/qemu.d/vuswitch
        wired_domain by-hand by-hand.sock
        eventually is_in_state libvirt/by-hand/0 connected"#;

    a_missing_binary_harms_no_running_domain_and_none_without_metadata: r#"
        mv /usr/local/bin/vuswitch /tmp
        systemctl restart libvirtd
        virsh --keepalive-interval=0 domstate by-hand | grep paused
        domain plain ''
        refuse 'vuswitch.*No such file' wired_domain wired wired.sock"#;

    removing_the_package_stops_the_service: r#"
        dpkg --no-triggers --remove vuswitch
        refuse inactive systemctl is-active vuswitch
        test ! -e /run/vuswitch/control.sock"#;
}

static SHARED_BOOT: LazyLock<Result<Transcript>> = LazyLock::new(boot);

fn boot() -> Result<Transcript> {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let kernel = DebianKernel::fetch(KernelSeries::V6_1, scratch)?;
    let folder = tempfile::tempdir()?;
    let mut machine = EmulatedHost::with_systemd(&kernel)?;
    for revision in [1, 2] {
        machine.add_file(&format!("/opt/vuswitch-{revision}.deb"), &Debs::build(revision, folder.path()).vuswitch)?;
    }
    for package in ["apparmor", "libvirt-daemon-system"] {
        machine.add_file(&format!("/opt/{package}.deb"), &download(package, scratch)?)?;
    }
    machine.add_file("/opt/paged-blast", &vuswitch_suite::example("paged-blast"))?;
    for (name, script) in STEPS.iter() {
        machine.step(name, &format!("{PRELUDE}set -x{script}"));
    }
    machine.deadline(Duration::from_secs(1800));
    let transcript = machine.run()?;
    println!("{transcript}");
    Ok(transcript)
}
