//! The private copy of bytes that one end has sent, and the other has yet to take.

use std::collections::VecDeque;

use crate::packet::{END_OF_MESSAGE, END_OF_RECORD};

/// A message's entry has its length above the flags of its end.
const FLAG_BITS: u32 = 2;

#[derive(Default)]
pub struct Staging {
    pub bytes: VecDeque<u8>,
    /// The whole messages, each with what is left of it.
    pub messages: VecDeque<u32>,
    /// How many bytes follow those.
    pub loose: usize,
}

impl Staging {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// `flags` are those of a seqpacket's data. A message without bytes is dropped.
    pub fn push(&mut self, bytes: &[u8], flags: u32) {
        self.bytes.extend(bytes);
        self.loose += bytes.len();
        if flags & END_OF_MESSAGE != 0 && self.loose > 0 {
            let len = std::mem::take(&mut self.loose) as u32;
            self.messages.push_back(len << FLAG_BITS | flags & (END_OF_MESSAGE | END_OF_RECORD));
        }
    }

    /// Puts a whole message, or some bytes of a stream, before all others.
    pub fn push_front(&mut self, bytes: &[u8], flags: u32) {
        bytes.iter().rev().for_each(|&byte| self.bytes.push_front(byte));
        match flags {
            0 => self.loose += bytes.len(),
            _ => self.messages.push_front((bytes.len() as u32) << FLAG_BITS | flags),
        }
    }

    /// The length of the first message and the flags of its end, or else all bytes and no flags.
    pub fn first(&self) -> (usize, u32) {
        let split = |entry: &u32| ((entry >> FLAG_BITS) as usize, entry % (1 << FLAG_BITS));
        self.messages.front().map_or((self.loose, 0), split)
    }

    /// The first `len` bytes.
    pub fn front(&self, len: usize) -> [&[u8]; 2] {
        let (first, second) = self.bytes.as_slices();
        let of_first = len.min(first.len());
        [&first[..of_first], &second[..len - of_first]]
    }

    /// Removes no more than `first` names.
    pub fn pop(&mut self, len: usize) {
        self.bytes.drain(..len);
        match self.messages.front_mut() {
            Some(entry) if *entry >> FLAG_BITS > len as u32 => *entry -= (len as u32) << FLAG_BITS,
            Some(_) => drop(self.messages.pop_front()),
            None => self.loose -= len,
        }
    }

    /// Gives back the memory of an idle connection.
    pub fn rest(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        }
    }
}
