//! A gateway's child, and the messages to and from it.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vuswitch_port_runtime::{ChildProcess, MessageReader, Reaping, Received, send_message};

use crate::protocol::{self, FromGateway, ToGateway};

/// Makes a command that runs [`crate::run_child`].
pub type GatewayCommand = Arc<dyn Fn() -> Command + Send + Sync>;

const LONGEST_MESSAGE: usize = 16 << 10;
/// A child that has taken none of a message for this long is replaced.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);

pub struct GatewayChild {
    pub process: ChildProcess,
    pub reader: MessageReader,
}

impl GatewayChild {
    pub fn spawn(command: &GatewayCommand) -> io::Result<Self> {
        let mut command = command();
        command.stderr(Stdio::null());
        let process = ChildProcess::spawn(command, "", Reaping::InDrop).map_err(|error| {
            io::Error::other(format!("cannot start its gateway: {error}; check `ulimit -u`, and that /proc is mounted"))
        })?;
        Self::of(process)
    }

    pub fn of(process: ChildProcess) -> io::Result<Self> {
        let socket = UnixStream::from(process.lifeline.try_clone()?);
        socket.set_write_timeout(Some(WRITE_PATIENCE))?;
        Ok(Self { process, reader: MessageReader::new(socket, 0) })
    }

    pub fn send(&self, message: &ToGateway, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = protocol::encode(message);
        // A single byte either fits or does not, and the descriptors go with it.
        let (first, rest) = bytes.split_at(1);
        self.wait(PollFlags::OUT, WRITE_PATIENCE);
        send_message(&*self.reader.socket, [first, &[]], descriptors)?;
        (&*self.reader.socket).write_all(rest)
    }

    /// `None`: no whole message has come by the deadline, if there is one, or else so far.
    pub fn receive(&mut self, deadline: Option<Instant>) -> io::Result<Option<FromGateway>> {
        loop {
            match protocol::receive(&mut self.reader, LONGEST_MESSAGE)? {
                Received::Message(message) => return Ok(Some(message?)),
                Received::Closed => return Err(io::ErrorKind::UnexpectedEof.into()),
                Received::NothingYet => {
                    match deadline.and_then(|deadline| deadline.checked_duration_since(Instant::now())) {
                        Some(left) => self.wait(PollFlags::IN, left),
                        None => return Ok(None),
                    }
                }
            }
        }
    }

    fn wait(&self, events: PollFlags, patience: Duration) {
        // Whatever comes next finds out how this has ended.
        let _ = poll(&mut [PollFd::new(&*self.reader.socket, events)], Timespec::try_from(patience).ok().as_ref());
    }
}

impl Drop for GatewayChild {
    /// This ends a child that has become another user, and that the switch may not kill.
    fn drop(&mut self) {
        let _ = self.reader.socket.shutdown(Shutdown::Both);
    }
}
