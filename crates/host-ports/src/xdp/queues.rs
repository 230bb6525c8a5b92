//! An AF_XDP socket as a source and a sink.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use vuswitch_core::offload::Offloads;
use vuswitch_core::{Batch, Delivered, Fault, FrameGroup, SharedBytes, SharedBytesMut, Sink, Source};

use super::ring::XdpDescriptor;
use super::socket::{RECEIVE_CHUNKS, XdpSocket};
use crate::events::{EpollKick, LinkEvents, wake_by_kick};

pub(super) struct XdpSource {
    socket: Arc<XdpSocket>,
    kick: EpollKick,
    taken: u32,
}

impl XdpSource {
    pub fn new(socket: Arc<XdpSocket>) -> io::Result<Self> {
        Ok(Self { socket, kick: EpollKick::when_readable()?, taken: 0 })
    }
}

impl Source for XdpSource {
    fn requests(&self) -> Offloads {
        Offloads::empty()
    }

    fn take<'m>(&'m mut self, into: &mut Batch<'m>) -> Result<(), Fault> {
        let socket = &*self.socket;
        let mut filler = into.filler();
        for XdpDescriptor { address, len, .. } in socket.received.peek().take(filler.frames_left()) {
            if !filler.has_bytes_left() {
                break;
            }
            let frame = socket.memory.bytes().part(address as usize, len as usize).unwrap_or(SharedBytesMut::EMPTY);
            filler.push(SharedBytes::EMPTY, frame.as_readable());
            self.taken += 1;
        }
        if self.taken == 0 {
            socket.wake_receiver();
        }
        Ok(())
    }

    fn give_back(&mut self) {
        let socket = &*self.socket;
        let taken = std::mem::take(&mut self.taken);
        let start_of_chunk = |frame: XdpDescriptor| frame.address & !u64::from(socket.chunk_len - 1);
        socket.fill.produce(socket.received.peek().take(taken as usize).map(start_of_chunk));
        socket.received.consume(taken);
        socket.wake_receiver();
    }
}

pub(super) struct XdpSink {
    socket: Arc<XdpSocket>,
    kick: EpollKick,
    events: Arc<LinkEvents>,
}

impl XdpSink {
    pub fn new(socket: Arc<XdpSocket>, events: Arc<LinkEvents>) -> io::Result<Self> {
        Ok(Self { socket, kick: EpollKick::when_writable()?, events })
    }
}

impl Sink for XdpSink {
    fn accepts(&self) -> Offloads {
        Offloads::empty()
    }

    fn deliver(&mut self, group: FrameGroup<'_>, done: &mut Delivered) -> Result<(), Fault> {
        let socket = &*self.socket;
        let mut completed = socket.completed.peek();
        let mut reused = 0;
        let mut fresh = socket.fresh.load(Relaxed);
        // Used chunks first: they are in the cache.
        let mut free_chunk = || {
            completed.next().inspect(|_| reused += 1).or_else(|| {
                fresh = fresh.checked_sub(1)?;
                Some(u64::from((RECEIVE_CHUNKS + fresh) * socket.chunk_len))
            })
        };
        let fitting = group.into_iter().filter(|frame| {
            let fits = frame.len() <= socket.chunk_len as usize;
            done.too_big += usize::from(!fits);
            fits
        });
        socket.sending.produce(fitting.map_while(|frame| {
            let address = free_chunk()?;
            frame.write_to(socket.memory.bytes().part(address as usize, frame.len())?);
            done.frames += 1;
            done.bytes += frame.len();
            Some(XdpDescriptor { address, len: frame.len() as u32, options: 0 })
        }));
        socket.completed.consume(reused);
        socket.fresh.store(fresh, Relaxed);
        if !socket.send() {
            self.events.wake();
        }
        Ok(())
    }
}

wake_by_kick!(XdpSource, socket.fd);
wake_by_kick!(XdpSink, socket.fd);
