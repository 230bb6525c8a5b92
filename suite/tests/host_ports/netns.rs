//! Ports in other network namespaces, and `vuswitch exec`.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, kill_process};
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{Rig, Signal, TestCase, TestSwitch, binary, eventually, tests};

use crate::gateway::world::{GatewayWorld, SERVER, in_world, succeeds};
use crate::host::*;

pub fn all() -> Vec<TestCase> {
    tests![
        an_ordinary_user_joins_two_namespaces_of_their_own_and_their_ends_are_noticed,
        a_named_namespace_is_waited_for_and_takes_the_defaults_of_a_guest,
        what_is_no_namespace_or_anothers_is_refused,
        exec_reaches_a_guest_by_name_without_privilege_and_its_port_goes_with_it,
        exec_returns_the_commands_status_and_passes_signals_on,
    ]
}

/// As a rootless container has them.
fn container(user: UnixUser) -> ChildConsole {
    let container =
        ChildConsole::spawn(Command::new("unshare").args(["-rn", "sh", "-c", "echo ready; exec sleep 600"]), user);
    container.read_until("ready");
    container
}

fn inside(container: &ChildConsole, script: &str) -> String {
    sh(&format!("nsenter -t {} -n sh -ec '{script}'", container.id()))
}

fn has_port(switch: &TestSwitch, name: &str) -> bool {
    switch.ports().iter().any(|port| port.name == name)
}

/// Many hosts let anybody open it. This does so for what this thread starts.
fn open_tun_to_all(world: &GatewayWorld) {
    sh(&format!(
        "cd {}; mkdir dev; mount -t tmpfs none dev; mknod -m 666 dev/tun c 10 200; mount --bind dev/tun /dev/net/tun; umount dev",
        world.switch.folder().display()
    ));
}

fn an_ordinary_user_joins_two_namespaces_of_their_own_and_their_ends_are_noticed(rig: &Rig) {
    in_world(rig, &[], "", |world| {
        open_tun_to_all(world);
        let user = UnixUser::unprivileged();
        let state = world.file("state").display().to_string();
        world.switch.kill();
        fs::remove_file(world.switch.control()).unwrap();
        world.switch.run_by(user).flags(&["--state", &state]).start();
        let switch = &world.switch;
        let [a, b] = [container(user), container(user)];
        switch.succeed(&[
            "port",
            "add",
            &format!("netns:/proc/{}/ns/net,name=a,mac=02:00:00:00:00:0a,mtu=9000", a.id()),
        ]);
        switch.succeed(&["port", "add", &format!("netns:/proc/{}/ns/net,ifname=net1", b.id())]);
        assert!(inside(&a, "ip address add 10.1.0.1/24 dev eth0; ip link show eth0").contains("mtu 9000"));
        inside(&b, "ip address add 10.1.0.2/24 dev net1");
        upgrade(switch);
        let _server = ChildConsole::spawn(
            Command::new("nsenter").args(["-t", &b.id().to_string(), "-n", "iperf3", "-s", "-1"]),
            UnixUser::current(),
        );
        eventually("the file crosses", || succeeds(&format!("nsenter -t {} -n iperf3 -c 10.1.0.2 -n 30M", a.id())));
        let sent = switch.port("a");
        assert!(sent.rx_bytes / sent.rx_frames > 9014, "large segments pass whole: {sent:?}");
        assert!(switch.fdb().iter().any(|it| it.port == "a" && it.mac == "02:00:00:00:00:0a"));
        assert!(!fs::read_to_string(&state).unwrap().contains("/proc"), "a later switch would find a stranger there");

        inside(&a, "ip link set eth0 down");
        eventually("the port waits", || !b_pings(&b) && switch.port("a").state == "waiting");
        inside(&a, "ip link set eth0 up");
        eventually("the port returns", || b_pings(&b));
        drop(a);
        switch.wait_for_state("a", "waiting");
        assert!(diagnosis(switch).contains("its namespace has ended"));
    });
}

fn b_pings(b: &ChildConsole) -> bool {
    succeeds(&format!("nsenter -t {} -n ping -c 1 -W 0.1 10.1.0.1", b.id()))
}

fn a_named_namespace_is_waited_for_and_takes_the_defaults_of_a_guest(rig: &Rig) {
    in_world(rig, &[], "nat", |world| {
        let [config, file] = ["config.toml", "web"].map(|name| world.file(name));
        fs::write(&config, "[defaults]\nallow-out = 'nothing'\ndisable = 'packed'\n[[port]]\npath = 'netns:web'\n")
            .unwrap();
        world.switch.flags(&["--config", config.to_str().unwrap()]).restart();
        let file = file.display();
        for _ in 0..2 {
            eventually("doctor says why it waits", || {
                diagnosis(&world.switch).contains("there is no network namespace")
            });
            sh(&format!("touch {file}; unshare --net={file} true"));
            world.switch.wait_for_state("web", "up");
            let script = "busybox udhcpc -fqn -T 1 -i eth0 -s /bin/true; ip address add 10.0.2.99/24 dev eth0; ! ping -c 1 -W 0.2 10.0.2.2";
            sh(&format!("nsenter --net={file} sh -ec '{script}'"));
            assert_eq!(world.leases(), ["web 10.0.2.15"], "each of its devices has the same address");
            assert!(world.switch.port("web").dropped("out_not_allowed") > 0);
            sh(&format!("umount {file}; rm {file}"));
        }
    });
}

