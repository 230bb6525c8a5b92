//! `vuswitch-guest pipe`: a byte stream between two guests, over the memory of an ivshmem device.
//!
//! Each member has a sixteenth of the memory, as a ring for what it receives. Both ends poll, because a stock guest
//! hears a doorbell only through VFIO and an IOMMU.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use vuswitch_guest_abi::{CacheLine, PAGE};

use crate::mapping::FileMapping;

const MOST_MEMBERS: usize = 16;
const POSITION_REGISTER: usize = 8;
const BEAT_TIME: Duration = Duration::from_millis(100);
/// An end that has missed so many of our beats is gone.
const MOST_MISSED_BEATS: u32 = 100;
const LONGEST_SLEEP: Duration = Duration::from_millis(5);
const RECEIVER: usize = 0;
const SENDER: usize = 1;

#[derive(clap::Args)]
pub struct PipeOptions {
    /// The number that the listener has printed
    #[arg(required_unless_present = "listen", value_parser = clap::value_parser!(u8).range(..MOST_MEMBERS as i64))]
    peer: Option<u8>,
    /// Receive one stream
    #[arg(long, conflicts_with = "peer")]
    listen: bool,
    /// The device's PCI address, if the guest has several
    #[arg(long, value_name = "0000:00:04.0")]
    device: Option<String>,
}

#[repr(C)]
struct PipeHeader {
    /// A listener's random number, whose low bits are the stream's phase.
    session: CacheLine<AtomicU64>,
    /// By `RECEIVER` and `SENDER`: how many bytes each has moved, and its sign of life.
    positions: [CacheLine<AtomicU64>; 2],
    beats: [CacheLine<AtomicU32>; 2],
}

const LISTENING: u64 = 0;
const FLOWING: u64 = 1;
const ENDED: u64 = 2;
const PHASE: u64 = 3;

struct PipeEnd {
    memory: FileMapping,
    start: usize,
    ring_len: usize,
    side: usize,
    missed_beats: AtomicU32,
}

fn find_device(address: Option<&str>) -> Result<PathBuf> {
    let has = |device: &Path, file, id| fs::read_to_string(device.join(file)).is_ok_and(|text| text.trim() == id);
    let devices = fs::read_dir("/sys/bus/pci/devices")?.flatten().map(|entry| entry.path());
    let is_wanted = |it: &PathBuf| {
        has(it, "vendor", "0x1af4") && has(it, "device", "0x1110") && address.is_none_or(|name| it.ends_with(name))
    };
    match &devices.filter(is_wanted).collect::<Vec<_>>()[..] {
        [device] => Ok(device.clone()),
        [] => bail!("there is no such ivshmem device; give QEMU the flags that `vuswitch port show --for qemu` prints"),
        _ => bail!("there are several ivshmem devices; name one with --device"),
    }
}

fn map(resource: PathBuf) -> Result<FileMapping> {
    let file = File::options().read(true).write(true).open(&resource);
    let file = file.with_context(|| format!("cannot open {resource:?}; run this as root"))?;
    Ok(FileMapping::new(&file, file.metadata()?.len() as usize)?)
}

pub fn run(options: &PipeOptions) -> Result<()> {
    let device = find_device(options.device.as_deref())?;
    // It fails where a driver has enabled the device already.
    let _ = fs::write(device.join("enable"), "1");
    // SAFETY: the register is an atomic integer.
    let own = unsafe { map(device.join("resource0"))?.at::<AtomicU32>(POSITION_REGISTER).load(Relaxed) } as usize;
    ensure!(own < MOST_MEMBERS, "the device has no number of vuswitch's; use ivshmem-doorbell on a shared: port");
    let memory = map(device.join("resource2"))?;
    let slot = memory.len / MOST_MEMBERS;
    ensure!(slot > PAGE, "the device has too little memory; give it at least 1M");
    let (member, side) = options.peer.map_or((own, RECEIVER), |peer| (peer.into(), SENDER));
    let end = &*Box::leak(Box::new(PipeEnd {
        memory,
        start: member * slot,
        ring_len: slot - PAGE,
        side,
        missed_beats: 0.into(),
    }));
    if options.listen {
        eprintln!("listening as member {own}");
        end.receive()
    } else {
        end.send().with_context(|| format!("cannot send to member {member}"))
    }
}

