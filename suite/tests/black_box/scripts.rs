//! The commands that scripts and operators rely on: `wait`, `status`, `events`, and the codes of errors.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::{Value, json};
use vuswitch_guest_driver::Guest;
use vuswitch_suite::qemu::{ChildConsole, UnixUser};
use vuswitch_suite::{Rig, Signal, TestCase, TestSwitch, binary, eventually, tests};

use crate::support::*;

pub fn tests() -> Vec<TestCase> {
    tests![
        wait_returns_once_the_switch_or_its_ports_are_there_and_else_says_what_is_late,
        a_vm_that_is_off_fails_only_the_doctor_that_names_it,
        events_follow_a_port_through_an_upgrade_to_the_switchs_end,
        a_flush_forgets_addresses_but_not_their_owners,
        a_guest_is_shown_with_what_it_has_negotiated,
        a_saved_port_that_cannot_start_is_a_problem,
        each_error_has_its_code,
    ]
}

fn background(switch: &TestSwitch, script: &str) -> ChildConsole {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("\"$0\" {script} 2>&1; echo ended with $?")]).arg(binary());
    ChildConsole::spawn(shell.env("VUSWITCH_CONTROL", switch.control()), UnixUser::current())
}

fn wait_returns_once_the_switch_or_its_ports_are_there_and_else_says_what_is_late(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&["a"]);
    assert!(switch.refuse(&["wait", "--timeout", "0"]).contains("no switch is running"));
    let [for_switch, for_ports] = ["wait", "wait a b"].map(|script| background(&switch, script));
    switch.start();
    assert_eq!(for_switch.read_until("ended with ").1, "0");
    let complaint = switch.refuse(&["wait", "a", "b", "--timeout", "0.1"]);
    assert!(complaint.contains(r#"port "a" is waiting, not up; there is no port "b""#), "{complaint}");

    let mut a = Guest::unstarted(dial(&switch, "a"), split()).unwrap();
    switch.succeed(&["wait", "--state", "connected"]);
    switch.refuse(&["wait", "--state", "up", "--timeout", "50ms"]);
    a.start().unwrap();
    switch.succeed(&["port", "add", &switch.socket("b").to_string_lossy()]);
    let _b = join(&switch, "b", split());
    assert_eq!(for_ports.read_until("ended with ").1, "0");
    switch.succeed(&["wait", "a", "--state", "connected", "--timeout", "0"]);
    drop(a);
    switch.succeed(&["wait", "a", "--state", "waiting"]);

    switch.signal(Signal::STOP);
    assert!(switch.refuse(&["wait", "--timeout", "0"]).contains("whether it is stopped"));
    assert_eq!(switch.command(&["wait", "--timeout", "soon"]).status.code(), Some(2));
}

fn a_vm_that_is_off_fails_only_the_doctor_that_names_it(rig: &Rig) {
    let switch =
        rig.switch(&["a,strategy=copy", "b,strategy=copy", "c,strategy=copy,network=x", "d,strategy=copy,network=x"]);
    let _b = join(&switch, "b", split());
    assert!(switch.succeed(&["doctor"]).contains("port a: nobody is connected"));
    assert!(switch.refuse(&["doctor", "a"]).contains("problems found: 1"));
    assert_eq!(switch.succeed(&["doctor", "b"]), "Nothing is wrong.\n");
    for command in ["doctor", "ports"] {
        assert!(switch.refuse(&[command, "b", "e"]).contains("there is no port \"e\""));
    }
    let rows: Vec<Value> = serde_json::from_str(&switch.succeed(&["ports", "c", "a", "--json"])).unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["name"])), ["c", "a"]);

    switch.succeed(&["port", "set", "b", "link=down"]);
    switch.refuse(&["doctor"]);
    let words = Vec::from_iter(switch.succeed(&["status"]).split_whitespace()).join(" ");
    let expected =
        "ports 4, with 1 up and 3 waiting for a VM NETWORK PORTS UP GATEWAY DROPS (default) 2 1 - 0 x 2 0 - 0";
    assert!(words.contains(&format!("{expected} Problems: port b: its link is down")), "{words}");
    eventually("a second has passed", || switch.json::<Value>("status")["uptime_seconds"].as_u64() > Some(1));
    switch.succeed(&["upgrade"]);
    assert!((2..600).contains(&switch.json::<Value>("status")["uptime_seconds"].as_u64().unwrap()));
}

