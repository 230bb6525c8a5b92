//! Either side of the setter protocol, played by a test.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use vuswitch_guest_driver::Guest;
use vuswitch_strategy_s2h::channel::{Channel, RingId};
use vuswitch_strategy_s2h::protocol::{DescriptorPolicy, ProtocolError, ProtocolReader, send};
use vuswitch_suite::{PATIENCE, TestSwitch, eventually};

use crate::support::*;

pub struct MockSetter {
    pub reader: ProtocolReader,
    pub channel: Arc<Channel>,
}

fn greeted(socket: UnixStream) -> ProtocolReader {
    let mut reader = ProtocolReader::new(socket, DescriptorPolicy::Keep);
    reader.greet(Some(Instant::now() + PATIENCE)).unwrap();
    reader
}

impl MockSetter {
    pub fn attach(switch: &TestSwitch, port: &str) -> Self {
        let mut reader = greeted(dial(switch, port));
        reader.receive::<Value>(Some(Instant::now() + PATIENCE)).unwrap();
        Self { channel: Channel::open(reader.take_descriptors()).unwrap(), reader }
    }

    pub fn say(&self, message: &Value) {
        send(self.reader.socket(), message, &[]).unwrap();
    }
}

pub struct MockSwitch {
    reader: ProtocolReader,
    pub channel: Arc<Channel>,
}

impl MockSwitch {
    pub fn welcome(socket: UnixStream) -> Self {
        let (reader, channel) = (greeted(socket), Channel::create().unwrap());
        let settings = json!({ "mtu": null, "priority": "normal", "send_rate": null });
        let welcome = json!({ "type": "welcome", "offer": { "withheld": 0 }, "settings": settings });
        send(reader.socket(), &welcome, &channel.descriptors()).unwrap();
        Self { reader, channel }
    }

    /// Answers what the setter has asked so far. `false`: it has hung up.
    pub fn answer(&mut self) -> bool {
        loop {
            match self.reader.try_receive::<Value>() {
                Ok(Some(it)) if it["type"] == "sync" => {
                    _ = send(self.reader.socket(), &json!({ "type": "synced" }), &[])
                }
                Ok(Some(_)) => {}
                outcome => return !matches!(outcome, Err(ProtocolError::HungUp)),
            }
        }
    }

    pub fn expect_a_frame_from(&mut self, guest: &mut Guest) {
        guest.say(BROADCAST, 60);
        eventually("a frame comes up", || self.answer() && self.channel.ring(RingId::ToSwitch).waiting() > 0);
    }
}
