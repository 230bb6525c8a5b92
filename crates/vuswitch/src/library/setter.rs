//! A setter inside a VMM, so that no other process ever maps its guest's memory.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;

use vuswitch_strategy_s2h::setter::EmbeddedSetter;

/// The back end of one virtio-net device, which exchanges its frames with a switch in another process.
///
/// It runs in threads of this process, under no sandbox but the VMM's own. It installs no signal
/// handler, so the guest's memory files must not shrink. It logs through `tracing`.
///
/// Dropping it ends the connection, and returns once the guest's memory is unmapped.
///
/// ```no_run
/// // The switch runs as: vuswitch run --port /run/vuswitch/a.sock,strategy=s2h,setter=external
/// let (setter, connection) = vuswitch::Setter::start("/run/vuswitch/a.sock")?;
/// // Now speak vhost-user on `connection`, as its front end.
/// # Ok::<(), std::io::Error>(())
/// ```
#[must_use = "dropping a setter stops it"]
pub struct Setter {
    _threads: EmbeddedSetter,
}

impl Setter {
    /// Starts a setter for the port whose socket is at `port`, and returns the front end's side of its
    /// vhost-user connection.
    ///
    /// The connection gets no answer until the switch has been reached once, because the port's `disable=`
    /// decides which features are offered. After that it outlives any number of restarts of the switch.
    ///
    /// # Errors
    /// If the path is too long for a socket, or the process is out of threads or descriptors.
    pub fn start(port: impl AsRef<Path>) -> io::Result<(Self, UnixStream)> {
        let (front_end, back_end) = UnixStream::pair()?;
        Ok((Self { _threads: EmbeddedSetter::start(port.as_ref(), back_end)? }, front_end))
    }
}

super::opaque_debug!(Setter);