fn events_follow_a_port_through_an_upgrade_to_the_switchs_end(rig: &Rig) {
    let switch = rig.switch(&[]);
    let [plain, json] = ["events", "events --json"].map(|script| background(&switch, script));
    let tasks = || std::fs::read_dir(format!("/proc/{}/task", switch.pid().as_raw_pid())).unwrap().flatten();
    let is_reader =
        |task: &std::fs::DirEntry| std::fs::read(task.path().join("comm")).is_ok_and(|it| it == b"event streams\n");
    eventually("both listen", || tasks().filter(is_reader).count() == 2);
    switch.succeed(&["port", "add", &switch.socket("a").to_string_lossy()]);
    let _a = join(&switch, "a", split());
    plain.read_until("port a: added");
    plain.read_until("port a: up");
    json.read_until(r#""event":"state","port":"a","state":"up"}"#);
    switch.succeed(&["upgrade"]);
    plain.read_until("lost: the switch was upgraded");
    switch.succeed(&["port", "set", "a", "mtu=1400"]);
    for _ in 0..2 {
        switch.succeed(&["port", "remove", "--if-exists", "a"]);
    }
    switch.refuse(&["port", "remove", "a"]);
    plain.read_until("port a: changed");
    plain.read_until("port a: removed");
    switch.signal(Signal::TERM);
    assert!(matches!(plain.read_until("ended with "), (said, status) if said.contains("has ended") && status == "1"));
    assert!(switch.refuse(&["port", "remove", "--if-exists", "a"]).contains("no switch"));
}

fn a_flush_forgets_addresses_but_not_their_owners(rig: &Rig) {
    let (switch, [mut a, mut b]) = network(rig, [split(), split()]);
    let port = learned_on(&switch, a.mac).unwrap();
    switch.succeed(&["fdb", "flush", "--port", &port]);
    assert_eq!(Vec::from_iter(switch.fdb().into_iter().map(|row| row.mac)), [mac_text(b.mac)]);
    let other = learned_on(&switch, b.mac).unwrap();
    switch.succeed(&["fdb", "flush"]);
    assert!(switch.fdb().is_empty());
    b.send(&frame([0xff; 6], a.mac, 60)).unwrap();
    expect_drops(&switch, &other, "address_taken", 1);
    converse(&mut a, &mut b);
    assert_eq!(switch.fdb().len(), 2);
    assert!(switch.refuse(&["fdb", "flush", "--port", "none"]).contains("no port"));
}

fn a_guest_is_shown_with_what_it_has_negotiated(rig: &Rig) {
    let switch = rig.switch(&["a,mtu=1400", "b"]);
    let guest =
        || serde_json::from_str::<Value>(&switch.succeed(&["port", "show", "a", "--json"])).unwrap()["guest"].take();
    assert_eq!(guest(), Value::Null);
    let mut a = join(&switch, "a", vuswitch_guest_driver::GuestConfig { pairs: 2, ..packed() });
    a.tell(&mut join(&switch, "b", split()), 60);
    eventually("it has been connected for a while", || guest()["connected_seconds"].as_u64() > Some(1));
    switch.succeed(&["upgrade"]);
    let shown = guest();
    assert_eq!(
        [&shown["addresses"], &shown["mtu"], &shown["queue_pairs"]],
        [&json!([mac_text(a.mac)]), &json!(1400), &json!(2)]
    );
    assert!(shown["connected_seconds"].as_u64() > Some(1), "{shown}");
    let text = switch.succeed(&["port", "show", "a"]);
    assert!(
        text.contains("ring_packed") && text.contains(&mac_text(a.mac)) && text.contains("connected       for "),
        "{text}"
    );
}

fn a_saved_port_that_cannot_start_is_a_problem(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&[]);
    let [state, folder] = ["state", "gone"].map(|name| switch.folder().join(name));
    switch.flags(&["--state", &state.to_string_lossy()]).start();
    std::fs::create_dir(&folder).unwrap();
    switch.succeed(&["port", "add", &folder.join("a").to_string_lossy()]);
    std::fs::remove_dir_all(folder).unwrap();
    switch.restart();
    assert!(switch.succeed(&["status"]).contains("port a: it could not start"));
    assert!(switch.refuse(&["doctor", "a"]).contains("problems found: 1"));
    switch.succeed(&["port", "remove", "a"]);
    switch.succeed(&["doctor"]);
}

fn each_error_has_its_code(rig: &Rig) {
    let switch = rig.switch(&["a"]);
    let ask = |mut request: Value| {
        request["version"] = 1.into();
        let mut socket = UnixStream::connect(switch.control()).unwrap();
        writeln!(socket, "{request}").unwrap();
        let answer: Value = serde_json::from_str(&BufReader::new(&socket).lines().next().unwrap().unwrap()).unwrap();
        assert_eq!(answer["error"].is_string(), answer["code"].is_string());
        (answer["code"].as_str().unwrap_or("none").to_owned(), socket)
    };
    let add = |spec: String| json!({ "command": "port_add", "spec": spec });
    let readers: Vec<_> = (0..32).map(|_| ask(json!({ "command": "events" }))).collect();
    assert!(readers.iter().all(|(code, _)| code == "none"));
    for (request, code) in [
        (json!({ "command": "dance" }), "bad_request"),
        (add("/b.sock,mtu=much".into()), "invalid"),
        (json!({ "command": "port_set", "name": "a", "settings": ["colour=red"] }), "invalid"),
        (json!({ "command": "port_remove", "name": "b" }), "not_found"),
        (json!({ "command": "capture", "name": "b" }), "not_found"),
        (add(format!("{},name=a", switch.socket("b").display())), "conflict"),
        (json!({ "command": "workers_remove", "worker": 0 }), "conflict"),
        (json!({ "command": "events" }), "limit"),
        (add("/proc/none/b.sock".into()), "host"),
        (json!({ "command": "reload" }), "failed"),
    ] {
        assert_eq!(ask(request.clone()).0, code, "{request}");
    }
    drop(readers);
    eventually("readers that have left make room", || ask(json!({ "command": "events" })).0 == "none");
}
