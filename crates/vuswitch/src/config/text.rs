//! Reads a config file's text, however an editor saved it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

const MOST_BYTES: usize = 4 << 20;

/// A config file's text, as it was at one time.
pub struct ConfigText {
    pub(super) path: PathBuf,
    pub(super) text: String,
}

impl ConfigText {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read(path).with_context(|| format!("cannot read the config file {path:?}"))?;
        Ok(Self { path: path.to_owned(), text })
    }
}

fn read(path: &Path) -> Result<String> {
    // Opening a named pipe would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    rustix::io::ioctl_fionbio(&file, false)?;
    let mut bytes = Vec::new();
    file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MOST_BYTES, "a config file has at most {} MiB", MOST_BYTES >> 20);

    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).context("it is not valid UTF-16; save it as UTF-8")
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            anyhow!("line {} is not UTF-8; save the file as UTF-8", valid.split(|&byte| byte == b'\n').count())
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}').replace("\r\n", "\n").replace('\r', "\n"))
}
