//! A port of the host that leads to a guest.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU16;
use std::str::FromStr;

/// The first address that DHCP hands out.
const FIRST_GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const FORM: &str = "write a forward as [udp:][HOST_ADDRESS:]PORT:[GUEST_ADDRESS:]PORT, such as 2222:22 or \
                    0.0.0.0:8080:10.0.2.16:80, with ports from 1 to 65535";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortForward {
    is_udp: bool,
    host: SocketAddrV4,
    guest: SocketAddrV4,
}

impl PortForward {
    /// Whether the two would listen on the same port.
    pub fn collides_with(&self, other: &Self) -> bool {
        let ours = self.host.ip();
        let theirs = other.host.ip();
        let share_an_address = ours == theirs || ours.is_unspecified() || theirs.is_unspecified();
        (self.is_udp, self.host.port()) == (other.is_udp, other.host.port()) && share_an_address
    }

    pub(super) fn qemu_option(&self) -> String {
        format!(",hostfwd={}:{}-{}", if self.is_udp { "udp" } else { "tcp" }, self.host, self.guest)
    }
}

impl FromStr for PortForward {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut fields = text.split(':').map(str::trim).peekable();
        let protocol = fields.next_if(|field| ["tcp", "udp"].iter().any(|name| name.eq_ignore_ascii_case(field)));
        let mut end = |default: Ipv4Addr| {
            let address = fields.next_if(|field| field.contains('.')).map_or(Some(default), |it| it.parse().ok())?;
            Some(SocketAddrV4::new(address, fields.next()?.parse::<NonZeroU16>().ok()?.get()))
        };
        let host = end(Ipv4Addr::LOCALHOST).ok_or(FORM)?;
        let guest = end(FIRST_GUEST).ok_or(FORM)?;
        if fields.next().is_some() {
            return Err(FORM);
        }
        if !matches!(guest.ip().octets(), [10, 0, 2, 4..=254]) {
            return Err("a guest's address lies between 10.0.2.4 and 10.0.2.254; DHCP starts at 10.0.2.15");
        }
        Ok(Self { is_udp: protocol.is_some_and(|name| name.eq_ignore_ascii_case("udp")), host, guest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forward_listens_on_loopback_and_leads_to_the_first_guest_unless_it_says_otherwise() {
        let option = |text: &str| text.parse::<PortForward>().unwrap().qemu_option();
        assert_eq!(option("2222:22"), ",hostfwd=tcp:127.0.0.1:2222-10.0.2.15:22");
        assert_eq!(option("UDP:0.0.0.0:53:10.0.2.16:5353"), ",hostfwd=udp:0.0.0.0:53-10.0.2.16:5353");
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "22", "0:22", "1:65536", "1:2:3", "sctp:1:2", "1:10.0.3.15:2", "1:10.0.2.2:2", "1:2,smb=/"] {
            assert!(text.parse::<PortForward>().is_err(), "{text}");
        }
    }
}
