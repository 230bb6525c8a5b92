//! Reads what the first release wrote, and compares it with what today's code says.

use std::path::Path;

use serde_json::Value;
use vuswitch_suite::TestSwitch;

/// Where the switches that wrote the files had their sockets.
const RECORDED_FOLDERS: [&str; 2] = ["/run/vuswitch-fRvH1G", "/run/vuswitch"];

pub fn recorded_bytes(name: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/f2d8400").join(name);
    std::fs::read(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"))
}

/// A recorded text, with its sockets moved to the folder of `switch`.
pub fn recorded(name: &str, switch: &TestSwitch) -> String {
    moved(str::from_utf8(&recorded_bytes(name)).unwrap(), switch)
}

pub fn moved(text: &str, switch: &TestSwitch) -> String {
    let folder = RECORDED_FOLDERS.into_iter().find(|folder| text.contains(folder)).expect("it names a socket");
    text.replace(folder, switch.folder().to_str().unwrap())
}

/// `new` must have all that `old` has. Its objects may have more fields.
#[track_caller]
pub fn assert_includes(new: &Value, old: &Value, place: &str) {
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
pub fn assert_same_ports(switch: &TestSwitch, old: &[Value], fields: &[&str]) {
    let new: Vec<Value> = switch.json("ports");
    assert_eq!(new.len(), old.len(), "{new:?}");
    for old in old {
        let name = &old["name"];
        let new = new.iter().find(|new| new["name"] == *name).unwrap_or_else(|| panic!("port {name} is gone"));
        fields.iter().for_each(|&field| assert_includes(&new[field], &old[field], &format!("{name}.{field}")));
    }
}
