//! Files that a crash must leave whole.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

/// A temporary file's name is this, and some random letters and digits.
const TEMPORARY_PREFIX: &str = ".vuswitch-";
const RANDOM_LEN: usize = 6;

/// Replaces a file in one step, so that a crash leaves the old one or the new.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let (path, folder) = locate(path)?;
    let lock = File::open(&folder)?;
    // It keeps another switch's `tidy_beside` away. Where that has the lock now, it has listed the files already.
    let _ = lock.try_lock_shared();
    let mut file = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).rand_bytes(RANDOM_LEN).tempfile_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    lock.sync_all()
}

/// Removes the temporary files that crashes have left beside a file.
pub fn tidy_beside(path: &Path) -> io::Result<()> {
    let (own, folder) = locate(path)?;
    let is_temporary = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let random = name.to_str().and_then(|name| name.strip_prefix(TEMPORARY_PREFIX));
        random.is_some_and(|it| it.len() == RANDOM_LEN && it.bytes().all(|byte| byte.is_ascii_alphanumeric()))
    };
    let entries = fs::read_dir(&folder)?.flatten().filter(is_temporary);
    let leftovers: Vec<_> = entries.map(|entry| entry.path()).collect();
    // If no switch is saving now, none of those listed is still being written.
    let lock = File::open(folder)?;
    lock.try_lock()?;
    leftovers.into_iter().filter(|path| *path != own).try_for_each(fs::remove_file)
}

/// The file and its folder. If the path is a link, the file behind it is what must change.
fn locate(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().ok_or(ErrorKind::IsADirectory)?.to_owned();
    Ok((path, folder))
}
