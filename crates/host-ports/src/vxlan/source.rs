//! Turns a tunnel's datagrams into frames, and a flow's segments into large ones.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use vuswitch_core::offload::{Offload, Offloads, merge_segments, unfinished_offload};
use vuswitch_core::{Batch, Fault, Interrupts, Notifications, Source};
use vuswitch_port_runtime::lock;

use super::receiver::{DatagramRun, HEADER, TunnelReader};
use crate::arena::Arena;
use crate::events::EpollKick;

pub struct VxlanSource {
    reader: TunnelReader,
    arena: Arena,
    kick: Arc<EpollKick>,
}

impl VxlanSource {
    pub fn new(reader: TunnelReader) -> io::Result<Self> {
        let kick = Arc::new(EpollKick::when_readable()?);
        kick.always_watch(&reader.signal)?;
        Ok(Self { reader, arena: Arena::default(), kick })
    }
}

/// Writes the next frame of a run that has one, behind its virtio header, and returns the length of both.
fn next_frame(run: &mut DatagramRun, room: &mut [u8]) -> Option<usize> {
    let (header, out) = room.split_at_mut(Offload::LEN);
    let frames = run.datagrams().map(|datagram| datagram.get(HEADER..).unwrap_or_default());
    let (count, len, mut offload) = merge_segments(frames, out)?;
    if run.is_one_large_frame() {
        offload = unfinished_offload(&out[..len], Some(run.size));
        run.skip(usize::MAX);
    }
    run.skip(count * run.size);
    header.copy_from_slice(&offload.to_bytes());
    Some(Offload::LEN + len)
}

impl Source for VxlanSource {
    fn requests(&self) -> Offloads {
        Offloads::all()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        let Self { reader, arena, .. } = self;
        let mut run = lock(&reader.current);
        arena.fill(into, Offload::LEN, |room| {
            if run.unread().is_empty() && !reader.next(&mut run) { None } else { next_frame(&mut run, room) }
        });
        Ok(())
    }

    fn give_back(&mut self) {}
}

impl Notifications for VxlanSource {
    fn kick(&self) -> Arc<OwnedFd> {
        self.kick.fd()
    }

    fn arm(&mut self) -> bool {
        let _ = rustix::io::read(&self.reader.signal, &mut [0; 8]);
        !self.reader.has_unread() && self.reader.arm(&self.kick)
    }

    fn disarm(&mut self) {
        self.reader.disarm(&self.kick);
    }

    fn notify(&mut self, _: &mut Interrupts) {}
}

impl Drop for VxlanSource {
    fn drop(&mut self) {
        self.disarm();
    }
}
