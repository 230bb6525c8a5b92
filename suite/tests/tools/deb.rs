//! The Debian package, installed by dpkg in a private root. No systemd runs there.

use std::thread;

use vuswitch_guest_driver::{Guest, GuestConfig, traffic};
use vuswitch_suite::{Debs, PrivateRoot, Rig, TestCase, eventually, tests};

pub fn all() -> Vec<TestCase> {
    tests![
        the_package_installs_a_working_system_and_leaves_no_hook_behind,
        the_guests_package_has_a_unit_and_finds_its_library,
        commands_look_for_a_switch_in_the_documented_order_and_the_hook_only_for_the_service,
        check_refuses_a_socket_that_the_service_could_not_make,
        after_a_crash_the_service_starts_from_the_config_that_it_last_accepted,
        installing_a_newer_package_upgrades_the_running_switch_in_place,
    ]
}

/// Containers tell dpkg to leave out documentation, and triggers would only rebuild this system's indexes.
const INSTALL: &str = r#"dpkg --path-include='*' --no-triggers --install "$1" 2>&1"#;
const DROP_INS: &str = "/etc/systemd/system/vuswitch.service.d";
/// Does what systemd would: makes the unit's folders, and runs its command as its user.
const START_UNIT: &str = r#"
    unit() { sed -n "s/^$1=//p" /lib/systemd/system/vuswitch.service; }
    install -d -o "$(unit User)" "/run/$(unit RuntimeDirectory)" "/var/lib/$(unit StateDirectory)" "$1"
    RUNTIME_DIRECTORY="/run/$(unit RuntimeDirectory)" setpriv --reuid "$(unit User)" --regid "$(unit User)" --groups "$(unit SupplementaryGroups)" --no-new-privs \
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
        "zgrep '^.TH' /usr/share/man/man1/vuswitch.1.gz; zgrep '^.TH' /usr/share/man/man5/vuswitch.toml.5.gz",
        "test -s /usr/share/vuswitch/alerts.yml -a -s /usr/share/doc/vuswitch/recipes/lab.md",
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

fn the_guests_package_has_a_unit_and_finds_its_library(_: &Rig) {
    let folder = tempfile::tempdir().unwrap();
    let root = PrivateRoot::new(&[folder.path()]);
    root.run(INSTALL, &[&Debs::build_guest(folder.path())]);
    for check in [
        "systemd-analyze verify --man=no vuswitch-guest.service; systemctl is-enabled vuswitch-guest",
        "vuswitch-guest run -- cat /proc/self/maps | grep /usr/lib/vuswitch-guest/libvuswitch_preload.so",
        "dpkg --no-triggers --purge vuswitch-guest; ! test -L /etc/systemd/system/multi-user.target.wants/vuswitch-guest.service",
    ] {
        root.run(check, &[]);
    }
}

/// A private root with the package installed, and the folder that it shares.
fn installed() -> (PrivateRoot, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let root = PrivateRoot::new(&[folder.path()]);
    root.run(INSTALL, &[&Debs::build(1, folder.path()).vuswitch]);
    (root, folder)
}

/// Waits until the switch that `command` reaches has a port of that name.
#[track_caller]
fn expect_port(root: &PrivateRoot, command: &str, name: &str) {
    let lists_it = || root.run(&format!("{command} ports --json || true"), &[]).contains(&format!("\"{name}\""));
    eventually(&format!("`{command}` reaches the switch of port {name}"), lists_it);
}

