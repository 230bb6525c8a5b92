//! Lets a task take a source's place in a worker's schedule.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::offload::Offloads;
use crate::{Batch, Fault, Interrupts, Notifications, Source, Task};

pub(crate) struct TaskSource(pub Box<dyn Task>);

impl Source for TaskSource {
    fn requests(&self) -> Offloads {
        Offloads::empty()
    }

    fn take<'m>(&'m mut self, _: &mut Batch<'m>) -> Result<(), Fault> {
        Ok(())
    }

    fn give_back(&mut self) {}

    fn task(&mut self) -> Option<&mut dyn Task> {
        Some(&mut *self.0)
    }
}

impl Notifications for TaskSource {
    fn kick(&self) -> Arc<OwnedFd> {
        self.0.kick()
    }

    fn arm(&mut self) -> bool {
        self.0.arm()
    }

    fn disarm(&mut self) {
        self.0.disarm();
    }

    fn notify(&mut self, interrupts: &mut Interrupts) {
        self.0.notify(interrupts);
    }
}
