//! What other threads have of a guest: its memory, and a way to wake its task.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use vuswitch_core::eventfd;
use vuswitch_port_runtime::lock;
use vuswitch_virtqueue::MemoryGate;

pub struct GuestAccess {
    pub port: String,
    pub cid: u32,
    pub memory: Arc<MemoryGate>,
    pub wakeup: OwnedFd,
    /// The connections that are due a turn.
    woken: Mutex<Vec<u64>>,
    has_mail: AtomicBool,
    is_asleep: AtomicBool,
}

impl GuestAccess {
    pub fn new(port: &str, cid: u32) -> io::Result<Arc<Self>> {
        let (memory, woken, has_mail, is_asleep) = Default::default();
        Ok(Arc::new(Self {
            port: port.to_owned(),
            cid,
            memory,
            wakeup: eventfd::create()?,
            woken,
            has_mail,
            is_asleep,
        }))
    }

    pub fn wake(&self, connection: Option<u64>) {
        if let Some(connection) = connection {
            lock(&self.woken).push(connection);
        }
        // Pairs with `fall_asleep`: at least one of us sees what the other wrote.
        self.has_mail.store(true, SeqCst);
        if self.is_asleep.swap(false, SeqCst) {
            eventfd::signal(&self.wakeup);
        }
    }

    /// `None`: nobody has called `wake` since the last call.
    pub fn take_mail(&self) -> Option<Vec<u64>> {
        (self.has_mail.load(SeqCst) && self.has_mail.swap(false, SeqCst))
            .then(|| std::mem::take(&mut *lock(&self.woken)))
    }

    /// `false`: there is mail.
    pub fn fall_asleep(&self) -> bool {
        self.is_asleep.store(true, SeqCst);
        !self.has_mail.load(SeqCst)
    }

    pub fn stay_awake(&self) {
        self.is_asleep.store(false, SeqCst);
    }
}
