//! The order of a turn, and the packets that carry no data: handshakes, tokens, credit and shutdowns.

use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::sockopt::socket_error;
use vuswitch_guest_abi::lane::{DoorbellWishes, GuestFlags, RING_LEN, SwitchFlags};

use super::context::{StreamFailure, StreamTurn};
use crate::connection::{EndKind, GuestPhase, Readiness, StreamKind};
use crate::packet::{END_OF_MESSAGE, NO_MORE_RECEIVING, NO_MORE_SENDING, op};

/// How long a guest that spins has to find its bytes by itself, while the worker polls on.
const TOKEN_PATIENCE: Duration = Duration::from_millis(1);

pub enum StreamFate {
    Lives,
    /// The agent is to hear that the far end has admitted its lane.
    Admitted,
    /// The guest has let go, and all that it has sent is out of its hands.
    Over,
    /// The guest is to be told so.
    Reset,
}

impl StreamTurn<'_, '_> {
    pub fn run(&mut self) -> Result<StreamFate, StreamFailure> {
        self.watch_socket();
        if self.near.vsock.phase < GuestPhase::Open {
            return self.shake_hands();
        }
        self.prepare_lane()?;
        self.send()?;
        if self.near.vsock.phase == GuestPhase::Closed {
            let is_handed_on = self.near.staged.is_empty() || !matches!(self.peer.kind, EndKind::Socket(_));
            return Ok(if self.near.state.has_finished && is_handed_on { StreamFate::Over } else { StreamFate::Lives });
        }
        self.receive()?;
        self.send_token()?;
        let fate = self.pass_on_end()?;
        self.send_credit()?;
        Ok(fate)
    }

    /// Finds out whether the far end's socket has connected, or has hung up.
    fn watch_socket(&mut self) {
        let EndKind::Socket(socket) = &mut self.peer.kind else { return };
        let state = &mut self.peer.state;
        if state.readiness == Readiness::Admitted && socket.is_writable && !state.is_aborted {
            match socket_error(&socket.fd).flatten() {
                Ok(()) | Err(Errno::PIPE) => state.readiness = Readiness::Open,
                // It did connect, and may have sent something before it hung up.
                Err(Errno::CONNRESET) => {
                    socket.state.was_reset = true;
                    state.readiness = Readiness::Open;
                }
                Err(error) => {
                    state.error = error.raw_os_error() as u32;
                    return self.peer.refuse("the host could not connect there");
                }
            }
        }
        state.is_deaf |= socket.events.contains(EventFlags::HUP);
        if state.is_deaf && socket.state.awaits_greeting {
            self.peer.abort();
        }
    }

    fn shake_hands(&mut self) -> Result<StreamFate, StreamFailure> {
        let near = &mut self.near;
        match near.vsock.phase {
            _ if self.peer.state.is_aborted && self.peer.staged.is_empty() => return Ok(StreamFate::Reset),
            GuestPhase::Asking if self.peer.state.readiness >= Readiness::Admitted => {
                near.vsock.phase = GuestPhase::Expected;
                return Ok(StreamFate::Admitted);
            }
            GuestPhase::Calling => {
                let is_sent = near.signal(self.tools, op::REQUEST, &[], 0)?;
                near.vsock.phase = if is_sent { GuestPhase::Called } else { GuestPhase::Calling };
            }
            GuestPhase::Waiting if self.peer.state.readiness == Readiness::Open => {
                if let Some(lane) = &mut near.lane {
                    if near.kind == StreamKind::Datagrams {
                        lane.start_on_ring();
                    }
                    lane.announce(SwitchFlags::CONNECTED);
                }
                if near.signal(self.tools, op::RESPONSE, &[], 0)? {
                    near.vsock.phase = GuestPhase::Open;
                    near.state.readiness = Readiness::Open;
                }
            }
            _ => {}
        }
        Ok(StreamFate::Lives)
    }

