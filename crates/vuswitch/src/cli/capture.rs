//! `vuswitch capture`: copies the switch's pcapng stream to a file or a pipe, in whole blocks.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::control::{self, Request};

const PACKET_BLOCK: u32 = 6;
const STATISTICS_BLOCK: u32 = 5;
/// Where the switch's statistics block has its only option's value: the frames lost.
const LOST_AT: usize = 24;
const LONGEST_BLOCK: usize = 1 << 20;

pub fn run(control: Option<&Path>, name: String, destination: &Path, count: Option<u64>) -> Result<()> {
    let is_stdout = destination == Path::new("-");
    ensure!(!is_stdout || !io::stdout().is_terminal(), "pcapng is not for a terminal; pipe it, or name a file");
    let ((), mut stream) = control::open(control, &Request::Capture { name: name.clone(), count })?;
    let mut out = BufWriter::with_capacity(128 << 10, open(destination, is_stdout)?);
    end_on_signal(stream.get_ref().try_clone()?)?;
    let _ = writeln!(io::stderr(), "capturing on port {name}");

    let mut block = Vec::new();
    let mut frames = 0u64;
    let mut lost = None;
    while let Some(kind) = read_block(&mut stream, &mut block) {
        frames += u64::from(kind == PACKET_BLOCK);
        if kind == STATISTICS_BLOCK {
            lost = block.get(LOST_AT..).and_then(<[u8]>::first_chunk).map(|&bytes| u64::from_ne_bytes(bytes));
        }
        out.write_all(&block)?;
        if stream.buffer().len() < block.len() {
            out.flush()?;
        }
    }
    out.flush()?;
    let lost =
        lost.with_context(|| format!("the switch stopped or was upgraded, after {frames} frames; capture again"))?;
    let _ = writeln!(io::stderr(), "{frames} frames captured, {lost} lost to a slow reader");
    Ok(())
}

fn open(destination: &Path, is_stdout: bool) -> Result<File> {
    if is_stdout {
        return Ok(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?.into());
    }
    // Guests' traffic is nobody else's business.
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(destination);
    file.with_context(|| format!("cannot write to {destination:?}"))
}

/// Returns the block's type, or `None` at the end of the stream.
fn read_block(stream: &mut impl Read, block: &mut Vec<u8>) -> Option<u32> {
    let mut start = [[0; 4]; 2];
    stream.read_exact(start.as_flattened_mut()).ok()?;
    let [kind, len] = start.map(u32::from_ne_bytes);
    block.clear();
    block.extend(start.as_flattened());
    block.resize((len as usize).clamp(block.len(), LONGEST_BLOCK), 0);
    stream.read_exact(&mut block[8..]).ok().map(|()| kind)
}

/// Asks the switch to finish the stream, so that the file ends properly.
fn end_on_signal(socket: UnixStream) -> Result<()> {
    Ok(crate::signals::on_stop_signal(move || {
        let _ = socket.shutdown(Shutdown::Write);
        // Whoever reads our output may never take the rest.
        std::thread::sleep(Duration::from_secs(10));
        std::process::exit(1);
    })?)
}
