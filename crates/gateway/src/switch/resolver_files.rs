//! Reads the host's name servers and its `/etc/hosts`.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::MetadataExt;

use resolv_conf::ScopedIp;

use crate::protocol::ResolverFiles;

const HOSTS: &str = "/etc/hosts";
const DNS_PORT: u16 = 53;
const MOST_SERVERS: usize = 6;

#[derive(Default)]
pub struct ResolverReader {
    /// What tells the last `/etc/hosts` from another. One that blocks advertisements has megabytes.
    hosts_version: Option<[i64; 4]>,
}

impl ResolverReader {
    /// As for the C library, a file that cannot be read is empty.
    pub fn read(&mut self) -> ResolverFiles {
        let version = fs::metadata(HOSTS).map(|it| [it.ino() as i64, it.size() as i64, it.ctime(), it.ctime_nsec()]);
        let version = Some(version.unwrap_or_default());
        let has_changed = std::mem::replace(&mut self.hosts_version, version) != version;
        ResolverFiles {
            servers: servers(&fs::read("/etc/resolv.conf").unwrap_or_default()),
            hosts: has_changed.then(|| hosts(&String::from_utf8_lossy(&fs::read(HOSTS).unwrap_or_default()))),
        }
    }
}

fn servers(text: &[u8]) -> Vec<SocketAddr> {
    let server = |address: ScopedIp| match address {
        ScopedIp::V6(address, Some(scope)) => {
            let interface = scope.parse().or_else(|_| nix::net::if_::if_nametoindex(&*scope)).unwrap_or(0);
            SocketAddrV6::new(address, DNS_PORT, 0, interface).into()
        }
        address => SocketAddr::new(IpAddr::from(address).to_canonical(), DNS_PORT),
    };
    let listed = resolv_conf::Config::parse_with_errors(text).0.nameservers;
    if listed.is_empty() {
        return vec![(Ipv4Addr::LOCALHOST, DNS_PORT).into()];
    }
    listed.into_iter().take(MOST_SERVERS).map(server).collect()
}

fn hosts(text: &str) -> BTreeMap<String, Vec<IpAddr>> {
    let mut hosts: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for line in text.lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(address) = words.next().and_then(|word| word.parse().ok()) else { continue };
        for name in words {
            hosts.entry(name.trim_end_matches('.').to_ascii_lowercase()).or_default().push(address);
        }
    }
    hosts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_mean_nothing_cost_no_others() {
        let found = servers(b"# x\r\nnonsense\r\nnameserver 192.0.2.1\r\noptions novel\nnameserver fe80::1%1\n");
        assert_eq!(found, ["192.0.2.1:53".parse().unwrap(), "[fe80::1%1]:53".parse().unwrap()]);
        assert_eq!(servers(b""), ["127.0.0.1:53".parse().unwrap()]);
        let found = hosts("x y\r\n192.0.2.1\tA a.org. # b\r\n::2 a\n");
        assert_eq!(found.keys().collect::<Vec<_>>(), ["a", "a.org"]);
        assert_eq!(found["a"].len(), 2);
    }
}
