//! Moves what the far end has sent to a guest's ring, or to its virtqueue.

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use vuswitch_guest_abi::lane::{LONGEST_DATAGRAM, RECORD_ERROR, RECORD_PREFIX, RING_LEN};

use super::context::{MOST_STAGED, StreamFailure, StreamTurn};
use crate::connection::{EndKind, StreamKind};
use crate::lane::{BrokenStream, ReceiveRoute};
use crate::packet::{END_OF_MESSAGE, LONGEST_PAYLOAD, op};
use crate::staging::Staging;

/// Linux's buffers hold no more.
const RESENT_AT_ONCE: usize = 4096;

impl StreamTurn<'_, '_> {
    pub(super) fn receive(&mut self) -> Result<(), StreamFailure> {
        if self.near.state.is_deaf {
            let len = std::mem::take::<Staging>(&mut self.peer.staged).len();
            self.tools.done.steps += usize::from(len > 0);
            return Ok(());
        }
        let is_stream_read = self.near.vsock.sent == self.near.vsock.guest_forwarded;
        match self.near.lane.as_mut().map_or(ReceiveRoute::Stream, |lane| lane.route(is_stream_read)) {
            ReceiveRoute::Ring if self.near.kind == StreamKind::Datagrams => Ok(self.receive_datagrams()?),
            ReceiveRoute::Ring => Ok(self.fill_ring()?),
            ReceiveRoute::Stream if self.near.kind == StreamKind::Datagrams => Err(StreamFailure::Broken),
            ReceiveRoute::Stream if self.resend_ring()? => self.fill_stream(),
            ReceiveRoute::Stream | ReceiveRoute::Wait => Ok(()),
        }
    }

    fn fill_ring(&mut self) -> Result<(), BrokenStream> {
        let Some(lane) = &mut self.near.lane else { return Ok(()) };
        let room = (RING_LEN - lane.unread()?).min(self.tools.room());
        let staged = &mut self.peer.staged;
        let received = match &mut self.peer.kind {
            _ if room == 0 => None,
            _ if !staged.is_empty() => {
                let len = room.min(staged.len());
                let [first, second] = staged.front(len);
                lane.write(0, first.into())?;
                lane.write(first.len(), second.into())?;
                staged.pop(len);
                Some(Ok(len))
            }
            EndKind::Socket(socket) if socket.is_readable && !self.peer.state.has_finished => {
                let mut pieces = self.tools.vectors.start::<true>();
                lane.free_pieces(0, room, |piece| pieces.push(piece))?;
                socket.receive(pieces)
            }
            _ => None,
        };
        match received {
            None => {}
            Some(Ok(len @ 1..)) => {
                lane.produce(len);
                self.tools.done.step(len);
            }
            Some(end) => self.note_end(end),
        }
        Ok(())
    }

    fn receive_datagrams(&mut self) -> Result<(), BrokenStream> {
        let (Some(lane), EndKind::Socket(socket)) = (&mut self.near.lane, &mut self.peer.kind) else { return Ok(()) };
        while socket.is_readable
            && self.tools.room() > 0
            && lane.unread()? + RECORD_PREFIX + LONGEST_DATAGRAM <= RING_LEN
        {
            let mut pieces = self.tools.vectors.start::<true>();
            lane.free_pieces(RECORD_PREFIX, LONGEST_DATAGRAM, |piece| pieces.push(piece))?;
            let Some(received) = socket.receive(pieces) else { break };
            let prefix = received.map_or_else(|error| RECORD_ERROR | error.raw_os_error() as u32, |len| len as u32);
            lane.write(0, prefix.to_le_bytes()[..].into())?;
            lane.produce(RECORD_PREFIX + received.unwrap_or(0));
            self.tools.done.step(received.unwrap_or(0));
        }
        Ok(())
    }

    /// Sends what a guest that has gone plain has left in its ring. Says whether none is left.
    fn resend_ring(&mut self) -> Result<bool, StreamFailure> {
        loop {
            let Some(lane) = &mut self.near.lane else { return Ok(true) };
            let unread = lane.left_over()?;
            let len = unread.min(self.near.vsock.credit()).min(self.tools.room()).min(RESENT_AT_ONCE);
            if len == 0 {
                return Ok(unread == 0);
            }
            lane.read_left_over(&mut self.tools.scratch[..len])?;
            let bytes = [&self.tools.scratch[..len], &[]];
            let Some(len) = self.near.put(self.tools.to_guest, self.tools.done, op::DATA, bytes, 0)? else {
                self.tools.is_starved = true;
                return Ok(false);
            };
            self.near.lane.iter_mut().for_each(|lane| lane.count_resent(len));
            self.tools.done.step(len);
        }
    }

    fn fill_stream(&mut self) -> Result<(), StreamFailure> {
        while self.tools.room() > 0 {
            let credit = self.near.vsock.credit();
            if self.peer.staged.is_empty() && credit > 0 {
                self.read_socket(credit);
            }
            let (whole, flags) = self.peer.staged.first();
            let len = whole.min(credit).min(LONGEST_PAYLOAD);
            if len == 0 {
                // Its kernel frees no room before a message is whole.
                let vsock = &self.near.vsock;
                let is_too_long = whole > 0 && vsock.sent_of_message >= vsock.guest_window.max(1);
                return if is_too_long { Err(StreamFailure::Broken) } else { Ok(()) };
            }
            let flags = if len == whole { flags } else { 0 };
            let bytes = self.peer.staged.front(len);
            let Some(len) = self.near.put(self.tools.to_guest, self.tools.done, op::DATA, bytes, flags)? else {
                self.tools.is_starved = true;
                break;
            };
            self.peer.staged.pop(len);
            let is_amid_message = self.near.kind == StreamKind::Messages && (len < whole || flags == 0);
            let so_far = &mut self.near.vsock.sent_of_message;
            *so_far = if is_amid_message { so_far.saturating_add(len as u32) } else { 0 };
            match &mut self.near.lane {
                Some(lane) => {
                    lane.produce(len);
                    lane.count_resent(len);
                    self.tools.done.step(len);
                }
                None => self.tools.done.give(len),
            }
        }
        Ok(())
    }

    fn read_socket(&mut self, credit: usize) {
        let EndKind::Socket(socket) = &mut self.peer.kind else { return };
        if !socket.is_readable || self.peer.state.has_finished {
            return;
        }
        let is_message = self.near.kind == StreamKind::Messages;
        let room = if is_message { self.tools.scratch.len() } else { credit.min(MOST_STAGED) };
        let mut pieces = self.tools.vectors.start::<true>();
        pieces.push((&mut self.tools.scratch[..room]).into());
        match socket.receive(pieces) {
            None => {}
            Some(Ok(len @ 1..)) => {
                self.peer.staged.push(&self.tools.scratch[..len], if is_message { END_OF_MESSAGE } else { 0 });
                self.tools.done.step(len);
            }
            // An empty message, which vsock cannot carry.
            Some(Ok(0)) if is_message && !socket.events.contains(EventFlags::RDHUP) => self.tools.done.step(0),
            Some(end) => self.note_end(end),
        }
    }

    /// For a read of the far end's socket that brought no bytes.
    fn note_end(&mut self, end: Result<usize, Errno>) {
        let was_reset = matches!(&self.peer.kind, EndKind::Socket(socket) if socket.state.was_reset);
        self.peer.state.has_finished = true;
        if end.is_err() || was_reset {
            self.peer.abort();
        }
        self.tools.done.step(0);
    }
}
