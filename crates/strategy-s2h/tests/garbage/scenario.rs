//! Scenarios that a string of bytes steers.

use std::collections::VecDeque;
use std::io::Write;
use std::os::unix::net::UnixStream;

use arbitrary::{Result, Unstructured};
use vuswitch_core::bridge::Bridge;
use vuswitch_core::offload::Offload;
use vuswitch_core::{MAX_FRAME, PortHandle, PortSettings, PortState, SharedBytes, SharedBytesMut, SwitchCore};
use vuswitch_port_runtime::Progress;
use vuswitch_strategy_s2h::InSetter;
use vuswitch_strategy_s2h::channel::{Channel, RingId, SIZE, SLOTS};
use vuswitch_strategy_s2h::protocol::{DescriptorPolicy, Hello, ProtocolReader, ToSetter, VERSION, send};
use vuswitch_strategy_s2h::ring::{Consumer, Producer};
use vuswitch_vhost_port::{FeatureOffer, GuestMapper};

const TO_SWITCH: [&str; 7] = [
    r#"{"type":"presence","presence":"receiving"}"#,
    r#"{"type":"presence","presence":"sending"}"#,
    r#"{"type":"presence","presence":"absent"}"#,
    r#"{"type":"sync","mtu":1500}"#,
    r#"{"type":"log","is_warning":true,"text":"two\nlines"}"#,
    r#"{"type":"report","report":{"state":{"faulted":"a\nb\u001b"},"is_leaving":true,"backlog_frames":4294967295,
        "received":{"frames":18446744073709551615,"bytes":1,"drops":{"runt":18446744073709551615,"new":1}},
        "sent":{"frames":0,"bytes":18446744073709551615,"drops":{"runt":18446744073709551615}}}}"#,
    r#"{"type":"closed","cause":"why","report":{"state":"up","is_leaving":false,"backlog_frames":0,
        "received":{"frames":1,"bytes":1,"drops":{}},"sent":{"frames":1,"bytes":1,"drops":{}}}}"#,
];
const TO_SETTER: [&str; 3] = [
    r#"{"type":"welcome","offer":{"withheld":0},"settings":{"mtu":null,"priority":"high","send_rate":null}}"#,
    r#"{"type":"configure","settings":{"mtu":68,"priority":"low","send_rate":{"frames_per_second":1}}}"#,
    r#"{"type":"query"}"#,
];

/// A message with its length, now and then damaged.
fn message(choices: &mut Unstructured<'_>, samples: &[&str]) -> Result<Vec<u8>> {
    let text = choices.choose(samples)?;
    let mut bytes = [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    while choices.int_in_range(0..=15)? == 15 {
        *bytes.get_mut(choices.choose_index(text.len() + 4)?).expect("it is in range") = choices.arbitrary()?;
    }
    Ok(bytes)
}

/// Overwrites a word, most often one that an end is about to read.
fn scribble(choices: &mut Unstructured<'_>, channel: &Channel) -> Result<()> {
    let ring = channel.ring(*choices.choose(&[RingId::ToSwitch, RingId::ToSetter])?);
    let place = |pointer: *const u8| pointer.addr() - std::ptr::from_ref(channel.ring(RingId::ToSwitch)).addr();
    let (at, len) = match choices.int_in_range(0..=3)? {
        0 => (place(ring.producer.position.as_ptr().cast()), choices.int_in_range(1..=12)?),
        1 => (place(ring.consumer.position.as_ptr().cast()), choices.int_in_range(1..=8)?),
        2 => (place(ring.descriptors.as_ptr().cast()) + choices.int_in_range(0..=255)?, choices.int_in_range(1..=8)?),
        _ => (choices.int_in_range(0..=SIZE - 64)?, 64),
    };
    rustix::io::pwrite(channel.descriptors()[0], choices.bytes(len)?, at as u64).expect("the memory is writable");
    Ok(())
}

fn read(span: SharedBytes<'_>) -> Vec<u8> {
    let mut bytes = vec![0; span.len()];
    SharedBytesMut::from(&mut bytes[..]).fill(span);
    bytes
}

/// Both ends of one ring. Until something is overwritten, it must behave as a queue.
pub fn ring(choices: &[u8], may_lie: bool) {
    let channel = Channel::create().expect("a channel can be made");
    let mut producer = Producer::new(channel.clone(), RingId::ToSwitch);
    let mut consumer = Consumer::new(channel.clone(), RingId::ToSwitch);
    let mut model = VecDeque::new();
    let mut is_honest = true;
    let mut mark = 0u8;
    let mut step = |choices: &mut Unstructured<'_>| -> Result<()> {
        let count = choices.int_in_range(1..=64)?;
        match choices.int_in_range(0..=15)? {
            0..=8 => {
                let len = *choices.choose(&[1, 64, 200, 1514, 9014, MAX_FRAME])? - choices.int_in_range(0..=1)?;
                let offload = Offload::read([choices.int_in_range(0..=1)?, 0, 1, 2, 3, 4, 5, 6, 7, 8][..].into());
                let is_sound = producer.look().is_ok();
                let is_promised = (count - 1) * len < producer.sure_bytes(count) && producer.waiting() + count <= SLOTS;
                let before = model.len();
                let outcome = producer.produce(|writer| {
                    for room in (0..count).map_while(|_| writer.add(len, &offload)) {
                        mark = mark.wrapping_add(1);
                        assert_eq!(room.fill(vec![mark; len][..].into()), len);
                        model.push_back((offload, vec![mark; len]));
                    }
                });
                assert!(!is_honest || is_sound && outcome.is_ok() && (!is_promised || model.len() == before + count));
            }
            9..=13 => {
                let mut left = count;
                let outcome = consumer.consume(|header, bytes| {
                    let Some(fewer) = left.checked_sub(1) else { return false };
                    let got = (Offload::read(header), read(bytes));
                    let expected = model.pop_front();
                    assert!(!is_honest || Some(got) == expected);
                    left = fewer;
                    true
                });
                assert!(!is_honest || outcome.is_ok() && (left == 0 || model.is_empty()));
                consumer.release();
            }
            14 => {
                (producer, consumer) =
                    (Producer::new(channel.clone(), RingId::ToSwitch), Consumer::new(channel.clone(), RingId::ToSwitch))
            }
            _ if may_lie => {
                is_honest = false;
                scribble(choices, &channel)?;
            }
            _ => {}
        }
        Ok(())
    };
    let mut choices = Unstructured::new(choices);
    while !choices.is_empty() && step(&mut choices).is_ok() {}
}

