//! What the process has besides its switch.

use std::ffi::OsStr;
use std::io;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use vuswitch_port_runtime::SocketFile;

use crate::api::SwitchBuilder;
use crate::logging::Log;

pub struct DaemonResources {
    pub(super) control: (UnixListener, SocketFile),
    pub(super) metrics: Option<TcpListener>,
    pub(super) log: Log,
    /// The file that it was started from. A link in its path may lead elsewhere by now.
    pub(super) binary: Option<PathBuf>,
}

impl DaemonResources {
    pub fn new(control: (UnixListener, SocketFile), metrics: Option<TcpListener>, log: Log) -> Self {
        let binary = std::path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes())).ok();
        Self { control, metrics, log, binary }
    }

    pub fn listeners(&self) -> io::Result<(UnixListener, Option<TcpListener>)> {
        let metrics = self.metrics.as_ref().map(|listener| {
            listener.set_nonblocking(true)?;
            listener.try_clone()
        });
        Ok((self.control.0.try_clone()?, metrics.transpose()?))
    }
}

/// Keeps the guests of gateways from the metrics.
pub fn hide_metrics(builder: SwitchBuilder, metrics: Option<&TcpListener>) -> io::Result<SwitchBuilder> {
    metrics.into_iter().try_fold(builder, |builder, listener| Ok(builder.hide_port(listener.local_addr()?.port())))
}
