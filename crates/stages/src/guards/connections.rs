//! The connections of one port.
//!
//! Each opener has a table for each phase, so a flood can only push out entries that have come no further than its own.

use vuswitch_core::Fault;
use vuswitch_core::packet::summary::IpFragment;
use vuswitch_core::packet::transport::{ICMP, ICMP_V6, TCP};

use super::flow::{FlowEnd, FlowKey, FlowStep};
use super::flow_table::{FlowEntry, FlowHasher, FlowTable, HashedFlow};

const MOST_ESTABLISHED: usize = 65_536;
const MOST_IN_OTHER_PHASES: usize = 16_384;
const MOST_FRAGMENTED: usize = 1024;
/// In seconds, as are the other times.
const FRAGMENT_TIMEOUT: u32 = 60;

/// The bits of a connection's note: that an end has sent a FIN, and that it has sent a reset.
const FINISHED: [u16; 2] = [1, 2];
const RESET: [u16; 2] = [4, 8];
const BOTH_FINISHED: u16 = FINISHED[0] | FINISHED[1];
/// The guest has not gone on after its handshake, whose last packet anybody could have sent blindly.
const UNCONFIRMED: u16 = 16;
/// More of these are a flood, and would let anybody lengthen an upgrade's pause.
const MOST_SAVED_UNANSWERED: usize = 1024;

/// The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FlowPhase {
    /// Its opener has gone on after an answer. Nothing pushes it out.
    Established = 0,
    /// It has been answered and no more, or it is closed, or the established ones have no room for it.
    Answered = 1,
    Unanswered = 2,
    /// Its rule has gone. It is remembered so that its other end cannot open it again by carrying on.
    Ended = 3,
}

const PHASES: [FlowPhase; 4] = [FlowPhase::Established, FlowPhase::Answered, FlowPhase::Unanswered, FlowPhase::Ended];
/// The tables of connections come first, and then one for the fragmented packets of each end.
const CONNECTION_TABLES: usize = 2 * PHASES.len();

/// Where a connection was found.
#[derive(Clone, Copy)]
pub(super) struct KnownFlow {
    pub opener: FlowEnd,
    pub phase: FlowPhase,
    index: usize,
    note: u16,
}

impl KnownFlow {
    pub fn is_closed(&self) -> bool {
        self.note != 0 && self.phase != FlowPhase::Established
    }
}

pub(super) struct ConnectionTable {
    hasher: FlowHasher,
    tables: [FlowTable; CONNECTION_TABLES + 2],
    /// The table that the last connection was in, which is tried first.
    likeliest: usize,
}

impl Default for ConnectionTable {
    fn default() -> Self {
        let limit = |table: usize| match PHASES.get(table / 2) {
            Some(FlowPhase::Established) => MOST_ESTABLISHED,
            Some(FlowPhase::Ended) => MOST_ESTABLISHED + 2 * MOST_IN_OTHER_PHASES,
            Some(_) => MOST_IN_OTHER_PHASES,
            None => MOST_FRAGMENTED,
        };
        let tables = std::array::from_fn(|table| FlowTable::new(limit(table)));
        Self { hasher: FlowHasher::default(), tables, likeliest: 0 }
    }
}

fn table_of(phase: FlowPhase, opener: FlowEnd) -> usize {
    2 * phase as usize + opener as usize
}

#[inline(always)]
fn timeout(phase: FlowPhase, protocol: u8, note: u16) -> u32 {
    match (phase, protocol) {
        (FlowPhase::Established, TCP) if note == 0 => 24 * 3600,
        (FlowPhase::Established, TCP) if note & UNCONFIRMED != 0 => 600,
        (FlowPhase::Established, TCP) => 3600,
        (_, ICMP | ICMP_V6) => 30,
        (FlowPhase::Established, _) => 180,
        _ => 120,
    }
}

impl ConnectionTable {
    #[inline(always)]
    pub fn hashed(&self, key: FlowKey) -> HashedFlow {
        self.hasher.hashed(key)
    }