fn configure(root: &PrivateRoot, port: &str) {
    root.run(r#"printf '[[port]]\n%s\n' "$1" >/etc/vuswitch/vuswitch.toml"#, &[port.as_ref()]);
}

fn commands_look_for_a_switch_in_the_documented_order_and_the_hook_only_for_the_service(_: &Rig) {
    const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups vuswitch";
    const IN_SESSION: &str = "XDG_RUNTIME_DIR=/run/session vuswitch";
    let (root, folder) = installed();
    configure(&root, "path = '/run/vuswitch/service.sock'");
    root.run(START_UNIT, &[folder.path()]);
    expect_port(&root, "vuswitch", "service");
    assert!(root.run(&format!("! {AS_NOBODY} ports 2>&1"), &[]).contains("only the user who runs it"));

    root.run("mkdir /run/session", &[]);
    for (command, port) in [("vuswitch", "stray"), (IN_SESSION, "session"), (AS_NOBODY, "own")] {
        root.run(&format!("{command} run --port /tmp/{port} >/tmp/{port}.log 2>&1 &"), &[]);
        eventually("it runs", || root.run(&format!("cat /tmp/{port}.log || true"), &[]).contains("running"));
    }
    expect_port(&root, "vuswitch", "service");
    expect_port(&root, IN_SESSION, "session");
    expect_port(&root, AS_NOBODY, "own");
    root.run("grep 'another switch runs at \"/run/vuswitch/control.sock' /tmp/stray.log", &[]);

    let hook = r#"echo "<domain><metadata><ports xmlns='urn:vuswitch:1'><port path='$1'/></ports></metadata>
        <devices><interface type='vhostuser'><source path='$1'/></interface></devices></domain>" |
        XDG_RUNTIME_DIR=/run/session /etc/libvirt/hooks/qemu.d/vuswitch web prepare begin -"#;
    root.run(hook, &["/run/vuswitch/web.sock".as_ref()]);
    expect_port(&root, "vuswitch", "libvirt/web/0");
}

fn check_refuses_a_socket_that_the_service_could_not_make(_: &Rig) {
    const CHECK: &str = "vuswitch check /etc/vuswitch/vuswitch.toml 2>&1";
    let (root, _folder) = installed();
    for path in ["web.sock", "/tmp/web.sock", "stream:/srv/web.sock", "/run/vuswitch2/web.sock"] {
        configure(&root, &format!("path = '{path}'"));
        let complaint = root.run(&format!("! {CHECK}"), &[]);
        assert!(complaint.contains("line 1") && complaint.contains("\"/run/vuswitch/web.sock\""), "{complaint}");
        root.run("cp /etc/vuswitch/vuswitch.toml /tmp/other.toml; vuswitch check /tmp/other.toml", &[]);
    }
    root.run(r#"mkdir "$1"; printf '[Service]\nReadWritePaths=-/srv\n' >"$1/override.conf""#, &[DROP_INS.as_ref()]);
    for port in
        ["path = '/var/run/vuswitch/a'", "path = '/srv/a'", "path = '/tmp/a'\nsocket = 'connect'", "path = 'nat'"]
    {
        configure(&root, port);
        root.run(CHECK, &[]);
    }
}

fn after_a_crash_the_service_starts_from_the_config_that_it_last_accepted(_: &Rig) {
    const RELOAD: &str = r#"$(sed -n s/^ExecReload=//p /lib/systemd/system/vuswitch.service) 2>&1"#;
    let (root, folder) = installed();
    let restart = |signal: &str| {
        root.run(&format!("kill -{signal} $(cat /run/pid)"), &[]);
        // Nobody reaps it here, and its last thread has the sockets.
        let threads = || root.run("ls /proc/$(cat /run/pid)/task/*/fd 2>/dev/null || true", &[]);
        eventually("the switch ends", || threads().is_empty());
        root.run(START_UNIT, &[folder.path()]);
    };
    configure(&root, "path = '/run/vuswitch/first'");
    root.run(START_UNIT, &[folder.path()]);
    expect_port(&root, "vuswitch", "first");
    configure(&root, "path = '/run/vuswitch/second'");
    root.run(RELOAD, &[]);
    // As after an upgrade from the first release.
    root.run("cp /run/vuswitch/accepted.toml /tmp; rm /run/vuswitch/accepted.toml; vuswitch upgrade", &[]);
    root.run("vuswitch ports; cmp /tmp/accepted.toml /run/vuswitch/accepted.toml; grep second /tmp/accepted.toml", &[]);
    for (mistake, complaint) in [("path = '/run/vuswitch/a'\nvlna = 1", "line 3"), ("path = 'a'", "ReadWritePaths=")] {
        configure(&root, mistake);
        let said = root.run(&format!("! {RELOAD}"), &[]);
        assert!(said.contains(complaint), "{said}");
        restart("KILL");
        expect_port(&root, "vuswitch", "second");
        eventually("the log says so", || root.run(r#"cat "$1/log""#, &[folder.path()]).contains("has changed since"));
    }
    configure(&root, "path = '/run/vuswitch/third'");
    restart("TERM");
    expect_port(&root, "vuswitch", "third");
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
        Guest::connect(socket, GuestConfig::default()).unwrap()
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
