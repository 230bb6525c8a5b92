//! What a turn of a [`Task`](crate::Task) has done.

use crate::{Budget, cost};

/// What a task has done in one turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct TaskProgress {
    /// From the port's guest, and to it.
    pub taken: MessageCount,
    pub given: MessageCount,
    /// Things done that cost about as much as a frame, whether or not they are counted above.
    pub steps: usize,
    /// Bytes copied, or as much other work.
    pub work: usize,
    pub has_more: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MessageCount {
    pub messages: usize,
    pub bytes: usize,
}

impl TaskProgress {
    /// Counts a message from the guest.
    pub fn take(&mut self, bytes: usize) {
        self.taken = MessageCount { messages: self.taken.messages + 1, bytes: self.taken.bytes + bytes };
        self.step(bytes);
    }

    /// Counts a message to the guest.
    pub fn give(&mut self, bytes: usize) {
        self.count_given(bytes);
        self.work += bytes;
    }

    /// Like `give`, for bytes whose copy has been paid for.
    pub fn count_given(&mut self, bytes: usize) {
        self.given = MessageCount { messages: self.given.messages + 1, bytes: self.given.bytes + bytes };
        self.steps += 1;
    }

    pub fn walk(&mut self, descriptors: usize) {
        self.work += cost::of_descriptors(descriptors) as usize;
    }

    pub fn step(&mut self, work: usize) {
        self.steps += 1;
        self.work += work;
    }

    /// How many more bytes the turn may move.
    pub fn room(&self, budget: Budget) -> usize {
        if self.steps < budget.frames { budget.bytes.saturating_sub(self.work) } else { 0 }
    }
}
