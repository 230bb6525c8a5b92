//! Streams a port's frames to a client as pcapng, from a thread of its own.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption};
use pcap_file::pcapng::blocks::interface_statistics::{InterfaceStatisticsBlock, InterfaceStatisticsOption};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::api::Capture;
use crate::control::result_line;

/// Each has three buffers of about 4 MiB.
pub const MOST_CAPTURES: usize = 16;
/// How long the reader of a removed port's capture may take nothing, before it is given up.
const GRACE: Duration = Duration::from_secs(1);
const HANG_UP_CHECK: Duration = Duration::from_millis(100);

pub fn stream(mut capture: Capture, name: &str, mut wanted: u64, client: &UnixStream) -> Result<()> {
    client.set_write_timeout(Some(GRACE))?;
    let mut out = PcapNgWriter::new(result_line(()).into_bytes())?;
    let options = vec![InterfaceDescriptionOption::IfName(name.into())];
    out.write_pcapng_block(InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen: 0, options })?;
    let mut lost = 0;
    let mut is_last_round = false;
    while wanted > 0 && !is_last_round {
        send(out.get_mut(), client, &capture)?;
        // A client says nothing more, so anything readable is its end.
        let has_left = poll(&mut [PollFd::new(client, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        is_last_round = has_left || capture.has_ended();
        let frames = capture.read(if is_last_round { Duration::ZERO } else { HANG_UP_CHECK });
        for frame in frames.take(wanted.try_into().unwrap_or(usize::MAX)) {
            out.write_pcapng_block(EnhancedPacketBlock {
                interface_id: 0,
                timestamp: frame.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
                original_len: frame.bytes.len() as u32,
                data: frame.bytes.into(),
                options: vec![EnhancedPacketOption::Flags(if frame.is_from_port { 1 } else { 2 })],
            })?;
            wanted -= 1;
        }
        // What was lost after the last wanted frame does not count.
        if wanted > 0 {
            lost = capture.lost();
        }
    }
    let timestamp = SystemTime::UNIX_EPOCH.elapsed()?;
    let options = vec![InterfaceStatisticsOption::IsbIfDrop(lost)];
    out.write_pcapng_block(InterfaceStatisticsBlock { interface_id: 0, timestamp, options })?;
    Ok(send(out.get_mut(), client, &capture)?)
}

/// Empties `bytes`. It waits for a slow client only while the port exists.
fn send(bytes: &mut Vec<u8>, mut client: &UnixStream, capture: &Capture) -> io::Result<()> {
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        match client.write(rest) {
            Ok(sent) => rest = &rest[sent..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock && !capture.has_ended() => {}
            Err(error) => return Err(error),
        }
    }
    bytes.clear();
    Ok(())
}
