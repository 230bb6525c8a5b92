//! A ring of the adapter. It keeps the port's queue in step with what the daemon says of it.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, RwLockReadGuard, RwLockWriteGuard, Weak};

use vhost_user_backend::{VringRwLock, VringState, VringStateGuard, VringStateMutGuard, VringT};
use virtio_queue::{Error, QueueT};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use vuswitch_port_runtime::lock;

use crate::{Port, Queue};

pub(super) type SharedMemory = GuestMemoryAtomic<GuestMemoryMmap>;

/// What a backend shares with its rings.
pub(super) struct BackendState {
    pub port: Port,
    pub features: u64,
}

thread_local! {
    /// The backend whose rings the daemon is about to make, and the next one's index. A ring's constructor is told
    /// neither, but the daemon calls it for each in order, on the thread that has just asked `queues_per_thread`.
    static EXPECTED: RefCell<(Weak<Mutex<BackendState>>, u16)> = const { RefCell::new((Weak::new(), 0)) };
}

pub(super) fn expect_rings_of(device: &Arc<Mutex<BackendState>>) {
    EXPECTED.set((Arc::downgrade(device), 0));
}

/// The ring type of a [`Backend`](crate::Backend). Only the daemon has a use for it.
#[derive(Clone)]
pub struct Vring {
    state: VringRwLock<SharedMemory>,
    slot: Arc<QueueSlot>,
}

/// A ring's place in its port, which it leaves when its daemon ends.
struct QueueSlot {
    device: Arc<Mutex<BackendState>>,
    index: u16,
}

impl Drop for QueueSlot {
    fn drop(&mut self) {
        lock(&self.device).port.stop_queue(self.index);
    }
}

impl Vring {
    /// Changes the ring's state, and then starts or stops its queue as that demands.
    fn change<R>(&self, change: impl FnOnce(&VringRwLock<SharedMemory>) -> R) -> R {
        let result = change(&self.state);
        let mut state = self.state.get_mut();
        let index = self.slot.index;
        let BackendState { port, features } = &mut *lock(&self.slot.device);
        let kick = state.get_kick().as_ref().filter(|_| state.is_enabled() && state.get_queue().ready());
        let queue = kick.map(|kick| {
            let queue = Queue::from_virtio_queue(state.get_queue(), kick)?;
            state.get_call().iter().try_fold(queue, Queue::interrupt_by_eventfd)
        });
        match queue {
            // A bad ring stops the port, which logs it.
            Some(Ok(queue)) => _ = port.start_queue(index, *features, queue),
            stopped => {
                if let Some(Err(error)) = stopped {
                    tracing::warn!("queue {index} cannot start: {error}");
                }
                if let Some(position) = port.stop_queue(index) {
                    state.get_queue_mut().set_next_avail(position);
                }
            }
        }
        result
    }
}

impl<'a> VringStateGuard<'a, SharedMemory> for Vring {
    type G = RwLockReadGuard<'a, VringState<SharedMemory>>;
}

impl<'a> VringStateMutGuard<'a, SharedMemory> for Vring {
    type G = RwLockWriteGuard<'a, VringState<SharedMemory>>;
}

/// The rings and the kicks are the workers' alone, so whatever would touch them fails.
impl VringT<SharedMemory> for Vring {
    fn new(memory: SharedMemory, max_size: u16) -> Result<Self, Error> {
        let slot = EXPECTED.with_borrow_mut(|(device, next)| {
            Some(QueueSlot { device: device.upgrade()?, index: std::mem::replace(next, *next + 1) })
        });
        Ok(Self { state: VringRwLock::new(memory, max_size)?, slot: Arc::new(slot.ok_or(Error::QueueNotReady)?) })
    }

    fn get_ref(&self) -> RwLockReadGuard<'_, VringState<SharedMemory>> {
        self.state.get_ref()
    }

    fn get_mut(&self) -> RwLockWriteGuard<'_, VringState<SharedMemory>> {
        self.state.get_mut()
    }

    fn add_used(&self, _: u16, _: u32) -> Result<(), Error> {
        Err(Error::QueueNotReady)
    }

    fn signal_used_queue(&self) -> io::Result<()> {
        self.state.signal_used_queue()
    }

    fn enable_notification(&self) -> Result<bool, Error> {
        Err(Error::QueueNotReady)
    }

    fn disable_notification(&self) -> Result<(), Error> {
        Err(Error::QueueNotReady)
    }

    fn needs_notification(&self) -> Result<bool, Error> {
        Err(Error::QueueNotReady)
    }

    fn set_enabled(&self, enabled: bool) {
        self.change(|state| state.set_enabled(enabled));
    }

    fn set_queue_info(&self, descriptors: u64, available: u64, used: u64) -> Result<(), Error> {
        self.change(|state| state.set_queue_info(descriptors, available, used))
    }

    fn queue_next_avail(&self) -> u16 {
        self.state.queue_next_avail()
    }

    fn set_queue_next_avail(&self, base: u16) {
        self.state.set_queue_next_avail(base);
    }

    fn set_queue_next_used(&self, index: u16) {
        self.state.set_queue_next_used(index);
    }

    /// The daemon only passes this back. To read it would touch a mapping that no guard protects.
    fn queue_used_idx(&self) -> Result<u16, Error> {
        Ok(self.queue_next_avail())
    }

    fn set_queue_size(&self, size: u16) {
        self.change(|state| state.set_queue_size(size));
    }

    fn set_queue_event_idx(&self, enabled: bool) {
        self.state.set_queue_event_idx(enabled);
    }

    fn set_queue_ready(&self, ready: bool) {
        self.change(|state| state.set_queue_ready(ready));
    }

    fn set_kick(&self, file: Option<File>) {
        self.change(|state| state.set_kick(file));
    }

    fn read_kick(&self) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn set_call(&self, file: Option<File>) {
        self.change(|state| state.set_call(file));
    }

    fn set_err(&self, file: Option<File>) {
        self.state.set_err(file);
    }
}
