//! One queue of a TAP device as a source and a sink. Each frame is one system call, with its virtio header.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use arrayvec::ArrayVec;
use rustix::io::Errno;
use vuswitch_core::offload::{Offload, Offloads};
use vuswitch_core::{
    Batch, Budget, CutThrough, CutThroughEnd, Delivered, Fault, Frame, FrameGroup, PortHandle, PostedBuffers,
    ReceiverLimits, SharedBytes, SharedBytesMut, Sink, Source,
};

use super::direct::DirectReceive;
use crate::arena::Arena;
use crate::events::{EpollKick, LinkEvents, wake_by_kick};
use crate::interface::last_errno;

/// What one system call takes.
const MOST_PIECES: usize = 1024;
/// Up to this length, copying a frame behind its header costs less than giving the kernel a list of pieces.
const SHORT: usize = 256;

type Pieces = ArrayVec<libc::iovec, MOST_PIECES>;

fn piece(span: SharedBytes<'_>) -> libc::iovec {
    libc::iovec { iov_base: span.as_ptr().cast_mut().cast(), iov_len: span.len() }
}

pub(super) struct TapSource {
    arena: Arena,
    direct: DirectReceive,
    file: Arc<OwnedFd>,
    kick: EpollKick,
    events: Arc<LinkEvents>,
    is_deleted: bool,
}

impl TapSource {
    pub fn new(file: Arc<OwnedFd>, events: Arc<LinkEvents>, port: &PortHandle) -> io::Result<Self> {
        let direct = DirectReceive::new(port.counter("direct_frames", &[]));
        Ok(Self { arena: Arena::default(), direct, file, kick: EpollKick::when_readable()?, events, is_deleted: false })
    }
}

/// The length of what was read, if anything was.
#[inline]
fn length(outcome: Result<usize, Errno>, is_deleted: &mut bool, events: &LinkEvents) -> Option<usize> {
    if outcome == Err(Errno::BADFD) && !std::mem::replace(is_deleted, true) {
        events.wake();
    }
    outcome.ok()
}

impl Source for TapSource {
    fn requests(&self) -> Offloads {
        Offloads::all()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        let Self { arena, direct, file, events, is_deleted, .. } = self;
        if !direct.take_misfit(into) {
            arena.fill(into, Offload::LEN, |room| length(rustix::io::read(&*file, room), is_deleted, events));
        }
        Ok(())
    }

    fn give_back(&mut self) {}

    fn cut_through(&mut self) -> Option<&mut dyn CutThrough> {
        Some(self)
    }
}

impl CutThrough for TapSource {
    fn fill(
        &mut self,
        buffers: &mut dyn PostedBuffers,
        limits: ReceiverLimits,
        budget: Budget,
        done: &mut Delivered,
    ) -> Result<CutThroughEnd, Fault> {
        let read = |rooms: &[SharedBytesMut<'_>], spare: SharedBytesMut<'_>| {
            let mut header = [0; Offload::LEN];
            let mut pieces = Pieces::new();
            pieces.push(piece(SharedBytesMut::from(&mut header[..]).as_readable()));
            pieces.extend(rooms.iter().chain([&spare]).take(MOST_PIECES - 1).map(|room| piece(room.as_readable())));
            // SAFETY: every piece comes from a `SharedBytesMut`, which stays writable during this call.
            let len = unsafe { libc::readv(self.file.as_raw_fd(), pieces.as_ptr(), pieces.len() as libc::c_int) };
            let len = length(usize::try_from(len).map_err(|_| last_errno()), &mut self.is_deleted, &self.events)?;
            Some((Offload::read(header[..].into()), len.saturating_sub(Offload::LEN)))
        };
        self.direct.fill(read, buffers, limits, budget, done)
    }
}

pub(super) struct TapSink {
    file: Arc<OwnedFd>,
    kick: EpollKick,
    events: Arc<LinkEvents>,
    accepts: Offloads,
}

impl TapSink {
    pub fn new(file: Arc<OwnedFd>, accepts: Offloads, events: Arc<LinkEvents>) -> io::Result<Self> {
        Ok(Self { file, kick: EpollKick::when_writable()?, events, accepts })
    }

    #[inline]
    fn write(&self, frame: Frame<'_>, private: &mut [u8; Offload::LEN + SHORT]) -> Result<usize, Errno> {
        private[..Offload::LEN].copy_from_slice(&frame.offload().to_bytes());
        if let Some(whole) = private.get_mut(..Offload::LEN + frame.len()) {
            frame.write_to((&mut whole[Offload::LEN..]).into());
            return rustix::io::write(&self.file, whole);
        }
        let start = &mut private[..Offload::LEN + frame.head().len()];
        start[Offload::LEN..].copy_from_slice(frame.head());
        let mut pieces = Pieces::new();
        pieces.push(piece(SharedBytes::from(&*start)));
        if frame.pieces().skip(1).any(|span| pieces.try_push(piece(span)).is_err()) {
            return rustix::io::write(&self.file, &[&start[..Offload::LEN], &frame.to_vec()].concat());
        }
        // SAFETY: every piece is a span, which stays readable during this call.
        let len = unsafe { libc::writev(self.file.as_raw_fd(), pieces.as_ptr(), pieces.len() as libc::c_int) };
        usize::try_from(len).map_err(|_| last_errno())
    }
}

impl Sink for TapSink {
    fn accepts(&self) -> Offloads {
        self.accepts
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        let mut private = [0; Offload::LEN + SHORT];
        for frame in group {
            match self.write(frame, &mut private) {
                Ok(_) => (done.frames, done.bytes) = (done.frames + 1, done.bytes + frame.len()),
                Err(Errno::AGAIN) => break,
                // The device is down, or deleted.
                Err(Errno::IO | Errno::BADFD) => {
                    done.refused = group.len() - done.frames;
                    self.events.wake();
                    break;
                }
                Err(_) => done.refused += 1,
            }
        }
        Ok(())
    }
}

wake_by_kick!(TapSink, file);
wake_by_kick!(TapSource, file, unless is_deleted);