    /// A short cut for a packet that carries on a connection like the last one, and changes nothing but its time.
    #[inline(always)]
    pub fn refresh(&mut self, flow: &HashedFlow, from: FlowEnd, now: u32) -> bool {
        let table = self.likeliest % CONNECTION_TABLES;
        let phase = PHASES[table / 2];
        let is_opener = table % 2 == from as usize;
        let stays = match phase {
            FlowPhase::Established => true,
            FlowPhase::Answered => !is_opener,
            FlowPhase::Unanswered => is_opener,
            FlowPhase::Ended => false,
        };
        match self.tables[table].find(flow) {
            Some((_, entry)) if stays && entry.expires > now && entry.note == 0 => {
                entry.expires = now + timeout(phase, flow.key.protocol(), 0);
                true
            }
            _ => false,
        }
    }

    pub fn find(&mut self, flow: &HashedFlow, now: u32) -> Option<KnownFlow> {
        for (number, table) in self.tables[..CONNECTION_TABLES].iter_mut().enumerate() {
            let Some((index, &mut FlowEntry { expires, note })) = table.find(flow) else { continue };
            if expires <= now {
                table.remove(index);
                break;
            }
            self.likeliest = number;
            return Some(KnownFlow { opener: FlowEnd::BOTH[number % 2], phase: PHASES[number / 2], index, note });
        }
        None
    }

    /// For the connection that was last found.
    pub fn forget(&mut self, known: KnownFlow) {
        self.tables[table_of(known.phase, known.opener)].remove(known.index);
    }

    /// Adds a connection that is not known, whose first packet came `from` an end.
    pub fn open(&mut self, flow: &HashedFlow, opener: FlowEnd, from: FlowEnd, now: u32) {
        self.put(flow, if from == opener { FlowPhase::Unanswered } else { FlowPhase::Answered }, opener, 0, now);
    }

    /// Notes a packet of the connection that was last found, which has not ended.
    pub fn advance(&mut self, flow: &HashedFlow, known: KnownFlow, from: FlowEnd, step: FlowStep, now: u32) {
        let ending = known.note & !UNCONFIRMED;
        let mut note = match step {
            FlowStep::Finish => ending | FINISHED[from as usize],
            FlowStep::Reset => ending | RESET[from as usize],
            // An end that carries on has not believed the reset, which anybody could have sent.
            FlowStep::Carry => ending & !RESET[from.other() as usize],
            _ => ending,
        };
        let is_closed = note >= BOTH_FINISHED;
        let is_opener = from == known.opener;
        // A SYN that is repeated shows nothing, but an echo request that is does.
        let goes_on = is_opener && (step != FlowStep::Open || flow.key.protocol() != TCP);
        let phase = match known.phase {
            FlowPhase::Unanswered if is_opener || is_closed => FlowPhase::Unanswered,
            FlowPhase::Established if !is_closed => FlowPhase::Established,
            FlowPhase::Answered
                if goes_on && !is_closed && self.tables[table_of(FlowPhase::Established, from)].has_room(now) =>
            {
                FlowPhase::Established
            }
            _ => FlowPhase::Answered,
        };
        let is_unconfirmed = match known.phase {
            FlowPhase::Established => known.note & UNCONFIRMED != 0 && (is_opener || step == FlowStep::Accept),
            _ => from == FlowEnd::Remote && flow.key.protocol() == TCP,
        };
        if phase == FlowPhase::Established && is_unconfirmed {
            note |= UNCONFIRMED;
        }
        if phase != known.phase {
            self.forget(known);
        }
        self.put(flow, phase, known.opener, note, now);
    }

    fn put(&mut self, flow: &HashedFlow, phase: FlowPhase, opener: FlowEnd, note: u16, now: u32) {
        let entry = FlowEntry { expires: now + timeout(phase, flow.key.protocol(), note), note };
        self.tables[table_of(phase, opener)].insert(flow, entry, now);
    }

