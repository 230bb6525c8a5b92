//! Streams a port's frames to a client as pcapng, from a thread of its own.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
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

use crate::api::{Capture, Switch};
use crate::control::{RefusalCode, result_line};

/// Each has three buffers of about 4 MiB.
const MOST_CAPTURES: usize = 16;
/// How long the reader of a removed port's capture may take nothing, before it is given up.
const GRACE: Duration = Duration::from_secs(1);
const HANG_UP_CHECK: Duration = Duration::from_millis(100);

/// Each running capture has a clone of the counter.
#[derive(Default)]
pub struct Recorders(Arc<()>);

impl Recorders {
    pub fn start(&self, switch: &Switch, name: &str, count: Option<u64>, client: UnixStream) -> Result<()> {
        ensure!(
            Arc::strong_count(&self.0) <= MOST_CAPTURES,
            RefusalCode::Limit.because(format_args!("at most {MOST_CAPTURES} captures can run at once; end one"))
        );
        let capture = switch.capture(name)?;
        client.set_nonblocking(false)?;
        client.set_write_timeout(Some(GRACE))?;
        let name = name.to_owned();
        let counted = self.0.clone();
        std::thread::Builder::new().name("capture".to_owned()).spawn(move || {
            // An error means that the client has left.
            let _ = stream(capture, &name, count.unwrap_or(u64::MAX), &client);
            drop(counted);
            let _ = client.shutdown(Shutdown::Both);
        })?;
        Ok(())
    }
}

fn stream(mut capture: Capture, name: &str, mut wanted: u64, client: &UnixStream) -> Result<()> {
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
