//! A guest's end of a TCP connection, which sends what a test tells it to.

use std::net::SocketAddr;

use etherparse::{SlicedPacket, TcpHeader, TcpOptionElement, TransportSlice};

use crate::lab::{FakeStream, RouterLab, Shared, to_router};

pub struct ScriptedPeer {
    pub guest: u8,
    pub ends: [SocketAddr; 2],
    pub number: u32,
    pub acknowledged: u32,
    pub window: u16,
    /// The bytes that it has beyond a gap.
    pub beyond_gap: Option<(u32, u32)>,
}

/// Its flags are among `SAFR`, in that order.
#[derive(Debug, PartialEq, Eq)]
pub struct SeenSegment {
    pub flags: String,
    pub number: u32,
    pub acknowledged: u32,
    pub window: u16,
    pub payload: Vec<u8>,
}

pub fn segments(lab: &mut RouterLab) -> Vec<SeenSegment> {
    let segment = |frame: &Vec<u8>| {
        let Some(TransportSlice::Tcp(tcp)) = SlicedPacket::from_ethernet(frame).unwrap().transport else { return None };
        let flags = [('S', tcp.syn()), ('A', tcp.ack()), ('F', tcp.fin()), ('R', tcp.rst())];
        Some(SeenSegment {
            flags: flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag)).collect(),
            number: tcp.sequence_number(),
            acknowledged: tcp.acknowledgment_number(),
            window: tcp.window_size(),
            payload: tcp.payload().to_vec(),
        })
    };
    lab.frames().iter().filter_map(segment).collect()
}

impl ScriptedPeer {
    pub fn new(guest: u8, port: u16, to: &str) -> Self {
        let to: SocketAddr = to.parse().unwrap();
        let from =
            if to.is_ipv4() { format!("10.0.2.{}:{port}", 100 + guest) } else { format!("[fec0::1{guest}]:{port}") };
        Self {
            guest,
            ends: [from.parse().unwrap(), to],
            number: u32::MAX - 100,
            acknowledged: 0,
            window: u16::MAX,
            beyond_gap: None,
        }
    }

    pub fn frame(&self, flags: &str, payload: &[u8]) -> Vec<u8> {
        let [from, to] = self.ends;
        let mut header = TcpHeader::new(from.port(), to.port(), self.number, self.window);
        [header.syn, header.ack, header.fin, header.rst] = ['S', 'A', 'F', 'R'].map(|flag| flags.contains(flag));
        header.acknowledgment_number = self.acknowledged;
        if header.syn {
            header
                .set_options(&[TcpOptionElement::MaximumSegmentSize(1460), TcpOptionElement::WindowScale(0)])
                .unwrap();
        } else if let Some(range) = self.beyond_gap {
            header.set_options(&[TcpOptionElement::SelectiveAcknowledgement(range, [None; 3])]).unwrap();
        }
        let mut frame = Vec::new();
        to_router(self.guest, from.ip(), to.ip()).tcp_header(header).write(&mut frame, payload).unwrap();
        frame
    }

    pub fn send(&mut self, lab: &mut RouterLab, flags: &str, payload: &[u8]) {
        lab.send(self.guest, &self.frame(flags, payload));
        self.number = self.number.wrapping_add((payload.len() + usize::from(flags.contains(['S', 'F']))) as u32);
    }

    /// Counts these segments as received, as far as they are in order. Returns their bytes.
    pub fn take(&mut self, segments: &[SeenSegment]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for segment in segments {
            if segment.number == self.acknowledged || segment.flags.contains('S') {
                let len = segment.payload.len() + usize::from(segment.flags.contains(['S', 'F']));
                self.acknowledged = segment.number.wrapping_add(len as u32);
                bytes.extend(&segment.payload);
            }
        }
        bytes
    }

    /// `None` if the router refuses.
    pub fn connect(&mut self, lab: &mut RouterLab) -> Option<Shared<FakeStream>> {
        let before = lab.host.borrow().streams.len();
        self.send(lab, "S", b"");
        let stream = lab.host.borrow().streams.get(before)?.clone();
        let token = stream.borrow().token;
        lab.wake(token);
        self.take(&segments(lab));
        self.send(lab, "A", b"");
        Some(stream)
    }
}

/// Changes the far end, and has the router notice.
pub fn at_far_end(lab: &mut RouterLab, stream: &Shared<FakeStream>, change: impl FnOnce(&mut FakeStream)) {
    change(&mut stream.borrow_mut());
    let token = stream.borrow().token;
    lab.wake(token);
}
