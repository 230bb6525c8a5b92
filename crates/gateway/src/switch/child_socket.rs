//! A gateway's child, and the messages to and from it.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vuswitch_core::PortLog;
use vuswitch_port_runtime::{ChildProcess, MessageReader, Reaping, Received, send_message};
use vuswitch_strategy_s2h::channel::Channel;
use vuswitch_strategy_s2h::protocol::plain;

use super::state::Gateway;
use crate::protocol::{self, FromGateway, ToGateway};

/// Makes a command that runs [`crate::run_child`].
pub type GatewayCommand = Arc<dyn Fn() -> Command + Send + Sync>;

/// A child may be slow to start on a busy host.
const START_PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_MESSAGE: usize = 16 << 10;
/// A child that has taken none of a message for this long is replaced.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);

pub struct GatewayChild {
    pub process: ChildProcess,
    pub reader: MessageReader,
}

impl GatewayChild {
    /// Returns once it serves that channel, from where any earlier child has left off.
    pub fn start(command: &GatewayCommand, gateway: &Gateway, channel: &Channel, log: &PortLog) -> io::Result<Self> {
        let mut command = command();
        command.stderr(Stdio::null());
        let process = ChildProcess::spawn(command, "", Reaping::InDrop).map_err(|error| {
            io::Error::other(format!("cannot start its gateway: {error}; check `ulimit -u`, and that /proc is mounted"))
        })?;
        let mut child = Self::of(process)?;
        let mut state = gateway.state();
        // The link reports a forward that is busy, and tries it again.
        let _ = gateway.bind_forwards(&mut state);
        let start = ToGateway::Start { setup: state.setup(), leases: state.leases.iter().cloned().collect() };
        state.removed_ports.clear();
        drop(state);
        let answer = child
            .send(&start, &channel.descriptors())
            .and_then(|()| child.receive(Some(Instant::now() + START_PATIENCE)));
        let cause = match answer {
            Ok(Some(FromGateway::Ready { gaps })) => {
                gaps.iter().for_each(|gap| log.alert(format_args!("{}", plain(gap))));
                return Ok(child);
            }
            Ok(Some(FromGateway::Failed { cause })) => plain(&cause),
            _ => "it did not answer; see that its program is this version of vuswitch".to_owned(),
        };
        Err(io::Error::other(format!("its gateway did not start: {cause}")))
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