fn what_is_no_namespace_or_anothers_is_refused(rig: &Rig) {
    isolate();
    let mut switch = rig.unstarted_switch(&[]);
    switch.run_by(UnixUser::unprivileged()).start();
    let roots = container(UnixUser::current());
    for (path, cause) in [
        (format!("/proc/{}/ns/net", roots.id()), "switch's own user"),
        ("/proc/4194303/ns/net".to_owned(), "name a process that runs"),
        ("/proc/self/ns/net".to_owned(), "the switch's own network namespace"),
        ("/etc/passwd".to_owned(), "is not a network namespace"),
        (String::new(), "needs a path"),
    ] {
        let complaint = switch.refuse(&["port", "add", &format!("netns:{path}")]);
        assert!(complaint.contains(cause), "{complaint}");
    }
    assert!(switch.ports().is_empty());
}

fn exec_reaches_a_guest_by_name_without_privilege_and_its_port_goes_with_it(rig: &Rig) {
    in_world(rig, &["web"], "nat", |world| {
        open_tun_to_all(world);
        let UnixUser { uid, gid } = UnixUser::unprivileged();
        world.switch.kill();
        [world.switch.control(), world.switch.socket("web")]
            .into_iter()
            .for_each(|socket| fs::remove_file(socket).unwrap());
        world.switch.run_by(UnixUser::unprivileged()).start();
        let _names = world.name_server();
        let web = world.booted("web", 1);
        web.sh("echo inside >a; echo outside >b; chmod a+r resolv.conf");
        let _servers =
            [web.run(|| world.serve(80, "busybox httpd -f")), world.outside(|| world.serve(80, "busybox httpd -f"))];
        let folder = world.switch.folder().display();
        sh(
            "mount -t tmpfs none /etc/ssh; mkdir /etc/ssh/ssh_config.d; cd /etc/ssh; echo 'Port 99' >ssh_config.d/a.conf",
        );
        sh("cd /etc/ssh; echo 'Include /etc/ssh/ssh_config.d/*.conf' >ssh_config; chmod -R a+rX .");
        let exec = format!(
            "setpriv --reuid {uid} --regid {gid} --clear-groups {folder}/vuswitch --control {folder}/control exec"
        );
        let script = format!(
            "id -u; curl -q --noproxy \"*\" -sS http://web.internal/a http://www.example.org/b; ping -c 1 {SERVER} >/dev/null"
        );
        assert_eq!(sh(&format!("cd /; {exec} -- sh -ec '{script}'")), format!("{uid}\ninside\noutside"));
        assert_eq!(sh(&format!("cd /; {exec} -- ssh -G web.internal 2>&1 | grep -E '^port|Bad'")), "port 99");
        assert_eq!(sh(&format!("cd /; {exec} network=lab ifname=lab0 -- ip -4 -o address | cut -d ' ' -f 2")), "lo");
        assert_eq!((world.switch.ports().len(), world.leases()), (2, vec!["web 10.0.2.15".to_owned()]));
    });
}

fn exec_returns_the_commands_status_and_passes_signals_on(rig: &Rig) {
    isolate();
    let switch = rig.switch(&["a"]);
    let status = |arguments: &[&str]| switch.command(&[&["exec"], arguments].concat()).status.code();
    assert_eq!([status(&["--", "sh", "-c", "exit 7"]), status(&["--", "sh", "-c", "kill $$"])], [Some(7), Some(143)]);
    assert_eq!([status(&["--", "/no/such/program"]), status(&["--", "/"])], [Some(127), Some(126)]);
    assert_eq!([status(&["name=a", "--", "true"]), status(&["vlan=x", "--", "true"])], [Some(125); 2]);
    assert_eq!(switch.ports().len(), 1);

    let start = || {
        let script = "trap 'echo heard' USR1; echo ready; while sleep 0.1; do :; done";
        let mut command = Command::new(binary());
        command.arg("--control").arg(switch.control()).args(["exec", "name=job", "--", "sh", "-c", script]);
        let job = ChildConsole::spawn(&mut command, UnixUser::current());
        job.read_until("ready");
        job
    };
    let send = |job: &ChildConsole, signal| kill_process(Pid::from_raw(job.id() as i32).unwrap(), signal).unwrap();
    for signal in [Signal::TERM, Signal::KILL] {
        let earlier = start();
        switch.succeed(&["port", "remove", "job"]);
        let job = start();
        send(&earlier, Signal::TERM);
        eventually("the earlier one ends", || sh(&format!("cut -d ' ' -f 3 /proc/{}/stat", earlier.id())) == "Z");
        send(&job, Signal::USR1);
        job.read_until("heard");
        upgrade(&switch);
        switch.succeed(&["port", "set", "job", "delay=1ms"]);
        assert_eq!(switch.port("job").state, "up");
        send(&job, signal);
        eventually("the port goes", || !has_port(&switch, "job"));
    }
}
