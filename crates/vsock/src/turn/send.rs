//! Moves what a guest has sent to a socket, to a sibling's ring, or to where a sibling takes it.

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use vuswitch_guest_abi::lane::{
    DoorbellWishes, GuestFlags, LONGEST_DATAGRAM, RECORD_ERROR, RECORD_PREFIX, RING_LEN, SwitchFlags,
};

use super::context::{MOST_STAGED, StreamTurn};
use crate::connection::{EndKind, GuestPhase, Readiness, StreamKind};
use crate::lane::{BrokenStream, Lane, MappedLane, ReceiveRoute};
use crate::packet::NO_MORE_SENDING;
use crate::staging::Staging;

impl StreamTurn<'_, '_> {
    pub(super) fn send(&mut self) -> Result<(), BrokenStream> {
        // First, since the guest has filled its ring before it says that it has finished.
        let is_plain = self.near.lane.as_ref().is_some_and(|lane| lane.guest_flags().contains(GuestFlags::PLAIN));
        if self.peer.state.is_deaf {
            self.discard()?;
        } else if self.peer.state.readiness == Readiness::Open {
            self.write_staged();
            match self.near.kind {
                StreamKind::Datagrams => self.send_datagrams()?,
                _ => self.send_ring()?,
            }
        }
        self.finish_sending(is_plain)
    }

    fn discard(&mut self) -> Result<(), BrokenStream> {
        let mut len = std::mem::take::<Staging>(self.near.staged).len();
        if let Some(lane) = &mut self.near.lane
            && let unsent @ 1.. = lane.unsent()?
        {
            lane.consume(unsent);
            len += unsent;
        }
        if len > 0 {
            self.near.vsock.has_lost_bytes = true;
            self.tools.done.step(0);
        }
        Ok(())
    }

    fn write_staged(&mut self) {
        let EndKind::Socket(socket) = &mut self.peer.kind else { return };
        let staged = &mut *self.near.staged;
        while socket.is_writable && !staged.is_empty() && self.tools.room() > 0 {
            let (len, flags) = staged.first();
            if self.near.kind == StreamKind::Messages && flags == 0 {
                // Its guest has finished in the middle of a message.
                return staged.pop(if self.near.state.has_finished { len } else { 0 });
            }
            let mut pieces = self.tools.vectors.start::<false>();
            staged.front(len).into_iter().for_each(|piece| pieces.push(piece.into()));
            match socket.send(pieces) {
                None => {}
                Some(Ok(len)) => {
                    staged.pop(len);
                    self.tools.done.step(len);
                }
                Some(Err(error)) => {
                    self.peer.state.is_deaf = true;
                    self.peer.state.is_aborted |= error == Errno::MSGSIZE;
                    self.peer.state.has_finished |= error == Errno::MSGSIZE;
                    return self.tools.done.step(0);
                }
            }
        }
    }

    fn send_ring(&mut self) -> Result<(), BrokenStream> {
        let Some(lane) = &mut self.near.lane else { return Ok(()) };
        let len = lane.unsent()?.min(self.tools.room());
        if len == 0 {
            return Ok(());
        }
        let staged = &mut *self.near.staged;
        let moved = match &mut self.peer.kind {
            EndKind::Socket(socket) if socket.is_writable => {
                let mut pieces = self.tools.vectors.start::<false>();
                lane.sent_pieces(0, len, |piece| pieces.push(piece.as_readable()))?;
                let sent = socket.send(pieces).unwrap_or(Ok(0));
                self.peer.state.is_deaf = sent.is_err();
                self.tools.done.steps += usize::from(sent.is_err());
                sent.unwrap_or(0)
            }
            EndKind::Guest(sibling) => {
                let is_stream_read = sibling.vsock.sent == sibling.vsock.guest_forwarded;
                let theirs =
                    sibling.lane.as_mut().filter(|_| staged.is_empty() && sibling.vsock.phase == GuestPhase::Open);
                let copy = |theirs: &mut Lane| {
                    sibling.access.memory.with(|memory| {
                        let mut theirs = theirs.map(memory)?;
                        let is_on_ring = theirs.route(is_stream_read) == ReceiveRoute::Ring;
                        is_on_ring.then(|| copy_to_ring(lane, &mut theirs, len, self.tools.parks)).transpose()
                    })
                };
                match theirs.and_then(copy).transpose()?.flatten() {
                    Some(copied) => copied,
                    None => {
                        let bytes = &mut self.tools.scratch[..len.min(MOST_STAGED.saturating_sub(staged.len()))];
                        lane.read_sent(bytes)?;
                        staged.push(bytes, 0);
                        bytes.len()
                    }
                }
            }
            _ => 0,
        };
        if moved > 0 {
            lane.consume(moved);
            self.tools.done.take(moved);
        }
        Ok(())
    }