    fn prepare_lane(&mut self) -> Result<(), StreamFailure> {
        if let EndKind::Socket(socket) = &mut self.peer.kind
            && std::mem::take(&mut socket.state.awaits_greeting)
        {
            // The guest's first bytes may have come with its answer.
            let flags = if self.near.kind == StreamKind::Messages { END_OF_MESSAGE } else { 0 };
            self.near.staged.push_front(format!("OK {}\n", self.near.vsock.address.peer_port).as_bytes(), flags);
        }
        let Some(lane) = &self.near.lane else { return Ok(()) };
        if lane.guest_flags().contains(GuestFlags::BROKEN) {
            return Err(StreamFailure::Broken);
        }
        if !self.tools.parks {
            lane.forgo_doorbell();
            return Ok(());
        }
        let unread = lane.unread()?;
        let mut wishes = DoorbellWishes::ON_SEND;
        wishes.set(DoorbellWishes::ON_ROOM, unread > RING_LEN / 2);
        wishes.set(DoorbellWishes::ON_EMPTY, unread > 0 && self.peer.state.has_finished);
        lane.wish(wishes);
        Ok(())
    }

    fn send_token(&mut self) -> Result<(), StreamFailure> {
        let Some(lane) = &mut self.near.lane else { return Ok(()) };
        let produced = lane.positions.produced;
        if let len @ 1.. = produced.wrapping_sub(std::mem::replace(&mut lane.positions.counted, produced)) {
            self.tools.done.count_given(len as usize);
        }
        if !lane.lacks_token() {
            *lane.token_due = None;
            return Ok(());
        }
        let position = lane.state().position();
        let (since, _) = *lane
            .token_due
            .insert(lane.token_due.filter(|due| due.1 == position).unwrap_or((self.tools.now, position)));
        let is_patient = lane.guest_flags().contains(GuestFlags::PATIENT) && self.tools.now - since < TOKEN_PATIENCE;
        if is_patient && !self.tools.parks {
            return Ok(());
        }
        if !self.tools.to_guest.has_buffer() {
            self.tools.is_starved = true;
        } else if !lane.promise_token() {
            // The guest is reading, so the next turn looks again.
            self.tools.done.step(0);
        } else if !self.near.signal(self.tools, op::DATA, &[0], 0)? {
            return Err(StreamFailure::Broken);
        }
        Ok(())
    }

    /// Tells the guest that the far end takes or sends no more. No token can follow the latter.
    fn pass_on_end(&mut self) -> Result<StreamFate, StreamFailure> {
        let near = &mut self.near;
        let peer = &self.peer.state;
        // As with TCP, the first write to a peer that has closed succeeds.
        let is_refusing = peer.is_deaf && (near.lane.is_none() || near.vsock.has_lost_bytes || peer.is_aborted);
        let mut has_ended = self.peer.has_ended();
        if let Some(lane) = &near.lane {
            let mut flags = SwitchFlags::empty();
            flags.set(SwitchFlags::REFUSING, is_refusing);
            flags.set(SwitchFlags::ENDED, has_ended && !peer.is_aborted);
            lane.announce(flags);
            has_ended &= lane.unread()? == 0;
        }
        if has_ended && peer.is_aborted {
            return Ok(StreamFate::Reset);
        }
        let flags = if is_refusing { NO_MORE_RECEIVING } else { 0 } | if has_ended { NO_MORE_SENDING } else { 0 };
        if flags & !near.vsock.told_shutdown != 0 && near.signal(self.tools, op::SHUTDOWN, &[], flags)? {
            near.vsock.told_shutdown |= flags;
        }
        Ok(StreamFate::Lives)
    }

    fn send_credit(&mut self) -> Result<(), StreamFailure> {
        let [window, forwarded] = self.near.credit();
        let vsock = &self.near.vsock;
        // Newer kernels send no more than their own buffer holds.
        let is_short = vsock.received.wrapping_sub(vsock.told_forwarded) >= window.min(vsock.guest_window).div_ceil(2);
        if vsock.wants_credit || window != vsock.told_window || forwarded != vsock.told_forwarded && is_short {
            self.near.signal(self.tools, op::CREDIT_UPDATE, &[], 0)?;
        }
        Ok(())
    }
}
