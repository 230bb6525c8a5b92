//! The two kinds of virtio-net queue. Neither allocates or makes a system call for a frame.

use std::collections::VecDeque;
use std::io;

use crate::buffers::FrameBuffers;
use crate::{
    DriverBytes, DriverDescriptor, DriverHeader, DriverRing, PAGE, QueueConfig, UsedChain, feature, violation,
};

/// How many used receive buffers are prefetched together.
const LOOK_AHEAD: usize = 32;

/// A transmit queue: push frames, then publish the ring.
pub struct DriverTx {
    /// Chains may be added by hand too, with the token [`DriverTx::FOREIGN`].
    pub ring: DriverRing,
    buffers: FrameBuffers,
    idle: VecDeque<u32>,
    header_len: usize,
}

impl DriverTx {
    /// The token of a chain that is none of this queue's buffers.
    pub const FOREIGN: u32 = u32::MAX;

    /// Takes the ring's memory from the front of `rings`, and the frames' from that of `buffers`.
    pub fn new(config: &QueueConfig, features: u64, rings: &mut DriverBytes, buffers: &mut DriverBytes) -> Self {
        Self {
            ring: DriverRing::new(rings, config.size, features),
            buffers: FrameBuffers::new(config, rings, buffers),
            idle: (0..config.buffers() as u32).collect(),
            header_len: DriverHeader::len_for(features),
        }
    }

    /// How many buffers it has.
    pub fn buffers(&self) -> usize {
        self.buffers.count
    }

    /// The longest frame that it can send.
    pub fn max_frame_len(&self) -> usize {
        self.buffers.config.buffer_len - self.header_len
    }

    /// Takes back what the device has used. Returns how many buffers the device still holds.
    #[inline]
    pub fn reclaim(&mut self) -> io::Result<usize> {
        while let Some(UsedChain { token, .. }) = self.ring.pop()? {
            if token != Self::FOREIGN {
                self.idle.push_back(token);
            }
        }
        Ok(self.buffers.count - self.idle.len())
    }

    /// Whether a buffer comes back as it was sent. One with pages of its own may come back with others.
    pub fn keeps_contents(&self) -> bool {
        self.buffers.config.align < PAGE
    }

    /// Claims a buffer to write and submit. See [`DriverTx::keeps_contents`] for what it holds.
    #[inline]
    pub fn claim(&mut self) -> io::Result<Option<u32>> {
        if self.idle.is_empty() {
            self.reclaim()?;
        }
        Ok(self.idle.pop_front())
    }

    /// Writes a buffer's header.
    #[inline]
    pub fn write_header(&self, buffer: u32, header: DriverHeader) {
        self.buffers.write(buffer, 0, &header.to_bytes()[..self.header_len]);
    }

    /// Writes to a buffer at `offset` in its frame.
    #[inline]
    pub fn write(&self, buffer: u32, offset: usize, bytes: &[u8]) {
        self.buffers.write(buffer, self.header_len + offset, bytes);
    }

    /// Adds a claimed buffer to the ring, as a frame of `frame_len` bytes.
    #[inline]
    pub fn submit(&mut self, buffer: u32, frame_len: usize) {
        self.buffers.add_to(&mut self.ring, buffer, self.header_len + frame_len, 0);
    }

    /// Claims, writes and submits. Returns false if every buffer is busy.
    #[inline]
    pub fn push(&mut self, header: DriverHeader, frame: &[u8]) -> io::Result<bool> {
        let Some(buffer) = self.claim()? else { return Ok(false) };
        self.write_header(buffer, header);
        self.write(buffer, 0, frame);
        self.submit(buffer, frame.len());
        Ok(true)
    }
}

/// A receive queue: refill it, pop frames, and refill it again.
pub struct DriverRx {
    /// Chains that are added by hand must be popped by hand.
    pub ring: DriverRing,
    buffers: FrameBuffers,
    idle: VecDeque<u32>,
    filled: VecDeque<UsedChain>,
    header_len: usize,
    mergeable: bool,
}

