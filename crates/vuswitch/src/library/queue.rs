//! A virtqueue, as its VMM hands it over.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use virtio_queue::QueueT;
use vuswitch_core::InterruptLine;
use vuswitch_virtqueue::RingLayout;

/// Where a virtqueue lies, and how its notifications travel. It is checked when it starts.
///
/// The switch duplicates each descriptor that it is given. While the queue runs, the VMM must neither touch its
/// rings nor read its kick eventfd.
#[derive(Clone)]
#[must_use]
pub struct Queue {
    pub(super) layout: RingLayout,
    pub(super) position: Option<u16>,
    pub(super) kick: Arc<OwnedFd>,
    pub(super) call: Option<InterruptLine>,
}

impl Queue {
    /// Takes a split ring from a `virtio-queue` queue that its driver has set up.
    ///
    /// # Errors
    /// If `kick` cannot be duplicated.
    pub fn from_virtio_queue(queue: &virtio_queue::Queue, kick: &impl AsRawFd) -> io::Result<Self> {
        let areas = [queue.desc_table(), queue.avail_ring(), queue.used_ring()];
        Ok(Self::from_addresses(queue.size(), areas, kick)?.at(queue.next_used()))
    }

    /// Takes a split or packed ring of `size` descriptors. `areas` are the guest addresses of its descriptor,
    /// driver and device areas.
    ///
    /// # Errors
    /// If `kick` cannot be duplicated.
    pub fn from_addresses(size: u16, areas: [u64; 3], kick: &impl AsRawFd) -> io::Result<Self> {
        let [descriptors, driver, device] = areas;
        let layout = RingLayout { size: size.into(), descriptors, driver, device };
        Ok(Self { layout, position: None, kick: duplicate(kick)?, call: None })
    }

    /// Carries on where [`Port::position`](crate::Port::position) said that a packed ring stood. A split ring needs
    /// no such help: it carries on at its used index.
    pub fn at(self, position: u16) -> Self {
        Self { position: Some(position), ..self }
    }

    /// Interrupts the guest by signalling an eventfd, such as an irqfd.
    ///
    /// # Errors
    /// If it cannot be duplicated.
    pub fn interrupt_by_eventfd(self, call: &impl AsRawFd) -> io::Result<Self> {
        Ok(Self { call: Some(InterruptLine::Eventfd(duplicate(call)?)), ..self })
    }

    /// Interrupts the guest by calling `interrupt`. Workers call it between batches, so it must be quick, must not
    /// call the switch or wait for a thread that does, and must not panic.
    pub fn interrupt_by_callback(self, interrupt: impl Fn() + Send + Sync + 'static) -> Self {
        Self { call: Some(InterruptLine::Callback(Arc::new(interrupt))), ..self }
    }
}

super::opaque_debug!(Queue);

/// It takes a raw descriptor, because that is all that rust-vmm's `EventFd` offers.
fn duplicate(original: &impl AsRawFd) -> io::Result<Arc<OwnedFd>> {
    // SAFETY: the call touches no memory, and fails on a number that is not open.
    match unsafe { libc::fcntl(original.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nobody else owns it.
        copy => Ok(Arc::new(unsafe { OwnedFd::from_raw_fd(copy) })),
    }
}
