//! The Debian package, installed by dpkg in a private root. No systemd runs there.

use std::thread;

use vuswitch_guest_driver::{Config, Guest, traffic};
use vuswitch_suite::{Debs, PrivateRoot, Rig, Test, eventually, tests};

pub fn all() -> Vec<Test> {
    tests![
        the_package_installs_a_working_system_and_leaves_no_hook_behind,
        installing_a_newer_package_upgrades_the_running_switch_in_place,
    ]
}

/// Containers tell dpkg to leave out documentation, and triggers would only rebuild this system's indexes.
const INSTALL: &str = r#"dpkg --path-include='*' --no-triggers --install "$1" 2>&1"#;
/// Does what systemd would: makes the unit's folders, and runs its command as its user.
const START_UNIT: &str = r#"
    unit() { sed -n "s/^$1=//p" /lib/systemd/system/vuswitch.service; }
    install -d -o "$(unit User)" "/run/$(unit RuntimeDirectory)" "/var/lib/$(unit StateDirectory)" "$1"
    setpriv --reuid "$(unit User)" --regid "$(unit User)" --groups "$(unit SupplementaryGroups)" --no-new-privs \
        $(unit ExecStart) >"$1/log" 2>&1 &
    echo $! >/run/pid"#;

fn the_package_installs_a_working_system_and_leaves_no_hook_behind(_: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let (debs, root) = (Debs::build(1, folder.path()), PrivateRoot::new(&[folder.path()]));
    root.run(INSTALL, &[&debs.vuswitch]);
    for check in [
        "test -z \"$(dpkg --verify vuswitch)\"",
        "dpkg-query --show --showformat='${Depends}' vuswitch | grep 'libc6 (>= '",
        "id vuswitch",
        "systemd-analyze verify --man=no vuswitch.service",
        "test -e /etc/systemd/system/multi-user.target.wants/vuswitch.service",
        "vuswitch check /etc/vuswitch/vuswitch.toml | grep 'with 0 ports'",
        "sed -n '3,$s/^# //p' /etc/vuswitch/vuswitch.toml >/tmp/example; vuswitch check /tmp/example | grep 'with 1 port'",
        "echo '<domain/>' | /etc/libvirt/hooks/qemu.d/vuswitch guest prepare begin -",
        "zgrep '^.TH' /usr/share/man/man1/vuswitch.1.gz",
        "bash -c '. /usr/share/bash-completion/completions/vuswitch; complete -p vuswitch'",
        "cd /usr/share/doc/vuswitch; test -s copyright -a -s LICENSE-MIT -a -s LICENSE-APACHE",
        // A choice of the administrator's outlasts an upgrade.
        "systemctl disable vuswitch; dpkg --no-triggers --install \"$1\"; ! systemctl is-enabled vuswitch",
        "dpkg --no-triggers --remove vuswitch; test -e /etc/vuswitch; ! test -L /etc/libvirt/hooks/qemu.d/vuswitch",
        "dpkg --no-triggers --purge vuswitch; ! test -e /etc/vuswitch",
    ] {
        root.run(check, &[&debs.vuswitch]);
    }
}

fn installing_a_newer_package_upgrades_the_running_switch_in_place(_: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = [1, 2].map(|revision| Debs::build(revision, folder.path()).vuswitch);
    let root = PrivateRoot::new(&[folder.path()]);
    root.run(INSTALL, &[&old]);
    root.run(START_UNIT, &[folder.path()]);
    eventually("the switch answers", || root.run("vuswitch ports --json || true", &[]).starts_with('['));
    let [mut a, mut b] = ["copy", "s2h"].map(|strategy| {
        let socket = folder.path().join(format!("{strategy}.sock"));
        root.run(&format!(r#"vuswitch port add "$1,strategy={strategy},group=kvm""#), &[&socket]);
        Guest::connect(socket, Config::default()).unwrap()
    });
    let ports_up = || root.run("vuswitch ports --json", &[]).matches(r#""state": "up""#).count();
    eventually("both ports are up", || ports_up() == 2);

    let mut frames_by_then = None;
    let (report, said) = thread::scope(|scope| {
        let dpkg = scope.spawn(|| root.run(INSTALL, &[&new]));
        let report = traffic::exchange_while(&mut a, &mut b, 700, |report| {
            thread::sleep(std::time::Duration::from_millis(1));
            !dpkg.is_finished() || report.frames < *frames_by_then.get_or_insert(report.frames) + 5000
        });
        (report.unwrap(), dpkg.join().unwrap())
    });
    assert!(said.contains("has taken over"), "{said}");
    assert!(frames_by_then.is_some_and(|frames| report.frames >= frames + 5000), "{report:?}");
    assert_eq!((report.lost, report.corrupt, ports_up()), (0, 0, 2));
    // Were it still the old file, the link would end in "(deleted)".
    assert_eq!(root.run("readlink /proc/$(cat /run/pid)/exe", &[]), "/usr/bin/vuswitch\n");
    root.run(r#"! grep disconnected "$1/log""#, &[folder.path()]);
}
