//! Either side of the setter protocol, played by a test.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use vuswitch_guest_driver::Guest;
use vuswitch_strategy_s2h::channel::{Channel, Way};
use vuswitch_strategy_s2h::protocol::{Descriptors, Inbox, ProtocolError, send};
use vuswitch_suite::{PATIENCE, TestSwitch, eventually};

use crate::support::*;

pub struct MockSetter {
    pub inbox: Inbox,
    pub channel: Arc<Channel>,
}

fn greeted(socket: UnixStream) -> Inbox {
    let mut inbox = Inbox::new(socket, Descriptors::Keep);
    inbox.greet(Some(Instant::now() + PATIENCE)).unwrap();
    inbox
}

impl MockSetter {
    pub fn attach(switch: &TestSwitch, port: &str) -> Self {
        let mut inbox = greeted(dial(switch, port));
        inbox.receive::<Value>(Some(Instant::now() + PATIENCE)).unwrap();
        Self { channel: Channel::open(inbox.take_descriptors()).unwrap(), inbox }
    }

    pub fn say(&self, message: &Value) {
        send(self.inbox.socket(), message, &[]).unwrap();
    }
}

pub struct MockSwitch {
    inbox: Inbox,
    pub channel: Arc<Channel>,
}

impl MockSwitch {
    pub fn welcome(socket: UnixStream) -> Self {
        let (inbox, channel) = (greeted(socket), Channel::create().unwrap());
        let settings = json!({ "mtu": null, "priority": "normal", "send_rate": null });
        let welcome = json!({ "type": "welcome", "offer": { "withheld": 0 }, "settings": settings });
        send(inbox.socket(), &welcome, &channel.descriptors()).unwrap();
        Self { inbox, channel }
    }

    /// Answers what the setter has asked so far. `false`: it has hung up.
    pub fn answer(&mut self) -> bool {
        loop {
            match self.inbox.try_receive::<Value>() {
                Ok(Some(it)) if it["type"] == "sync" => {
                    _ = send(self.inbox.socket(), &json!({ "type": "synced" }), &[])
                }
                Ok(Some(_)) => {}
                outcome => return !matches!(outcome, Err(ProtocolError::HungUp)),
            }
        }
    }

    pub fn expect_a_frame_from(&mut self, guest: &mut Guest) {
        guest.say(BROADCAST, 60);
        eventually("a frame comes up", || self.answer() && self.channel.ring(Way::Up).waiting() > 0);
    }
}
