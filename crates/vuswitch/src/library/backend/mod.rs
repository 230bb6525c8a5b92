//! The adapter for programs that are built on the `vhost-user-backend` crate.

mod vring;

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use vhost::vhost_user::message::VhostUserProtocolFeatures as Protocol;
use vhost_user_backend::VhostUserBackend;
use vm_memory::{GuestAddressSpace, GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::epoll::EventSet;
use vuswitch_port_runtime::lock;
use vuswitch_virtio_net::Features;
use vuswitch_virtqueue::{MAX_RING_SIZE, Mapping};

use super::invalid;
use crate::{Memory, Report, Switch};
pub use vring::Vring;
use vring::{BackendState, SharedMemory};

/// A port of a [`Switch`], as a `VhostUserBackend`. The switch's workers run its rings, so the daemon starts no
/// threads for them. Clones are the same port.
///
/// It offers split rings and no migration, because that crate cuts a packed ring's position short and keeps the
/// dirty log to itself. That crate's daemon also hangs up on messages that QEMU's NIC sends: for QEMU, use
/// [`Switch::add_socket_port`].
///
/// ```no_run
/// use vhost_user_backend::VhostUserDaemon;
/// use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
///
/// let switch = vuswitch::Switch::new()?;
/// let backend = vuswitch::Backend::new(&switch, "a", 1)?;
/// let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
/// VhostUserDaemon::new("a".into(), backend, memory).expect("a daemon").serve("a.sock").expect("a front end");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Backend {
    device: Arc<Mutex<BackendState>>,
    pairs: usize,
}

impl Backend {
    /// Adds a port with up to `pairs` queue pairs. It serves one daemon at a time.
    ///
    /// # Errors
    /// If `pairs` is not from 1 to 64, or the switch has 4,096 ports.
    pub fn new(switch: &Switch, name: &str, pairs: usize) -> io::Result<Self> {
        if !(1..=vuswitch_port_runtime::MAX_QUEUE_PAIRS).contains(&pairs) {
            return Err(invalid(format!("a port cannot have {pairs} queue pairs; use 1 to 64")));
        }
        let port = switch.add_port(name, Memory::of([]))?;
        Ok(Self { device: Arc::new(Mutex::new(BackendState { port, features: 0 })), pairs })
    }

    /// The port's counters and fault.
    pub fn report(&self) -> Report {
        lock(&self.device).port.report()
    }
}

impl VhostUserBackend for Backend {
    type Bitmap = ();
    type Vring = Vring;

    fn num_queues(&self) -> usize {
        2 * self.pairs
    }

    fn max_queue_size(&self) -> usize {
        MAX_RING_SIZE as usize
    }

    fn features(&self) -> u64 {
        let multiqueue = if self.pairs > 1 { Features::MQ | Features::CTRL_VQ } else { Features::empty() };
        (Features(crate::features()) & !Features::RING_PACKED | Features::PROTOCOL_FEATURES | multiqueue).0
    }

    fn acked_features(&self, features: u64) {
        lock(&self.device).features = features;
    }

    fn protocol_features(&self) -> Protocol {
        Protocol::MQ | Protocol::REPLY_ACK | Protocol::RESET_DEVICE | Protocol::CONFIGURE_MEM_SLOTS
    }

    fn set_event_idx(&self, _: bool) {}

    /// Maps the files again, because only the switch's own mappings survive a file that shrinks.
    fn update_memory(&self, memory: SharedMemory) -> io::Result<()> {
        let memory = memory.memory();
        let mappings = memory.iter().map(|region| {
            let file = region.file_offset().ok_or_else(|| invalid("a memory region has no file"))?;
            Ok((region.start_addr().0, Mapping::new(file.file().as_fd(), file.start(), region.len())?))
        });
        lock(&self.device).port.set_memory(Memory::of(mappings.collect::<io::Result<Vec<_>>>()?))
    }

    fn queues_per_thread(&self) -> Vec<u64> {
        vring::expect_rings_of(&self.device);
        Vec::new()
    }

    fn handle_event(&self, _: u16, _: EventSet, _: &[Vring], _: usize) -> io::Result<()> {
        Err(invalid("the switch's workers watch the rings, so there are no events to handle"))
    }
}

super::opaque_debug!(Backend, Vring);