    /// Lets the other fragments of a packet follow its first, of `len` bytes.
    pub fn expect_fragments(&mut self, flow: &HashedFlow, from: FlowEnd, len: u16, now: u32) {
        let entry = FlowEntry { expires: now + FRAGMENT_TIMEOUT, note: len };
        self.tables[CONNECTION_TABLES + from as usize].insert(flow, entry, now);
    }

    /// Whether the first fragment has passed, and this one replaces none of it.
    pub fn is_expected(&mut self, flow: &HashedFlow, from: FlowEnd, fragment: IpFragment, now: u32) -> bool {
        let first = self.tables[CONNECTION_TABLES + from as usize].find(flow);
        first.is_some_and(|(_, first)| first.expires > now && fragment.offset >= first.note)
    }

    /// Ends the connections that their openers could no longer open, and forgets the ended ones that they could.
    pub fn apply_rules(&mut self, allows: impl Fn(FlowEnd, &FlowKey) -> bool, now: u32) {
        let (live, rest) = self.tables.split_at_mut(table_of(FlowPhase::Ended, FlowEnd::Guest));
        for (ended, opener) in rest.iter_mut().zip(FlowEnd::BOTH) {
            ended.retain(|key, entry| entry.expires > now && !allows(opener, key));
            for table in live.iter_mut().skip(opener as usize).step_by(2) {
                table.retain(|key, entry| {
                    let is_allowed = allows(opener, key);
                    if !is_allowed {
                        ended.insert(&self.hasher.hashed(*key), entry, now);
                    }
                    is_allowed
                });
            }
        }
    }

    pub fn save(&self, now: u32) -> Vec<u8> {
        let mut bytes = vec![SavedFlow::VERSION];
        for (table, entries) in (0..).zip(&self.tables) {
            let is_unanswered = usize::from(table) == table_of(FlowPhase::Unanswered, FlowEnd::Remote);
            let older = if is_unanswered { entries.iter().len().saturating_sub(MOST_SAVED_UNANSWERED) } else { 0 };
            for (&FlowKey(key), &FlowEntry { expires, note }) in
                entries.iter().skip(older).filter(|(_, it)| it.expires > now)
            {
                SavedFlow { table, key, seconds_left: expires - now, note }.write(&mut bytes);
            }
        }
        bytes
    }

    pub fn restore(&mut self, saved: &[u8], now: u32) -> Result<(), Fault> {
        let [SavedFlow::VERSION, records @ ..] = saved else {
            return Err("its connections are in an unknown form".into());
        };
        for record in records.chunks(SavedFlow::LEN) {
            let SavedFlow { table, key, seconds_left, note } =
                SavedFlow::read(record).ok_or("its state is cut short")?;
            let table = self.tables.get_mut(usize::from(table)).ok_or("its state is damaged")?;
            let entry = FlowEntry { expires: now.saturating_add(seconds_left), note };
            table.insert(&self.hasher.hashed(FlowKey(key)), entry, now);
        }
        Ok(())
    }
}

/// The stored form of an entry, in this order and big-endian.
struct SavedFlow {
    table: u8,
    key: [u64; 5],
    seconds_left: u32,
    note: u16,
}

impl SavedFlow {
    const VERSION: u8 = 1;
    const LEN: usize = 47;

    fn write(&self, bytes: &mut Vec<u8>) {
        bytes.push(self.table);
        bytes.extend(self.key.map(u64::to_be_bytes).as_flattened());
        bytes.extend(self.seconds_left.to_be_bytes());
        bytes.extend(self.note.to_be_bytes());
    }

    fn read(record: &[u8]) -> Option<Self> {
        let &[table, ref key @ .., s0, s1, s2, s3, n0, n1] = record.first_chunk::<{ Self::LEN }>()?;
        let key = std::array::from_fn(|word| u64::from_be_bytes(key.as_chunks().0[word]));
        Some(Self {
            table,
            key,
            seconds_left: u32::from_be_bytes([s0, s1, s2, s3]),
            note: u16::from_be_bytes([n0, n1]),
        })
    }
}
