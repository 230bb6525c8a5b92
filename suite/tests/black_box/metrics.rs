//! Metrics and JSON logs.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use vuswitch_suite::{Rig, TestCase, promtool, tests};

use crate::support::*;

const ODD_NAME: &str = r#"a"} 1 \n <é>"#;

pub fn tests() -> Vec<TestCase> {
    tests![promtool_accepts_the_metrics_whatever_a_port_is_called, systemd_hears_of_readiness_once_the_sockets_exist]
}

fn get(address: &str, request: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    socket.write_all(request.as_bytes()).unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

fn promtool_accepts_the_metrics_whatever_a_port_is_called(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&[&format!("a,name={ODD_NAME}"), "b"]);
    switch.flags(&["--metrics", ":0", "--log-format", "json"]).start();
    let line: serde_json::Value = serde_json::from_str(&switch.wait_for_log(&["metrics are at"])).unwrap();
    let address = line["message"].as_str().unwrap().split('/').nth(2).unwrap();
    assert!(address.starts_with("127.0.0.1:"));
    let _silent = TcpStream::connect(address).unwrap();
    let mut a = vuswitch_guest_driver::Guest::over(dial(&switch, "a"), split()).unwrap();
    a.tell(&mut join(&switch, "b", split()), 100);
    a.send(&[0; 5]).unwrap();
    expect_drops(&switch, ODD_NAME, "runt", 1);
    // The listener is one of the things that an upgrade hands on.
    switch.succeed(&["upgrade"]);

    assert!(get(address, "nonsense\r\n\r\n").starts_with("HTTP/1.1 404"));
    let answer = get(address, "GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n");
    let body = answer.split_once("\r\n\r\n").unwrap().1;
    assert!(body.contains("vuswitch_port_bytes_total{direction=\"tx\",port=\"b\"} 100\n"), "{body}");
    assert!(body.contains(r#"vuswitch_port_drops_total{port="a\"} 1 \\n <é>",reason="runt"} 1"#), "{body}");
    let mut check = promtool().args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    check.stdin.take().unwrap().write_all(body.as_bytes()).unwrap();
    assert!(check.wait().unwrap().success());
    check_monitoring(body, switch.folder());

    let lines: Vec<serde_json::Value> = switch.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["message"] == format!("port {ODD_NAME}: connected") && line["level"] == "INFO")
    );
}

/// The alerts and the dashboard's queries are valid, and ask only for metrics and reasons that exist.
fn check_monitoring(metrics: &str, folder: &Path) {
    let shipped = Path::new(env!("CARGO_MANIFEST_DIR")).join("../dist/monitoring");
    let [alerts, dashboard] =
        ["alerts.yml", "dashboard.json"].map(|name| fs::read_to_string(shipped.join(name)).unwrap());
    let panels = serde_json::from_str::<serde_json::Value>(&dashboard.replace("$__rate_interval", "1m")).unwrap();
    let rule = |panel: &serde_json::Value| json!({ "record": format!("panel{}", panel["id"]), "expr": panel["targets"][0]["expr"] });
    let rules = Vec::from_iter(panels["panels"].as_array().unwrap().iter().map(rule));
    fs::write(folder.join("panels"), json!({ "groups": [{ "name": "panels", "rules": rules }] }).to_string()).unwrap();
    let verdict = promtool()
        .args(["check", "rules"])
        .arg(shipped.join("alerts.yml"))
        .arg(folder.join("panels"))
        .output()
        .unwrap();
    assert!(verdict.status.success(), "{verdict:?}");
    let both = alerts + &dashboard;
    let names = both.split(|it: char| !it.is_ascii_lowercase() && it != '_').filter(|it| it.starts_with("vuswitch_"));
    let reasons = both.split("reason=~\"").skip(1).flat_map(|rest| rest.split('"').next().unwrap().split('|'));
    names.for_each(|name| assert!(metrics.contains(name), "{name}"));
    let documented = fs::read_to_string(shipped.join("../../docs/diagnosis.md")).unwrap();
    reasons.for_each(|reason| assert!(documented.contains(&format!("`{}", reason.trim_end_matches(".*"))), "{reason}"));
}

fn systemd_hears_of_readiness_once_the_sockets_exist(rig: &Rig) {
    let mut switch = rig.unstarted_switch(&["a"]);
    let path = switch.folder().join("notify");
    let (systemd, mut message) = (std::os::unix::net::UnixDatagram::bind(&path).unwrap(), [0; 64]);
    systemd.set_read_timeout(Some(vuswitch_suite::PATIENCE)).unwrap();
    switch.env("NOTIFY_SOCKET", path.to_str().unwrap()).spawn();
    systemd.recv(&mut message).unwrap();
    assert!(message.starts_with(b"READY=1") && switch.socket("a").exists() && switch.control().exists());
}
