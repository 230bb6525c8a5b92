//! What the first release stored, and a switch of that release as it runs, under today's code. It takes root.

mod files;
mod handover;
#[allow(dead_code)]
#[path = "../host_ports/host.rs"]
mod host;
mod scene;
mod setter;
#[allow(dead_code)]
#[path = "../black_box/support.rs"]
mod support;
mod upgrade;

use std::path::Path;
use std::process::ExitCode;

use serde_json::Value;
use vuswitch_suite::{TestSwitch, released_binary, run_where};

/// Where the switches that wrote the files had their sockets.
const RECORDED_FOLDERS: [&str; 2] = ["/run/vuswitch-fRvH1G", "/run/vuswitch"];

fn recorded_bytes(name: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/f2d8400").join(name);
    std::fs::read(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"))
}

/// A recorded text, with its sockets moved to the folder of `switch`.
fn recorded(name: &str, switch: &TestSwitch) -> String {
    moved(str::from_utf8(&recorded_bytes(name)).unwrap(), switch)
}

fn moved(text: &str, switch: &TestSwitch) -> String {
    let folder = RECORDED_FOLDERS.into_iter().find(|folder| text.contains(folder)).expect("it names a socket");
    text.replace(folder, switch.folder().to_str().unwrap())
}

/// `new` must have all that `old` has. Its objects may have more fields.
#[track_caller]
fn assert_includes(new: &Value, old: &Value, place: &str) {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            for (key, old) in old {
                let new = new.get(key).unwrap_or_else(|| panic!("{place} has lost {key}"));
                assert_includes(new, old, &format!("{place}.{key}"));
            }
        }
        _ => assert_eq!(new, old, "{place}"),
    }
}

/// The switch must have the ports of `old`, which `ports --json` printed, with these fields unchanged.
#[track_caller]
fn assert_same_ports(switch: &TestSwitch, old: &[Value], fields: &[&str]) {
    let new: Vec<Value> = switch.json("ports");
    assert_eq!(new.len(), old.len(), "{new:?}");
    for old in old {
        let name = &old["name"];
        let new = new.iter().find(|new| new["name"] == *name).unwrap_or_else(|| panic!("port {name} is gone"));
        fields.iter().for_each(|&field| assert_includes(&new[field], &old[field], &format!("{name}.{field}")));
    }
}

fn main() -> ExitCode {
    if !std::env::args().any(|argument| argument == "--list") {
        // Its dependencies may have to be downloaded, which no test's namespace allows.
        released_binary();
    }
    let modules = [files::all, handover::all, setter::all, upgrade::all];
    run_where(modules.iter().flat_map(|tests| tests()).collect(), |strategy, test| {
        strategy == "copy" || test.starts_with("upgrade::a_running_")
    })
}
