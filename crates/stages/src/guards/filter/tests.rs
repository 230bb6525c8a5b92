use std::collections::HashMap;

use vuswitch_core::BatchStore;
use vuswitch_core::offload::Offload;

use super::FlowEnd::{Guest, Remote};
use super::*;
use crate::guards::test_frames::*;

const RST: u8 = 0x04;
const V4: [&str; 2] = ["10.1.0.5", "192.0.2.1"];
const V6: [&str; 2] = ["2001:db8::5", "2001:db8:1::1"];

/// A filter with a clock of its own.
#[derive(Default)]
struct TestFilter {
    rules: FilterRules,
    connections: ConnectionTable,
    now: u32,
    store: BatchStore,
}

impl TestFilter {
    fn new(allow_in: &str, allow_out: &str) -> Self {
        let mut filter = Self::default();
        filter.set(allow_in, allow_out);
        filter
    }

    fn set(&mut self, allow_in: &str, allow_out: &str) {
        self.rules = FilterRules([allow_out, allow_in].map(|text| Some(text.parse().unwrap())));
        self.connections.apply_rules(|opener, key| self.rules.allows(opener, key), self.now);
    }

    fn upgrade(&mut self) {
        let saved = std::mem::take(&mut self.connections).save(self.now);
        self.connections.restore(&saved, self.now).unwrap();
    }

    fn judged(&mut self, from: FlowEnd, frame: &[u8]) -> GuardVerdict {
        let Self { rules, connections, now, store } = self;
        let opened = &Default::default();
        let none = Offload::NONE;
        match from {
            Guest => {
                verdict(&mut FlowJudge::<true> { rules, connections, now: *now, opened, cost: 0 }, store, none, frame)
            }
            Remote => {
                verdict(&mut FlowJudge::<false> { rules, connections, now: *now, opened, cost: 0 }, store, none, frame)
            }
        }
    }

    /// The guest's port comes first, here and below.
    fn tcp(&mut self, from: FlowEnd, ports: [u16; 2], flags: u8) -> GuardVerdict {
        self.judged(from, &ip(sent_by(from, V4), tcp(sent_by(from, ports), flags)))
    }

    fn udp(&mut self, from: FlowEnd, ports: [u16; 2]) -> GuardVerdict {
        self.judged(from, &ip(sent_by(from, V4), udp(sent_by(from, ports), &[])))
    }

    fn connect(&mut self, opener: FlowEnd, ports: [u16; 2]) -> GuardVerdict {
        self.tcp(opener, ports, SYN)?;
        self.tcp(opener.other(), ports, SYN | ACK)?;
        self.tcp(opener, ports, ACK)
    }
}

fn sent_by<T>(from: FlowEnd, [guests, remotes]: [T; 2]) -> [T; 2] {
    if from == Guest { [guests, remotes] } else { [remotes, guests] }
}

/// A packet, apart from how it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ModelFlow {
    remote: &'static str,
    is_tcp: bool,
    ports: [u16; 2],
    vlan: u16,
}

struct ModelConnection {
    opener: FlowEnd,
    /// How often the ends have taken turns. At two it is established.
    turns: u8,
    has_ended: bool,
}