impl DriverRx {
    /// Takes its memory as [`DriverTx::new`] does. No buffer is posted yet.
    pub fn new(config: &QueueConfig, features: u64, rings: &mut DriverBytes, buffers: &mut DriverBytes) -> Self {
        Self {
            ring: DriverRing::new(rings, config.size, features),
            buffers: FrameBuffers::new(config, rings, buffers),
            idle: (0..config.buffers() as u32).collect(),
            filled: VecDeque::with_capacity(LOOK_AHEAD),
            header_len: DriverHeader::len_for(features),
            mergeable: features & feature::MRG_RXBUF != 0,
        }
    }

    /// How many frames of `frame_len` bytes its buffers hold.
    pub fn capacity(&self, frame_len: usize) -> usize {
        match (self.header_len + frame_len).div_ceil(self.buffers.config.buffer_len) {
            needed if needed == 1 || self.mergeable => self.buffers.count / needed,
            _ => 0,
        }
    }

    /// Posts and publishes every idle buffer.
    #[inline]
    pub fn refill(&mut self) {
        self.post(usize::MAX);
    }

    /// Posts and publishes up to `limit` idle buffers.
    pub fn post(&mut self, limit: usize) {
        let len = self.buffers.config.buffer_len;
        for buffer in self.idle.drain(..limit.min(self.idle.len())) {
            self.buffers.add_to(&mut self.ring, buffer, len, DriverDescriptor::WRITE);
        }
        self.ring.publish();
    }

    /// Copies the next frame over `frame`, and returns its header.
    #[inline]
    pub fn pop(&mut self, frame: &mut Vec<u8>) -> io::Result<Option<DriverHeader>> {
        let Some(mut used) = self.next_filled()? else { return Ok(None) };
        if (used.len as usize) < self.header_len {
            return Err(violation(format!("the device wrote {} bytes, which is less than a header", used.len)));
        }
        let mut bytes = [0; DriverHeader::MAX_LEN];
        self.buffers.read(used.token, 0, &mut bytes);
        let (header, claimed) = DriverHeader::parse(bytes);
        let count = if self.header_len == DriverHeader::MAX_LEN { claimed } else { 1 };
        if count == 0 || (count > 1 && !self.mergeable) {
            return Err(violation(format!("the device set num_buffers to {count}")));
        }
        let (mut skip, mut start) = (self.header_len, 0);
        for left in (0..count).rev() {
            let end = start + used.len as usize - skip;
            frame.resize(end.max(frame.len()), 0);
            self.buffers.read(used.token, skip, &mut frame[start..end]);
            (skip, start) = (0, end);
            if left > 0 {
                if used.len as usize != self.buffers.config.buffer_len {
                    return Err(violation("the device left a buffer part empty in the middle of a frame".into()));
                }
                used = self.next_filled()?.ok_or_else(|| violation("the device published part of a frame".into()))?;
            }
        }
        frame.truncate(start);
        Ok(Some(header))
    }

    /// Passes each waiting frame's buffers to idle unread, and returns how many buffers there were.
    pub fn discard(&mut self) -> io::Result<usize> {
        let before = self.idle.len();
        self.idle.extend(self.filled.drain(..).map(|used| used.token));
        while let Some(used) = self.ring.pop()? {
            self.idle.push_back(used.token);
        }
        Ok(self.idle.len() - before)
    }

    /// The next used buffer, which keeps its contents until it is posted again.
    #[inline]
    fn next_filled(&mut self) -> io::Result<Option<UsedChain>> {
        if self.filled.is_empty() {
            self.look_ahead()?;
        }
        Ok(self.filled.pop_front().inspect(|used| self.idle.push_back(used.token)))
    }

    fn look_ahead(&mut self) -> io::Result<()> {
        while self.filled.len() < LOOK_AHEAD
            && let Some(used) = self.ring.pop()?
        {
            if used.len as usize > self.buffers.config.buffer_len {
                return Err(violation(format!("the device wrote {} bytes, which is more than a buffer", used.len)));
            }
            self.buffers.prefetch(used.token, used.len as usize);
            self.filled.push_back(used);
        }
        Ok(())
    }
}