pub fn messages_to_a_setter(choices: &[u8]) {
    let (mut switch, socket) = UnixStream::pair().expect("there are descriptors");
    let mut reader = ProtocolReader::new(socket, DescriptorPolicy::Keep);
    let mut choices = Unstructured::new(choices);
    while let (false, Ok(bytes)) = (choices.is_empty(), message(&mut choices, &TO_SETTER)) {
        let is_intact =
            TO_SETTER.iter().any(|text| bytes == [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat());
        let (first, last) = bytes.split_at(choices.choose_index(bytes.len()).unwrap_or(0));
        switch.write_all(first).expect("the socket has room");
        let early = reader.try_receive::<ToSetter>();
        switch.write_all(last).expect("the socket has room");
        let late = reader.try_receive::<ToSetter>();
        if !is_intact {
            return;
        }
        assert!(matches!((early, late), (Ok(None), Ok(Some(_)))));
    }
}

/// A switch with a worker, which outlives many setters.
pub struct SetterFixture([PortHandle; 2]);

impl Default for SetterFixture {
    fn default() -> Self {
        let switch = SwitchCore::new(Bridge::new(64));
        switch.add_worker(None).expect("a worker starts");
        Self(["a", "b"].map(|name| switch.add_port(name, PortSettings::default()).expect("there is room")))
    }
}

/// Two setters, so that what one sends is written to the other's ring.
pub fn hostile_setter(SetterFixture(ports): &SetterFixture, choices: &[u8]) {
    let mut setters = ports.each_ref().map(|port| {
        let (ours, theirs) = UnixStream::pair().expect("there are descriptors");
        send(&ours, &Hello { version: VERSION }, &[]).expect("the socket has room");
        let link =
            InSetter::External.attach(theirs, port.connect(), FeatureOffer::default()).expect("the setter attaches");
        let mut reader = ProtocolReader::new(ours, DescriptorPolicy::Keep);
        assert!(matches!(
            (reader.try_receive(), reader.try_receive()),
            (Ok(Some(Hello { .. })), Ok(Some(ToSetter::Welcome { .. })))
        ));
        let channel = Channel::open(reader.take_descriptors()).expect("the channel is sound");
        (reader, link, Producer::new(channel.clone(), RingId::ToSwitch), channel)
    });
    let mut step = |choices: &mut Unstructured<'_>| -> Result<bool> {
        let (reader, link, producer, channel) = &mut setters[choices.choose_index(2)?];
        match choices.int_in_range(0..=2)? {
            0 => {
                let samples = &TO_SWITCH[..TO_SWITCH.len() - usize::from(choices.ratio(7, 8)?)];
                let is_sent = (&**reader.socket()).write_all(&message(choices, samples)?).is_ok();
                return Ok(is_sent && matches!(link.advance(), Ok(Progress::Open)));
            }
            1 => scribble(choices, channel)?,
            _ => {
                let offload = Offload::read(choices.bytes(10)?.into());
                let len = choices.int_in_range(0..=70_000)?;
                let head = choices.bytes(16)?;
                let _ = producer.produce(|writer| _ = writer.add(len, &offload).map(|room| room.fill(head.into())));
            }
        }
        rustix::io::write(channel.frames_eventfd(RingId::ToSwitch), &1u64.to_ne_bytes()).expect("the bell has room");
        Ok(true)
    };
    let mut choices = Unstructured::new(choices);
    while !choices.is_empty() && step(&mut choices) == Ok(true) {}
    drop(setters);
    for port in ports {
        assert_eq!((port.report().state, port.report().backlog_frames), (PortState::Waiting, 0));
    }
}
