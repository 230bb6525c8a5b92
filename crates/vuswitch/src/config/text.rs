//! Reads a config file's text, however an editor saved it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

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

    // A byte order mark overrides UTF-8.
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let bad_line = || 1 + text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
    ensure!(!is_malformed, "line {} is not {}; save the file as UTF-8", bad_line(), encoding.name());
    Ok(text.trim_end_matches('\u{1a}').replace("\r\n", "\n").replace('\r', "\n"))
}
