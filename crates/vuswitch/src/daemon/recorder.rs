//! Streams a port's frames to a client as pcapng, from a thread of its own.

use std::io::{BufWriter, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption};
use pcap_file::pcapng::blocks::interface_statistics::{InterfaceStatisticsBlock, InterfaceStatisticsOption};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::Value;
use vuswitch_core::{PortHandle, PortId, Tick};
use vuswitch_stages::capture::{CaptureReader, Direction};

use crate::control::Answer;

/// Each has two buffers of 4 MiB.
const MOST_CAPTURES: usize = 16;
/// How long the reader of a removed port's capture has to take the rest.
const GRACE: Duration = Duration::from_secs(1);
const HANG_UP_CHECK: Duration = Duration::from_millis(100);

/// The running captures, each with its port and its client.
#[derive(Default)]
pub struct Recorders(Vec<(PortId, Arc<UnixStream>)>);

impl Recorders {
    pub fn start(&mut self, port: &PortHandle, count: Option<u64>, client: BorrowedFd<'_>) -> Result<()> {
        self.0.retain(|(_, client)| Arc::strong_count(client) > 1);
        ensure!(self.0.len() < MOST_CAPTURES, "at most {MOST_CAPTURES} captures can run at once; end one");
        let (port, client) = (port.clone(), Arc::new(UnixStream::from(client.try_clone_to_owned()?)));
        client.set_nonblocking(false)?;
        self.0.push((port.id(), client.clone()));
        std::thread::Builder::new().name("capture".to_owned()).spawn(move || {
            // An error means that the client has left.
            let _ = stream(&port, count.unwrap_or(u64::MAX), &client);
            let _ = client.shutdown(std::net::Shutdown::Both);
        })?;
        Ok(())
    }

    /// Ends the captures of ports that are gone. Each keeps its port's number from being used again until then.
    pub fn end_unless(&mut self, is_there: impl Fn(PortId) -> bool) {
        for (_, client) in self.0.extract_if(.., |(port, _)| !is_there(*port)) {
            let _ = client.shutdown(std::net::Shutdown::Read);
            let client = Arc::downgrade(&client);
            tokio::task::spawn_local(async move {
                tokio::time::sleep(GRACE).await;
                client.upgrade().map(|client| client.shutdown(std::net::Shutdown::Both))
            });
        }
    }
}

fn stream(port: &PortHandle, mut wanted: u64, mut client: &UnixStream) -> Result<()> {
    let mut reader = CaptureReader::start(port);
    client.write_all(Answer::Result(Value::Null).to_line().as_bytes())?;
    let mut out = PcapNgWriter::new(BufWriter::with_capacity(128 << 10, client))?;
    let options = vec![InterfaceDescriptionOption::IfName(port.log().name().into())];
    out.write_pcapng_block(InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen: 0, options })?;
    let at_tick_zero = SystemTime::UNIX_EPOCH.elapsed()?.saturating_sub(Tick::now() - Tick(0));
    let (mut lost, mut is_last_round) = (0, false);
    while wanted > 0 && !is_last_round {
        out.get_mut().flush()?;
        // A client says nothing more, so anything readable is its end.
        is_last_round = poll(&mut [PollFd::new(&client, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        let recording = reader.read(if is_last_round { Duration::ZERO } else { HANG_UP_CHECK });
        for (time, direction, frame) in recording.frames().take(wanted.try_into().unwrap_or(usize::MAX)) {
            out.write_pcapng_block(EnhancedPacketBlock {
                interface_id: 0,
                timestamp: at_tick_zero + (time - Tick(0)),
                original_len: frame.len() as u32,
                data: frame.into(),
                options: vec![EnhancedPacketOption::Flags(if direction == Direction::Ingress { 1 } else { 2 })],
            })?;
            wanted -= 1;
        }
        lost += if wanted > 0 { recording.lost } else { 0 };
    }
    let (timestamp, options) = (SystemTime::UNIX_EPOCH.elapsed()?, vec![InterfaceStatisticsOption::IsbIfDrop(lost)]);
    out.write_pcapng_block(InterfaceStatisticsBlock { interface_id: 0, timestamp, options })?;
    Ok(out.get_mut().flush()?)
}
