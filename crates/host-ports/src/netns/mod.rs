//! A TAP device inside another network namespace.

mod inside;

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde_json::Value;
use vuswitch_core::PortHandle;
use vuswitch_port_runtime::{
    ChildProcess, HostDevice, InheritedFds, Link, OpenError, Reaping, receive_descriptor, send_message,
};

use crate::InterfaceName;
use crate::tap::TapDevice;
pub use inside::{TapRequest, add_address, add_default_route, make_tap, run_tap_helper};

const HELPER_PATIENCE: Duration = Duration::from_secs(20);

/// A `netns:` port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Netns {
    /// `None` for a namespace whose maker hands the switch its device.
    pub path: Option<PathBuf>,
    pub interface: InterfaceName,
}

impl Netns {
    /// Whether its name means nothing once a process has ended.
    pub fn is_of_a_process(&self) -> bool {
        self.path.as_deref().is_none_or(|path| process_folder(path).is_some())
    }
}

fn process_folder(path: &Path) -> Option<PathBuf> {
    let Component::Normal(pid) = path.strip_prefix("/proc").ok()?.components().next()? else { return None };
    pid.as_encoded_bytes().iter().all(u8::is_ascii_digit).then(|| Path::new("/proc").join(pid))
}

/// Makes a command that runs [`run_tap_helper`].
pub type TapHelperCommand = Arc<dyn Fn() -> Command + Send + Sync>;

/// Called now and then, while a port whose device was handed over has lost that.
pub type EndOfNamespace = Arc<OnceLock<Box<dyn Fn() + Send + Sync>>>;

pub enum NamespaceAccess {
    /// A helper enters it, because a process with threads cannot enter a user namespace.
    ByPath(PathBuf, TapHelperCommand),
    /// `None` once it has been used.
    Handed(Option<OwnedFd>, EndOfNamespace),
}

pub struct NetnsDevice {
    access: NamespaceAccess,
    request: TapRequest,
    tap: TapDevice,
    /// It has had a device, and its path names a process. That number may be a stranger's by now.
    is_spent: bool,
}

impl NetnsDevice {
    pub fn new(access: NamespaceAccess, request: TapRequest) -> io::Result<Self> {
        let tap = TapDevice::in_another_namespace(request.name.parse().map_err(io::Error::other)?);
        Ok(Self { access, request, tap, is_spent: false })
    }

    fn note_use(&mut self) {
        self.is_spent = matches!(&self.access, NamespaceAccess::ByPath(path, _) if process_folder(path).is_some());
    }
}

fn ask_helper(path: &Path, command: &TapHelperCommand, request: &TapRequest) -> Result<OwnedFd, OpenError> {
    let namespace = rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        .map_err(|error| match error {
            Errno::NOENT if process_folder(path).is_some() => {
                OpenError::Refused(format!("there is no {path:?}; name a process that runs"))
            }
            Errno::NOENT => {
                OpenError::Absent(format!("there is no network namespace at {path:?}; make it, or name another"))
            }
            _ => io::Error::other(format!("cannot open {path:?}: {error}; name a namespace of the switch's own user"))
                .into(),
        })?;
    let ours = Path::new("/proc/thread-self/ns/net").metadata()?;
    let theirs = rustix::fs::fstat(&namespace).map_err(io::Error::from)?;
    if theirs.st_dev != ours.dev() {
        let cause = format!("{path:?} is not a network namespace; name one like /proc/PID/ns/net or /run/netns/NAME");
        // An empty file is what a namespace is about to be mounted on.
        return Err(if theirs.st_size == 0 { OpenError::Absent(cause) } else { OpenError::Refused(cause) });
    }
    if theirs.st_ino == ours.ino() {
        return Err(OpenError::Refused(format!(
            "{path:?} is the switch's own network namespace; use tap:NAME for that"
        )));
    }
    let mut command = command();
    command.stderr(Stdio::null());
    let helper = ChildProcess::spawn(command, "", Reaping::InDrop)?;
    let mut socket = UnixStream::from(helper.lifeline.try_clone()?);
    socket.set_read_timeout(Some(HELPER_PATIENCE))?;
    send_message(&socket, [&[0], &serde_json::to_vec(request).map_err(io::Error::from)?], &[namespace.as_fd()])
        .map_err(io::Error::from)?;
    socket.shutdown(std::net::Shutdown::Write)?;
    receive_descriptor(&socket, HELPER_PATIENCE).map_err(|error| {
        let mut cause = String::new();
        let _ = (&mut socket).take(1024).read_to_string(&mut cause);
        let cause = if cause.is_empty() { error.to_string() } else { cause };
        io::Error::other(format!("cannot make a device in {path:?}: {cause}")).into()
    })
}

impl HostDevice for NetnsDevice {
    fn open(&mut self, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        const ENDED: &str = "its namespace has ended, or its device there was deleted; remove the port";
        let file = match &mut self.access {
            NamespaceAccess::ByPath(path, command) if !self.is_spent => ask_helper(path, command, &self.request)?,
            NamespaceAccess::Handed(file, on_end) => file.take().ok_or_else(|| {
                on_end.get().inspect(|notify| notify());
                OpenError::Absent(ENDED.to_owned())
            })?,
            NamespaceAccess::ByPath(..) => return Err(OpenError::Absent(ENDED.to_owned())),
        };
        self.note_use();
        self.tap.adopt(file, port)
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        self.note_use();
        self.tap.resume(saved, inherited, port)
    }

    fn is_meant_to_end(&self) -> bool {
        matches!(self.access, NamespaceAccess::Handed(..))
    }

    fn resume_without_link(&mut self) {
        self.note_use();
    }
}
