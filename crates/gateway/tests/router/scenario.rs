//! One guest sends anything, mostly of a kind that gets far, while another's connection must carry on unharmed.

use std::net::SocketAddr;
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use vuswitch_gateway::{ResolverFiles, ToGateway};

use crate::lab::*;
use crate::peer::*;

const DESTINATIONS: [&str; 7] =
    ["192.0.2.1:80", "10.0.2.2:22", "10.0.2.3:53", "[2001:db8::1]:80", "[fec0::3]:53", "127.0.0.1:80", "10.0.2.2:67"];
const QUERY: &[u8] = b"\0\x19\xab\xcd\x01\0\0\x01\0\0\0\0\0\0\x03www\x03org\0\0\x01\0\x01";

/// Returns how many sockets the hostile guest has had opened.
pub fn withstand(choices: &[u8]) -> usize {
    let mut lab = RouterLab::new("allow-host=22,flow-log=log");
    let mut bystander = ScriptedPeer::new(2, 5000, DESTINATIONS[0]);
    let kept = bystander.connect(&mut lab).unwrap();
    let mut peer = ScriptedPeer::new(1, 5000, DESTINATIONS[0]);
    let choices = &mut Unstructured::new(choices);
    while !choices.is_empty() && step(&mut lab, &mut peer, choices).is_ok() {
        let frames = lab.frames();
        let is_asked_for = |frame: &&Vec<u8>| frame[0] & 1 == 1;
        assert!(frames.iter().filter(|frame| !is_asked_for(frame)).all(|frame| frame[..6] != mac(2, 0)));
        lab.host.borrow_mut().frames = frames
            .into_iter()
            .filter(|frame| frame.len() >= 54 && etherparse::SlicedPacket::from_ethernet(frame).is_ok())
            .collect();
        peer.take(&segments(&mut lab));
    }
    bystander.send(&mut lab, "A", b"unharmed");
    assert!(kept.borrow().written == b"unharmed" && !kept.borrow().is_closed);

    let host = lab.host.borrow();
    let streams = host.streams.iter().filter_map(|stream| stream.borrow().to);
    let datagrams =
        host.sockets.iter().flat_map(|socket| socket.borrow().sent.iter().map(|it| it.0).collect::<Vec<_>>());
    for to in streams.chain(datagrams) {
        let address = to.ip().to_canonical();
        assert!(
            !address.is_unspecified() && !address.is_multicast() && (!address.is_loopback() || to.port() == 22),
            "{to}"
        );
    }
    host.streams.len() + host.sockets.len() - 1
}

fn step(lab: &mut RouterLab, peer: &mut ScriptedPeer, choices: &mut Unstructured<'_>) -> Result<()> {
    let filler = vec![choices.arbitrary()?; *choices.choose(&[0, 1, 8, 1460, 9000, 60_000])?];
    let noise = choices.int_in_range(0..=24).and_then(|len| choices.bytes(len))?;
    let payload = *choices.choose(&[&filler[..], noise, QUERY, &QUERY[2..]])?;
    let mut frame = match choices.int_in_range(0..=11)? {
        0 => {
            *peer = ScriptedPeer::new(1, choices.int_in_range(5000..=5003)?, choices.choose(&DESTINATIONS)?);
            peer.connect(lab);
            return Ok(());
        }
        1 => {
            peer.send(lab, choices.choose(&["A", "A", "A", "AF", "AR", "S", "SA", ""])?, payload);
            return Ok(());
        }
        2 => {
            peer.number =
                peer.number.wrapping_add_signed(*choices.choose(&[-1, 1, -1460, 9000, 1 << 20, i32::MAX, i32::MIN])?);
            peer.acknowledged = peer.acknowledged.wrapping_add_signed(*choices.choose(&[0, 0, -1, 1, i32::MIN])?);
            let gap = *choices.choose(&[None, None, Some(1), Some(3000), Some(u32::MAX / 2)])?;
            peer.beyond_gap = gap.map(|gap| (peer.acknowledged, peer.acknowledged.wrapping_add(gap)));
            peer.window = *choices.choose(&[0, 1, 1000, u16::MAX])?;
            peer.frame("A", payload)
        }
        3 => {
            let Some(stream) = lab.host.borrow().streams[1..].last().cloned() else { return Ok(()) };
            let end = *choices.choose(&[None, None, Some(None), Some(Some(std::io::ErrorKind::ConnectionReset))])?;
            let is_stalled = choices.ratio(1, 4)?;
            at_far_end(lab, &stream, |far| {
                far.unread.extend(payload);
                far.end = far.end.or(end);
                far.is_stalled = is_stalled;
            });
            return Ok(());
        }
        4 => {
            let Some(socket) = lab.host.borrow().sockets.last().cloned() else { return Ok(()) };
            let Some((to, _, sent)) = socket.borrow().sent.last().cloned() else { return Ok(()) };
            let mut answer = [&sent[..sent.len().min(100)], payload].concat();
            if let Some(header) = answer.get_mut(2..8) {
                header.copy_from_slice(&[0x81, 0x80, 0, 1, 0, 2]);
            }
            socket.borrow_mut().unread.push_back((to, answer));
            let token = socket.borrow().token;
            lab.wake(token);
            return Ok(());
        }
        5 => {
            lab.obey(ToGateway::Resolver(ResolverFiles {
                servers: vec![SocketAddr::from(([192, 0, 2, 53], 53))],
                hosts: None,
            }));
            lab.obey(ToGateway::Stored { serial: u64::MAX });
            lab.pass(Duration::from_millis(*choices.choose(&[1, 250, 1100])?));
            return Ok(());
        }
        6 => {
            let options = [&[99, 130, 83, 99, 53, 1, choices.int_in_range(1..=8)?][..], noise].concat();
            let body = [&[1, 1, 6, 0][..], &[0; 24], &mac(1, 0), &[0; 202], &options].concat();
            datagram(1, SocketAddr::from(([0; 4], 68)), SocketAddr::from(([10, 0, 2, 2], 67)), &body)
        }
        7 => {
            let mut frame = peer.frame("", b"");
            frame.truncate(12);
            [
                &frame[..],
                &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
                &mac(1, 0),
                &[10, 0, 2, choices.arbitrary()?],
                &[0; 6],
                &[10, 0, 2, 2],
            ]
            .concat()
        }
        8 => {
            let packet = to_router(1, peer.ends[0].ip(), peer.ends[1].ip());
            let mut frame = Vec::new();
            match peer.ends[0].is_ipv4() {
                true => packet.icmpv4_echo_request(1, 1).write(&mut frame, payload),
                false => {
                    packet.icmpv6_raw(*choices.choose(&[128, 133, 135, 136])?, 0, [0; 4]).write(&mut frame, payload)
                }
            }
            .unwrap();
            frame
        }
        9 => peer.frame("A", payload),
        _ => datagram(1, peer.ends[0], peer.ends[1], payload),
    };
    // The switch lets nobody send from another's MAC address.
    for _ in 0..choices.int_in_range(0..=2)? {
        let at = choices.int_in_range(12..=frame.len().min(80) - 1)?;
        frame[at] = choices.arbitrary::<u8>().map(|byte| [byte, 44, 255, 0x20][usize::from(byte % 4)])?;
    }
    if frame[12..14] == [8, 0]
        && let Ok((mut header, _)) = etherparse::Ipv4Header::from_slice(&frame[14..])
    {
        header.header_checksum = header.calc_header_checksum();
        frame[24..26].copy_from_slice(&header.header_checksum.to_be_bytes());
    }
    lab.send(1, &frame);
    Ok(())
}
