//! Runs smoltcp for one connection at a time. It would scan a set of many sockets for each packet.

use std::num::NonZeroUsize;
use std::time::Duration;

use smoltcp::iface::{Config, Context, Interface, PollResult, SocketSet};
use smoltcp::phy::{Checksum, ChecksumCapabilities, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, TCP_HEADER_LEN, TcpPacket};
use vuswitch_core::{MacAddr, Tick};

use super::send_window::SendWindow;
use crate::router::output::FrameOutput;
use crate::router::packet::WholePacket;

/// smoltcp waits at least a second before it retransmits. On a clock this much faster, that is Linux's 200 ms.
const CLOCK_RATE: u64 = 5;
/// smoltcp waits at most a minute on its clock.
pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(60 / CLOCK_RATE);
/// 44 full segments, and their headers.
const LONGEST_PACKET: usize = 44 * 1460 + 40;
const MSS_OPTION: u8 = 2;

fn instant(tick: Tick) -> Instant {
    Instant::from_micros((tick.0 / 1000 * CLOCK_RATE) as i64)
}

pub fn stack_time(time: Duration) -> smoltcp::time::Duration {
    (time * CLOCK_RATE as u32).into()
}

pub struct TcpStack {
    interface: Interface,
    buffer: Vec<u8>,
}

/// Where one connection's segments go.
pub struct SegmentRoute<'a> {
    pub output: &'a mut FrameOutput,
    pub mac: MacAddr,
    /// `None` where no data is sent.
    pub window: Option<&'a mut SendWindow>,
}

impl TcpStack {
    pub fn new(output: &mut FrameOutput, now: Tick) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = output.host.random();
        let mut buffer = vec![0; LONGEST_PACKET];
        let route = SegmentRoute { output, mac: MacAddr::BROADCAST, window: None };
        let mut interface = Interface::new(config, &mut GuestLink::new(None, &mut buffer, route), instant(now));
        interface.set_any_ip(true);
        Self { interface, buffer }
    }

    pub fn context(&mut self) -> &mut Context {
        self.interface.context()
    }

    /// A segment that suits no socket of the set is answered by a reset.
    pub fn receive(&mut self, sockets: &mut SocketSet<'_>, packet: &[u8], route: SegmentRoute<'_>, now: Tick) {
        self.interface.poll_ingress_single(
            instant(now),
            &mut GuestLink::new(Some(packet), &mut self.buffer, route),
            sockets,
        );
    }

    /// Sends one segment, if one is due, and says whether it did.
    pub fn send(&mut self, sockets: &mut SocketSet<'_>, route: SegmentRoute<'_>, now: Tick) -> bool {
        let link = &mut GuestLink::new(None, &mut self.buffer, route);
        self.interface.poll_egress(instant(now), link, sockets) == PollResult::SocketStateChanged
    }

    /// How long until a timer is due.
    pub fn next_timer(&mut self, sockets: &SocketSet<'_>, now: Tick) -> Option<Duration> {
        let delay = self.interface.poll_delay(instant(now), sockets)?;
        Some(Duration::from_micros(delay.total_micros().div_ceil(CLOCK_RATE)))
    }
}

struct GuestLink<'a> {
    incoming: Option<&'a [u8]>,
    buffer: &'a mut [u8],
    route: SegmentRoute<'a>,
}

impl<'a> GuestLink<'a> {
    fn new(incoming: Option<&'a [u8]>, buffer: &'a mut [u8], route: SegmentRoute<'a>) -> Self {
        Self { incoming, buffer, route }
    }
}

struct IncomingSegment<'a>(&'a [u8]);

impl<'a> Device for GuestLink<'a> {
    type RxToken<'t>
        = IncomingSegment<'t>
    where
        Self: 't;
    type TxToken<'t>
        = &'t mut GuestLink<'a>
    where
        Self: 't;

    fn receive(&mut self, _: Instant) -> Option<(IncomingSegment<'_>, &mut Self)> {
        Some((IncomingSegment(self.incoming.take()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Self> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        // smoltcp drops IPv6 that is longer than this, even if it is to be segmented. `consume` applies the real one.
        capabilities.max_transmission_unit = LONGEST_PACKET;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.segmentation.tcpv4 = NonZeroUsize::new(LONGEST_PACKET);
        capabilities.segmentation.tcpv6 = NonZeroUsize::new(LONGEST_PACKET);
        capabilities
    }
}

impl RxToken for IncomingSegment<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for &mut GuestLink<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let bytes = &mut self.buffer[..len];
        let result = write(bytes);
        if let Some(WholePacket { envelope, payload, .. }) = WholePacket::parse(bytes)
            && let Ok(segment) = TcpPacket::new_checked(payload)
        {
            let longest = (self.route.output.mtu - envelope.header_len() - TCP_HEADER_LEN) as u16;
            let len = segment.payload().len();
            let segment_size = self.route.window.as_mut().filter(|_| len > 0).map(|window| {
                window.sent(segment.seq_number().0 as u32, len);
                window.segment_size.min(longest)
            });
            if segment.syn()
                && let [MSS_OPTION, 4, high, low, ..] = &mut bytes[envelope.header_len() + TCP_HEADER_LEN..]
            {
                [*high, *low] = longest.to_be_bytes();
            }
            self.route.output.tcp(self.route.mac, envelope, bytes, segment_size.filter(|&size| len > size.into()));
        }
        result
    }
}
