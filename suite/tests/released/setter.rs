//! What a released switch and a released setter said to each other.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use vuswitch_strategy_s2h::protocol::{DescriptorPolicy, ProtocolReader, ToSetter, ToSwitch};
use vuswitch_suite::{Rig, TestCase, tests};

use crate::recordings::{assert_includes, recorded_bytes};

pub fn all() -> Vec<TestCase> {
    tests![each_message_of_a_switch_is_read_whole, each_message_of_a_setter_is_read_whole]
}

/// Reads each message as a `T`, which must write all of it again. Returns the types that occurred.
fn replay<T: Serialize + DeserializeOwned>(name: &str) -> Vec<String> {
    let reader = || {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&recorded_bytes(name)).unwrap();
        let mut reader = ProtocolReader::new(ours, DescriptorPolicy::Refuse);
        reader.greet(None).expect("the version is still spoken");
        (reader, theirs)
    };
    let ((mut typed, _peer), (mut plain, _other_peer)) = (reader(), reader());
    let mut types = BTreeSet::new();
    while let Some(old) = plain.try_receive::<Value>().unwrap() {
        let new: T = typed.try_receive().unwrap_or_else(|error| panic!("{old}: {error}")).unwrap();
        assert_includes(&serde_json::to_value(new).unwrap(), &old, &old.to_string());
        types.insert(old["type"].as_str().unwrap().to_owned());
    }
    types.into_iter().collect()
}

fn each_message_of_a_switch_is_read_whole(_: &Rig) {
    assert_eq!(replay::<ToSetter>("to-setter.bin"), ["bye", "configure", "query", "synced", "welcome"]);
}

fn each_message_of_a_setter_is_read_whole(_: &Rig) {
    assert_eq!(replay::<ToSwitch>("to-switch.bin"), ["closed", "log", "presence", "report", "sync"]);
}