    fn send_datagrams(&mut self) -> Result<(), BrokenStream> {
        let (Some(lane), EndKind::Socket(socket)) = (&mut self.near.lane, &mut self.peer.kind) else { return Ok(()) };
        while socket.is_writable
            && self.tools.room() > 0
            && let unsent @ 1.. = lane.unsent()?
        {
            let mut prefix = [0; RECORD_PREFIX];
            lane.read_sent(&mut prefix)?;
            let len = u32::from_le_bytes(prefix) as usize;
            if len > LONGEST_DATAGRAM || RECORD_PREFIX + len > unsent {
                return Err(BrokenStream);
            }
            let mut pieces = self.tools.vectors.start::<false>();
            lane.sent_pieces(RECORD_PREFIX, len, |piece| pieces.push(piece.as_readable()))?;
            let Some(sent) = socket.send(pieces) else { break };
            if let Err(error) = sent
                && lane.unread()? + RECORD_PREFIX <= RING_LEN
            {
                lane.write(0, (RECORD_ERROR | error.raw_os_error() as u32).to_le_bytes()[..].into())?;
                lane.produce(RECORD_PREFIX);
            }
            lane.consume(RECORD_PREFIX + len);
            self.tools.done.take(len);
        }
        Ok(())
    }

    /// Retires the send ring once its guest has left it, and passes the end of the guest's bytes on.
    fn finish_sending(&mut self, is_plain: bool) -> Result<(), BrokenStream> {
        let near = &mut self.near;
        let is_shut = near.vsock.shutdown & NO_MORE_SENDING != 0;
        if let Some(lane) = near.lane.as_mut().filter(|lane| !lane.positions.is_retired) {
            let unsent = lane.unsent()?;
            lane.positions.holds_filler &= unsent > RING_LEN / 2;
            if unsent > 0 || !(is_shut || is_plain || lane.positions.late.is_some()) {
                return Ok(());
            }
            if near.kind == StreamKind::Datagrams && !is_shut {
                return Err(BrokenStream);
            }
            lane.positions.is_retired = true;
            lane.announce(SwitchFlags::RETIRED);
            if let Some(byte) = lane.positions.late.take() {
                near.staged.push(&[byte], 0);
                near.vsock.owed = 1;
            }
            self.tools.done.step(0);
        }
        if is_shut && !std::mem::replace(&mut near.state.has_finished, true) {
            self.tools.done.step(0);
        }
        if let EndKind::Socket(socket) = &mut self.peer.kind {
            // The gateway resets the socket of a guest that has aborted, which no clean end may precede.
            let has_ended = near.state.has_finished && near.staged.is_empty() && !near.state.is_aborted;
            let is_deaf = near.state.is_deaf && near.lane.is_none();
            for (index, is_due, how) in [(0, has_ended, Shutdown::Write), (1, is_deaf, Shutdown::Read)] {
                if is_due && !std::mem::replace(&mut socket.state.is_shut[index], true) {
                    // The next read tells of any failure.
                    let _ = shutdown(&socket.fd, how);
                }
            }
        }
        Ok(())
    }
}

/// Says how many bytes there was room for.
fn copy_to_ring(
    from: &MappedLane<'_>,
    to: &mut MappedLane<'_>,
    len: usize,
    parks: bool,
) -> Result<usize, BrokenStream> {
    if parks && to.unread()? > RING_LEN / 2 {
        to.wish(DoorbellWishes::ON_ROOM);
    }
    let len = len.min(RING_LEN - to.unread()?);
    let mut written = Ok(0);
    from.sent_pieces(0, len, |piece| {
        if let Ok(at) = written {
            written = to.write(at, piece.as_readable()).map(|()| at + piece.len());
        }
    })?;
    if written? > 0 {
        to.produce(len);
    }
    Ok(len)
}
