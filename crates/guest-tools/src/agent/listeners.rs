//! The TCP listeners of programs under the library.
//!
//! They stay the kernel's own. For each incoming lane the agent connects to one from the marker's address, and the
//! library trades that connection for the lane as it accepts it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::mpsc::Sender;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use socket2::{Protocol, Socket};

struct KnownListener {
    address: IpAddr,
    inode: u64,
    /// It has the listener until every program has closed that, and does not keep it open.
    watch: OwnedFd,
    is_proven: bool,
}

impl KnownListener {
    fn is_open(&self) -> bool {
        std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.watch.as_raw_fd()))
            .is_ok_and(|it| it.contains("tfd:"))
    }
}

#[derive(Default)]
pub struct ListenerRegistry {
    by_port: HashMap<u16, Vec<KnownListener>>,
    /// At so many ports, all closed listeners are forgotten.
    next_sweep: usize,
    /// Who waits for the claim of a marker, by its port and its listener. It is sent the claimant's socket.
    pub markers: HashMap<(u16, SocketAddr), Sender<OwnedFd>>,
}

impl ListenerRegistry {
    /// Without `is_proven`, it is only forgotten.
    pub fn update(&mut self, listener: &Socket, is_proven: Option<bool>) -> io::Result<()> {
        let at = listener.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        let inode = rustix::fs::fstat(listener)?.st_ino;
        if self.by_port.len() >= self.next_sweep {
            self.by_port.retain(|_, listeners| listeners.iter().any(KnownListener::is_open));
            self.next_sweep = 2 * self.by_port.len() + 16;
        }
        let known = self.by_port.entry(at.port()).or_default();
        known.retain(|other| other.inode != inode && other.is_open());
        let takes_ipv4 = at.is_ipv4() || !listener.only_v6()?;
        let is_tcp = listener.is_listener()? && listener.protocol()? == Some(Protocol::TCP);
        if let Some(is_proven) = is_proven.filter(|_| takes_ipv4 && is_tcp) {
            let watch = epoll::create(CreateFlags::CLOEXEC)?;
            epoll::add(&watch, listener, EventData::new_u64(0), EventFlags::empty())?;
            known.push(KnownListener { address: at.ip().to_canonical(), inode, watch, is_proven });
        }
        Ok(())
    }

    /// `None`: no such listener is open. Otherwise says whether its program is known to claim its markers.
    pub fn find(&self, address: Ipv4Addr, port: u16) -> Option<bool> {
        let listens_there =
            |it: &&KnownListener| (it.address.is_unspecified() || it.address == address) && it.is_open();
        self.by_port.get(&port)?.iter().filter(listens_there).map(|it| it.is_proven).max()
    }

    /// For a port at which a marker was not claimed. The library tells of a listener again when it first accepts.
    pub fn doubt(&mut self, port: u16) {
        if let Some(known) = self.by_port.get_mut(&port) {
            known.retain_mut(|listener| std::mem::take(&mut listener.is_proven));
        }
    }

    pub fn prove(&mut self, port: u16) {
        self.by_port.get_mut(&port).into_iter().flatten().for_each(|listener| listener.is_proven = true);
    }
}
