//! Queries and answers on the wire.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use smoltcp::wire::{DnsPacket, DnsQuestion, DnsRecord, DnsRecordData};

use crate::router::names::Resolved;

pub const A: u16 = 1;
pub const PTR: u16 = 12;
pub const AAAA: u16 = 28;
const OPT: u8 = 41;
const HEADER: usize = 12;

const RESPONSE: u16 = 0x8000;
const OPCODE: u16 = 0x7800;
const AUTHORITATIVE: u16 = 0x0400;
const RECURSION_DESIRED: u16 = 0x0100;
const RECURSION_AVAILABLE: u16 = 0x0080;
/// The wishes for authentic data, and for no checking.
const DNSSEC_WISHES: u16 = 0x0030;

const LOCAL_SECONDS: u32 = 10;
const LONGEST_CHAIN: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResponseCode {
    Success = 0,
    ServerFailure = 2,
    NoSuchName = 3,
    Refused = 5,
}

impl ResponseCode {
    pub fn is_in(self, answer: &[u8]) -> bool {
        answer.get(3).is_some_and(|flags| flags & 0xf == self as u8)
    }
}

pub struct DnsQuery {
    id: u16,
    flags: u16,
    /// As the guest wrote it: the name, the type and the class.
    question: Vec<u8>,
    pub name: Rc<str>,
    pub kind: u16,
    /// From EDNS: the longest answer, and whether it may have signatures.
    extensions: Option<(u16, bool)>,
}

fn word(message: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*message.get(at..)?.first_chunk()?))
}

/// In lower case, with no final dot. A dot within a label is escaped, like whatever is not printable.
fn name_of(message: &[u8], name: &[u8]) -> Option<Rc<str>> {
    let packet = DnsPacket::new_unchecked(message);
    let mut labels = Vec::new();
    let mut len = 0;
    for label in packet.parse_name(name) {
        let label = label.ok()?.to_ascii_lowercase();
        len = Some(len + label.len() + 1).filter(|&len| len < 255)?;
        labels.push(label.escape_ascii().to_string().replace('.', "\\x2e"));
    }
    Some(labels.join(".").into())
}

impl DnsQuery {
    pub fn parse(message: &[u8]) -> Option<Self> {
        let flags = word(message, 2).filter(|flags| flags & (RESPONSE | OPCODE) == 0 && word(message, 4) == Some(1))?;
        let (rest, question) = DnsQuestion::parse(message.get(HEADER..)?).ok()?;
        let extensions = match *rest {
            [0, 0, OPT, high, low, _, _, wishes, ..] => Some((u16::from_be_bytes([high, low]), wishes & 0x80 != 0)),
            _ => None,
        };
        Some(Self {
            id: word(message, 0)?,
            flags,
            question: message[HEADER..message.len() - rest.len()].to_vec(),
            // With no message to point into, a compressed name is refused.
            name: name_of(&[], question.name)?,
            kind: question.type_.into(),
            extensions,
        })
    }

    fn message(&self, id: u16, flags: u16, question: &[u8], records: &[Vec<u8>]) -> Vec<u8> {
        let header = [id, flags, 1, records.len() as u16, 0, self.extensions.is_some().into()].map(u16::to_be_bytes);
        let mut message = [header.as_flattened(), question, &records.concat()].concat();
        if let Some((longest, wants_signatures)) = self.extensions {
            let [high, low] = longest.clamp(512, 4096).to_be_bytes();
            message.extend([0, 0, OPT, high, low, 0, 0, u8::from(wants_signatures) << 7, 0, 0, 0]);
        }
        message
    }

    /// The bare question, so that nothing else of the guest's leaves the host.
    pub fn relayed(&self, id: u16) -> Vec<u8> {
        let (name, kind_and_class) = self.question.split_at(self.question.len() - 4);
        let question = [&name.to_ascii_lowercase()[..], kind_and_class].concat();
        self.message(id, self.flags & (RECURSION_DESIRED | DNSSEC_WISHES), &question, &[])
    }