impl PipeEnd {
    fn header(&self) -> &PipeHeader {
        // SAFETY: the header is all atomics.
        unsafe { self.memory.at(self.start) }
    }

    /// Reads and writes of the standard streams may wait for long, so a thread does this.
    fn start_beating(&'static self) {
        thread::spawn(move || {
            let beats = &self.header().beats;
            loop {
                let theirs = beats[1 - self.side].load(Relaxed);
                beats[self.side].fetch_add(1, Relaxed);
                thread::sleep(BEAT_TIME);
                let is_missed = beats[1 - self.side].load(Relaxed) == theirs;
                self.missed_beats.store(if is_missed { self.missed_beats.load(Relaxed) + 1 } else { 0 }, Relaxed);
            }
        });
    }

    /// Waits until `look` finds something. It is an error if the other end of `session` goes meanwhile.
    fn wait<T>(&self, session: u64, look: impl Fn(u64) -> Option<T>) -> Result<T> {
        let mut pause = Duration::from_micros(20);
        loop {
            let now = self.header().session.load(SeqCst);
            ensure!(now & !PHASE == session, "another listener has taken the place of this stream's");
            if let Some(found) = look(now & PHASE) {
                return Ok(found);
            }
            if now & PHASE == LISTENING {
                self.missed_beats.store(0, Relaxed);
            }
            ensure!(
                self.missed_beats.load(Relaxed) < MOST_MISSED_BEATS,
                "the other end has gone, or its guest is paused"
            );
            thread::sleep(pause);
            pause = LONGEST_SLEEP.min(pause * 2);
        }
    }

    /// Where the next bytes lie in the memory, and how many of `len` lie together.
    fn span(&self, position: u64, len: u64) -> (usize, usize) {
        let offset = (position % self.ring_len as u64) as usize;
        (self.start + PAGE + offset, len.min((self.ring_len - offset) as u64) as usize)
    }

    fn receive(&'static self) -> Result<()> {
        let PipeHeader { session, positions, .. } = self.header();
        let ours = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0) & !PHASE;
        session.store(ours | ENDED, SeqCst);
        positions.iter().for_each(|position| position.store(0, SeqCst));
        session.store(ours, SeqCst);
        self.start_beating();
        let mut buffer = vec![0; self.ring_len];
        let mut position = 0;
        loop {
            let unread = |phase| {
                Some(positions[SENDER].load(SeqCst).wrapping_sub(position)).filter(|&len| len > 0 || phase == ENDED)
            };
            let (at, len) = self.span(position, self.wait(ours, unread)?);
            if len == 0 {
                return Ok(());
            }
            self.memory.read(at, &mut buffer[..len]);
            io::stdout()
                .write_all(&buffer[..len])
                .and_then(|()| io::stdout().flush())
                .context("cannot write the stream")?;
            position += len as u64;
            positions[RECEIVER].store(position, SeqCst);
        }
    }

    fn send(&'static self) -> Result<()> {
        let PipeHeader { session, positions, .. } = self.header();
        let claim = |now| (now != 0 && now & PHASE == LISTENING).then_some(now | FLOWING);
        let mut attempts = (0..MOST_MISSED_BEATS)
            .map(|_| session.fetch_update(SeqCst, SeqCst, claim).map_err(|_| thread::sleep(BEAT_TIME)));
        let ours =
            attempts.find_map(Result::ok).context("it does not listen; run `vuswitch-guest pipe --listen` there")?;
        self.start_beating();
        let mut buffer = vec![0; self.ring_len];
        let mut position = 0;
        let room = |position: u64| {
            (self.ring_len as u64).saturating_sub(position.wrapping_sub(positions[RECEIVER].load(SeqCst)))
        };
        loop {
            let (at, len) = self.span(position, self.wait(ours, |_| Some(room(position)).filter(|&room| room > 0))?);
            let len = io::stdin().read(&mut buffer[..len]).context("cannot read the stream")?;
            if len == 0 {
                break;
            }
            self.wait(ours, |_| Some(()))?;
            self.memory.write(at, &buffer[..len]);
            position += len as u64;
            positions[SENDER].store(position, SeqCst);
        }
        self.wait(ours, |_| (room(position) == self.ring_len as u64).then_some(()))?;
        let _ = session.compare_exchange(ours | FLOWING, ours | ENDED, SeqCst, SeqCst);
        Ok(())
    }
}