/// A list of rules as it is written, and as a function.
type ModelRules = (&'static str, fn(&str, bool, u16) -> bool);

const MODEL_RULES: [ModelRules; 6] = [
    ("all", |_, _, _| true),
    ("nothing", |_, _, _| false),
    ("22", |_, is_tcp, port| is_tcp && port == 22),
    ("udp:22-53+80", |_, is_tcp, port| is_tcp == (port == 80)),
    ("192.0.2.0/24", |remote, _, _| remote == V4[1]),
    ("[2001:db8::/32]:53+udp:10.0.0.0/8:80", |remote, is_tcp, port| {
        [(V6[1], true, 53), ("10.9.9.9", false, 80)].contains(&(remote, is_tcp, port))
    }),
];

struct FilterModel {
    rules: [ModelRules; 2],
    connections: HashMap<ModelFlow, ModelConnection>,
}

impl FilterModel {
    fn allows(rules: &[ModelRules; 2], opener: FlowEnd, flow: &ModelFlow) -> bool {
        rules[opener as usize].1(flow.remote, flow.is_tcp, flow.ports[opener.other() as usize])
    }

    fn set(&mut self, rules: [ModelRules; 2]) {
        self.rules = rules;
        self.connections.retain(|flow, it| !(it.has_ended && Self::allows(&rules, it.opener, flow)));
        for (flow, connection) in &mut self.connections {
            connection.has_ended |= !Self::allows(&rules, connection.opener, flow);
        }
    }

    fn passes(&mut self, from: FlowEnd, flow: ModelFlow, flags: u8) -> bool {
        let is_allowed = Self::allows(&self.rules, from, &flow);
        match self.connections.get_mut(&flow) {
            Some(known) if known.has_ended && flags != SYN => return false,
            Some(known) if !known.has_ended && (flags != SYN || from == known.opener) => {
                let is_its_turn = known.turns == u8::from(from == known.opener) && flags != SYN;
                known.turns += u8::from(is_its_turn);
                return true;
            }
            Some(known) if !known.has_ended && known.turns == 2 => return is_allowed,
            _ => {}
        }
        if is_allowed && flags != SYN | ACK {
            let is_open = |end: FlowEnd| self.rules[end as usize].0 == "all";
            let is_named = is_open(from) && !is_open(from.other()) && Self::allows(&self.rules, from.other(), &flow);
            let is_reply = flow.is_tcp && flags == ACK && is_named;
            let opener = if is_reply { from.other() } else { from };
            self.connections.insert(flow, ModelConnection { opener, turns: is_reply.into(), has_ended: false });
        }
        is_allowed
    }
}

#[test]
fn the_filter_agrees_with_a_simple_model_however_packets_are_written() {
    let mut outcomes = [0; 2];
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut filter = TestFilter::new("all", "all");
        let mut model = FilterModel { rules: [MODEL_RULES[0]; 2], connections: HashMap::new() };
        for step in 0..3000 {
            match random.u16(..1000) {
                0..8 => {
                    model.set([(); 2].map(|()| random.choice(MODEL_RULES).unwrap()));
                    filter.set(model.rules[1].0, model.rules[0].0);
                }
                8..12 => filter.upgrade(),
                12 => {
                    filter.now += 24 * 3600;
                    model.connections.clear();
                }
                _ => {}
            }
            let from = random.choice(FlowEnd::BOTH).unwrap();
            let flow = ModelFlow {
                remote: random.choice([V4[1], V6[1], "10.9.9.9"]).unwrap(),
                is_tcp: random.bool(),
                ports: [(); 2].map(|()| random.choice([22, 53, 80]).unwrap()),
                vlan: random.choice([0, 0, 0, 7]).unwrap(),
            };
            let flags = if flow.is_tcp { random.choice([SYN, SYN | ACK, ACK, ACK]).unwrap() } else { ACK };
            let expected = model.passes(from, flow, flags);
            outcomes[usize::from(expected)] += 1;

            let ends = sent_by(from, [if flow.remote == V6[1] { V6[0] } else { V4[0] }, flow.remote]);
            let ports = sent_by(from, flow.ports);
            let (protocol, segment) = if flow.is_tcp { tcp(ports, flags) } else { udp(ports, &[0; 40]) };
            let options = random.choice([&[][..], &[], &[0; 8], &[0; 40]]).unwrap();
            let tags = match (flow.vlan, random.bool()) {
                (0, true) => vec![],
                (vlan, true) => vec![0x8100, vlan],
                (vlan, false) => vec![0x88a8, 0xe000, 0x8100, vlan],
            };
            let pieces = match random.u8(..4) {
                0 => vec![(Some((step, 0, true)), &segment[..24]), (Some((step, 24, false)), &segment[24..])],
                _ => vec![(None, &segment[..])],
            };
            for (fragment, piece) in pieces {
                let frame = tagged(&ip_with(ends, IpExtras { options, fragment }, (protocol, piece.to_vec())), &tags);
                let passes = filter.judged(from, &frame).is_ok();
                // A later fragment is of no use without the first, and a rule without ports lets it pass.
                let is_useless = !expected && fragment.is_some_and(|(_, offset, _)| offset > 0);
                let has_portless_rule = ["all", "192.0.2.0/24"].contains(&model.rules[from as usize].0);
                let context = format_args!("seed {seed}, step {step}: {from:?} {flow:?} {flags}");
                assert!(passes == expected || is_useless && has_portless_rule, "{context}");
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 30_000), "{outcomes:?}");
}

#[test]
fn no_flood_from_outside_pushes_out_a_connection_or_grows_the_table_without_bound() {
    let mut filter = TestFilter::new("1-9+udp:1-9", "443+udp:53");
    filter.connect(Remote, [1, 1]).unwrap();
    filter.tcp(Guest, [5000, 443], SYN).unwrap();
    filter.udp(Guest, [5000, 53]).unwrap();
    filter.udp(Remote, [1, 1]).unwrap();
    filter.udp(Guest, [1, 1]).unwrap();
    let flood = || (2..4).flat_map(|port| (1000..40_000).map(move |source| [port, source]));
    for ports in flood() {
        filter.udp(Remote, ports).unwrap();
    }
    assert_eq!(filter.udp(Guest, [1, 1]), Ok(()));
    for ports in flood() {
        filter.tcp(Remote, ports, SYN).unwrap();
        filter.tcp(Guest, ports, SYN | ACK).unwrap();
    }
    assert_eq!(filter.connect(Remote, [1, 2]), Ok(()));
    for ports in flood().take(65_536 - 2) {
        filter.connect(Remote, ports).unwrap();
    }
    assert_eq!(filter.connect(Remote, [1, 3]), Ok(()), "a full table locks nobody out");
    assert_eq!(filter.tcp(Guest, [1, 3], ACK), Ok(()));
    assert!(filter.connections.save(0).len() < 47 * (65_536 + 16_384 + 1024 + 10));

    filter.upgrade();
    assert_eq!(filter.tcp(Guest, [1, 1], ACK), Ok(()));
    assert_eq!(filter.tcp(Remote, [5000, 443], SYN | ACK), Ok(()));
    assert_eq!(filter.udp(Remote, [5000, 53]), Ok(()));
    assert_eq!(filter.connect(Guest, [5001, 443]), Ok(()));
    // Handshakes that the guest has never confirmed soon make room for connections that last.
    filter.now += 600;
    filter.connect(Remote, [1, 4]).unwrap();
    filter.tcp(Guest, [1, 4], ACK).unwrap();
    filter.now += 20 * 3600;
    assert_eq!([[1, 1], [1, 4], [2, 1000]].map(|ports| filter.tcp(Guest, ports, ACK).is_ok()), [true, true, false]);
}

#[test]
fn a_connection_lasts_while_it_is_used_and_a_reset_counts_only_if_it_is_believed() {
    let mut filter = TestFilter::new("nothing", "all");
    for port in 1..=3 {
        filter.connect(Guest, [port, 80]).unwrap();
    }
    filter.tcp(Remote, [2, 80], RST).unwrap();
    filter.tcp(Remote, [3, 80], RST).unwrap();
    filter.tcp(Guest, [3, 80], ACK).unwrap();
    filter.udp(Guest, [1, 53]).unwrap();
    filter.udp(Guest, [2, 53]).unwrap();
    for _ in 0..20 {
        filter.now += 100;
        assert_eq!(filter.udp(Remote, [1, 53]), Ok(()));
    }
    assert_eq!(filter.udp(Remote, [2, 53]), Err(InNotAllowed));
    assert_eq!([1, 2, 3].map(|port| filter.tcp(Remote, [port, 80], ACK).is_ok()), [true, false, true]);
    assert_eq!(filter.tcp(Remote, [1, 80], SYN | RST), Err(InNotAllowed));
}

#[test]
fn echoes_are_answered_and_only_errors_about_a_connection_pass() {
    for (ends, protocol, [request, reply, error]) in [(V4, 1, [8, 0, 3]), (V6, 58, [128, 129, 2])] {
        let mut filter = TestFilter::new("nothing", "icmp+udp:53");
        let echo = |from, kind, id| ip(sent_by(from, ends), icmp(protocol, kind, &[0, id, 0, 1]));
        let query = |port| ip(ends, udp([port, 53], &[0; 300]));
        filter.judged(Guest, &echo(Guest, request, 1)).unwrap();
        filter.judged(Guest, &query(1)).unwrap();
        assert_eq!(filter.judged(Remote, &echo(Remote, reply, 1)), Ok(()));
        assert_eq!(filter.judged(Remote, &echo(Remote, reply, 2)), Err(InNotAllowed));
        assert_eq!(filter.judged(Remote, &echo(Remote, request, 1)), Err(InNotAllowed));

        let router = if protocol == 1 { "10.1.0.1" } else { "2001:db8::1" };
        let about = |to, frame: Vec<u8>| ip([router, to], icmp(protocol, error, &[&[0; 4], &frame[14..]].concat()));
        assert_eq!(filter.judged(Remote, &about(ends[0], query(1))), Ok(()));
        assert_eq!(filter.judged(Remote, &about(ends[0], echo(Guest, request, 1))), Ok(()));
        assert_eq!(filter.judged(Remote, &about(ends[0], query(2))), Err(InNotAllowed));
        assert_eq!(filter.judged(Remote, &about(router, query(1))), Err(InNotAllowed));
        filter.set("nothing", "icmp");
        assert_eq!(filter.judged(Remote, &about(ends[0], query(1))), Err(InNotAllowed));
    }
}

#[test]
fn arp_discovery_and_dhcp_need_no_rule_and_their_likenesses_do() {
    let mut filter = TestFilter::new("nothing", "nothing");
    let solicitation = ip(V6, icmp(58, 135, &[0; 20]));
    let mut forwarded = solicitation.clone();
    forwarded[21] = 254;
    for from in FlowEnd::BOTH {
        let dhcp = [(V4, [68, 67]), (V4, [67, 68]), (V6, [546, 547]), (V6, [547, 546])];
        let dhcp = dhcp.map(|(ends, ports)| ip(ends, udp(ports, &[1; 300])));
        for frame in dhcp.iter().chain([&solicitation, &arp(1, V4[0])]) {
            assert_eq!(filter.judged(from, frame), Ok(()));
        }
        let ports = [[67, 53], [53, 67], [546, 547]].map(|ports| ip(V4, udp(ports, &[1; 300])));
        for frame in ports.iter().chain([&forwarded, &ip(V4, tcp([67, 68], SYN)), &ethernet(0x88b5, &[0; 46])]) {
            assert!(filter.judged(from, frame).is_err());
        }
    }
}

#[test]
fn fragments_and_source_routes_get_no_packet_past_the_rules() {
    for ends in [V4, V6] {
        let mut filter = TestFilter::new("all", "22");
        let fragment =
            |id, offset, segment| ip_with(ends, IpExtras { options: &[], fragment: Some((id, offset, true)) }, segment);
        assert_eq!(filter.judged(Guest, &fragment(1, 0, tcp([1, 22], SYN))), Ok(()));
        assert_eq!(filter.judged(Guest, &fragment(2, 0, tcp([1, 23], SYN))), Err(OutNotAllowed));
        assert_eq!(filter.judged(Guest, &fragment(1, 48, tcp([1, 23], SYN))), Ok(()));
        assert_eq!(filter.judged(Guest, &fragment(1, 8, tcp([1, 22], SYN))), Err(Uncheckable));
        for (id, offset) in [(1, 40), (2, 48), (3, 48)] {
            assert_eq!(filter.judged(Guest, &fragment(id, offset, tcp([1, 22], SYN))), Err(OutNotAllowed));
        }
    }
    let mut filter = TestFilter::new("all", "22");
    let loose = ip_with(V4, IpExtras { options: &[131, 7, 4, 9, 9, 9, 9, 0], fragment: None }, tcp([1, 22], SYN));
    let routed = ip(V6, (43, [&[6, 2, 0, 1][..], &[0; 20], &tcp([1, 22], SYN).1].concat()));
    for frame in [loose, routed] {
        assert_eq!(filter.judged(Guest, &frame), Err(Uncheckable));
        assert_eq!(filter.judged(Remote, &frame), Ok(()));
    }
}

#[test]
fn the_first_stored_form_opens_and_a_damaged_one_is_refused() {
    let addresses = [octets("::ffff:10.1.0.5"), octets("::ffff:192.0.2.1")].concat();
    let saved = [&[1, 1][..], &addresses, &[0, 0, 0, 6, 0, 22, 0, 99], &[0, 0, 0, 9, 0, 0]].concat();
    let mut filter = TestFilter::new("22", "nothing");
    filter.connections.restore(&saved, 0).unwrap();
    assert_eq!(filter.connections.save(0), saved);
    assert_eq!(filter.tcp(Guest, [22, 99], ACK), Ok(()));
    for damaged in [&saved[..0], &saved[..30], &[2], &[&[1, 99], &saved[2..]].concat()] {
        assert!(filter.connections.restore(damaged, 0).is_err());
    }
}
