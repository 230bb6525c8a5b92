//! The log, on standard error. A thread of its own writes it, so a reader that stalls holds up no worker.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tracing::Level;

const WAITING_LINES: usize = 4096;
const LONGEST_FLUSH: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Plain,
    Json,
}

enum Entry {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

#[derive(Clone)]
struct Writer {
    entries: SyncSender<Entry>,
    lost: Arc<AtomicU64>,
}

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.lost.fetch_add(self.entries.try_send(Entry::Line(line.to_vec())).is_err().into(), Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it gives waiting lines a moment to get out.
pub struct Log(SyncSender<Entry>);

pub fn start(level: Level) -> io::Result<Log> {
    start_as(LogFormat::Plain, level)
}

pub fn start_as(format: LogFormat, level: Level) -> io::Result<Log> {
    let (entries, waiting) = mpsc::sync_channel(WAITING_LINES);
    let writer = Writer { entries: entries.clone(), lost: Arc::default() };
    let lost = writer.lost.clone();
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
                Entry::Line(line) => drop(io::stderr().write_all(&line)),
                Entry::Flush(done) => drop(done),
            }
        }
    })?;
    let log = tracing_subscriber::fmt().with_max_level(level).with_ansi(false).with_target(false);
    let log = log.with_writer(move || writer.clone());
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
        if self.0.try_send(Entry::Flush(done)).is_ok() {
            let _ = hang_up.recv_timeout(LONGEST_FLUSH);
        }
    }
}