    /// The gateway's own answer, with the data of each record.
    pub fn answer(&self, code: ResponseCode, data: &[Vec<u8>]) -> Vec<u8> {
        const THE_QUESTION: [u8; 2] = [0xc0, HEADER as u8];
        let record = |data: &Vec<u8>| {
            let kind_and_class = &self.question[self.question.len() - 4..];
            [&THE_QUESTION, kind_and_class, &LOCAL_SECONDS.to_be_bytes(), &(data.len() as u16).to_be_bytes(), data]
                .concat()
        };
        let authority =
            if matches!(code, ResponseCode::Success | ResponseCode::NoSuchName) { AUTHORITATIVE } else { 0 };
        let flags = RESPONSE | RECURSION_AVAILABLE | authority | self.flags & RECURSION_DESIRED | code as u16;
        self.message(self.id, flags, &self.question, &data.iter().map(record).collect::<Vec<_>>())
    }

    /// A server's answer as the guest must get it, if it is one to this question under that id.
    pub fn adopt(&self, id: u16, answer: &[u8]) -> Option<Vec<u8>> {
        let (question, records) = answer.get(HEADER..)?.split_at_checked(self.question.len())?;
        let is_ours = word(answer, 0)? == id && word(answer, 2)? & RESPONSE != 0 && word(answer, 4)? == 1;
        (is_ours && question.eq_ignore_ascii_case(&self.question))
            .then(|| [&self.id.to_be_bytes(), &answer[2..HEADER], &self.question, records].concat())
    }

    /// What an answer to this query leads to from its name, through any CNAMEs, and for how long.
    pub fn resolved_by(&self, answer: &[u8]) -> Vec<(Resolved, Duration)> {
        let mut rest = answer.get(HEADER + self.question.len()..).unwrap_or_default();
        let next_record = |_| {
            let (after, record) = DnsRecord::parse(rest).ok()?;
            rest = after;
            let resolved = match record.data {
                DnsRecordData::A(address) => Some(Resolved::Address(address.into())),
                DnsRecordData::Aaaa(address) => Some(Resolved::Address(IpAddr::V6(address))),
                DnsRecordData::Cname(target) => Some(Resolved::Alias(name_of(answer, target)?)),
                DnsRecordData::Other(..) => None,
            };
            Some((name_of(answer, record.name)?, resolved, Duration::from_secs(record.ttl.into())))
        };
        let records: Vec<_> = (0..word(answer, 6).unwrap_or(0).min(256)).map_while(next_record).collect();
        let mut found = Vec::new();
        let mut owner = Some(self.name.clone());
        for _ in 0..LONGEST_CHAIN {
            let Some(name) = owner.take() else { break };
            for (resolved, time) in
                records.iter().filter(|it| it.0 == name).filter_map(|it| Some((it.1.clone()?, it.2)))
            {
                if let Resolved::Alias(target) = &resolved {
                    owner = Some(target.clone());
                }
                found.push((resolved, time));
            }
        }
        found
    }
}

/// `None` if a label is empty or too long.
pub fn encode_name(name: &str) -> Option<Vec<u8>> {
    let label = |label: &str| (1..64).contains(&label.len()).then(|| [&[label.len() as u8], label.as_bytes()].concat());
    let labels: Vec<_> = name.split('.').map(label).collect::<Option<_>>()?;
    Some([labels.concat(), vec![0]].concat()).filter(|name| name.len() <= 255)
}

/// The address that a name under `in-addr.arpa` or `ip6.arpa` stands for.
pub fn reversed_address(name: &str) -> Option<IpAddr> {
    if let Some(octets) = name.strip_suffix(".in-addr.arpa") {
        return octets.rsplit('.').collect::<Vec<_>>().join(".").parse().ok().map(IpAddr::V4);
    }
    let nibbles: String = name.strip_suffix(".ip6.arpa").filter(|nibbles| nibbles.len() == 63)?.rsplit('.').collect();
    u128::from_str_radix(&nibbles, 16).ok().map(|bits| IpAddr::V6(bits.into()))
}
