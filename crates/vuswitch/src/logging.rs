//! The log, on standard error. A thread of its own writes it, so a reader that stalls holds up no worker.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::text::printable;

const WAITING_LINES: usize = 4096;
const LONGEST_FLUSH: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Plain,
    Json,
}

enum LogEntry {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

struct LogQueue {
    entries: SyncSender<LogEntry>,
    lost: Arc<AtomicU64>,
    is_journal: bool,
}

impl<'q> MakeWriter<'q> for LogQueue {
    type Writer = LogWriter<'q>;

    fn make_writer(&'q self) -> LogWriter<'q> {
        LogWriter { queue: self, prefix: "" }
    }

    fn make_writer_for(&'q self, event: &Metadata<'_>) -> LogWriter<'q> {
        LogWriter { queue: self, prefix: if self.is_journal { journal_prefix(*event.level()) } else { "" } }
    }
}

/// The journal takes a line's priority from this, and removes it.
fn journal_prefix(level: Level) -> &'static str {
    match level {
        Level::ERROR => "<3>",
        Level::WARN => "<4>",
        Level::INFO => "<6>",
        _ => "<7>",
    }
}

/// systemd names the stream's device and inode, because the variable outlasts a redirection.
fn stderr_is_journal() -> bool {
    let ours = rustix::fs::fstat(io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    ours.is_ok_and(|ours| std::env::var("JOURNAL_STREAM") == Ok(ours))
}

struct LogWriter<'q> {
    queue: &'q LogQueue,
    prefix: &'static str,
}

impl Write for LogWriter<'_> {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let bytes = lines.flat_map(|line| [self.prefix.as_bytes(), line]).flatten().copied().collect();
        self.queue.lost.fetch_add(self.queue.entries.try_send(LogEntry::Line(bytes)).is_err().into(), Relaxed);
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it gives waiting lines a moment to get out.
pub struct Log(SyncSender<LogEntry>);

pub fn start(level: Level) -> io::Result<Log> {
    start_as(LogFormat::Plain, level)
}

pub fn start_as(format: LogFormat, level: Level) -> io::Result<Log> {
    let (entries, waiting) = mpsc::sync_channel(WAITING_LINES);
    let queue = LogQueue { entries: entries.clone(), lost: Arc::default(), is_journal: stderr_is_journal() };
    let lost = queue.lost.clone();
    std::thread::Builder::new().name("log".to_owned()).spawn(move || {
        let mut last_loss = None;
        // If standard error fails, there is nowhere left to say so.
        for entry in waiting {
            // At most once a second, or a full queue would lose this line too, and count it, for ever.
            if lost.load(Relaxed) > 0 && last_loss.is_none_or(|it: Instant| it.elapsed().as_secs() > 0) {
                last_loss = Some(Instant::now());
                let lines = lost.swap(0, Relaxed);
                tracing::warn!("{lines} log lines were lost, because the log was not read in time");
            }
            match entry {
                LogEntry::Line(line) => {
                    drop(io::stderr().write_all(printable(&String::from_utf8_lossy(&line)).as_bytes()))
                }
                LogEntry::Flush(done) => drop(done),
            }
        }
    })?;
    let log = tracing_subscriber::fmt().with_max_level(level).with_ansi(false).with_target(false);
    let log = log.with_writer(queue);
    match format {
        LogFormat::Plain => log.init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    Ok(Log(entries))
}

impl Drop for Log {
    fn drop(&mut self) {
        self.flush();
    }
}

impl Log {
    pub fn flush(&self) {
        let (done, hang_up) = mpsc::channel();
        if self.0.try_send(LogEntry::Flush(done)).is_ok() {
            let _ = hang_up.recv_timeout(LONGEST_FLUSH);
        }
    }
}
