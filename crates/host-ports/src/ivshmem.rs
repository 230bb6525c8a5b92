//! A server for QEMU's `ivshmem-doorbell`: one sealed memory file, and an eventfd for each member.
//!
//! Each message is a little-endian number with at most one descriptor. No byte of the memory passes the switch.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vuswitch_core::{Fault, PortHandle, PortQueues, eventfd};
use vuswitch_port_runtime::{
    FdExporter, HostDevice, InheritedFds, Link, OpenError, Progress, SavedFd, SavedSocket, SocketFile,
    check_descriptor_reserve, send_message,
};

const PROTOCOL_VERSION: i64 = 0;
const MEMORY: i64 = -1;
/// `vuswitch-guest pipe` divides the memory among so many.
const MOST_MEMBERS: u64 = 16;
const LISTENER: u64 = MOST_MEMBERS;

pub struct IvshmemServer {
    pub path: PathBuf,
    pub group: Option<u32>,
    pub size: u64,
}

/// Later versions must read this form.
#[derive(Serialize, Deserialize)]
struct SavedIvshmem {
    socket: SavedSocket,
    memory: Option<SavedFd>,
    members: Vec<(u64, [SavedFd; 2])>,
}

struct IvshmemMember {
    socket: OwnedFd,
    doorbell: OwnedFd,
}

struct IvshmemLink {
    queues: PortQueues,
    socket: (UnixListener, SocketFile),
    size: u64,
    /// It lasts only while anybody has it, so that the next guests find nothing of the last.
    memory: Option<OwnedFd>,
    members: BTreeMap<u64, IvshmemMember>,
    epoll: OwnedFd,
}

impl IvshmemServer {
    fn link(&self, port: &PortHandle, socket: (UnixListener, SocketFile)) -> io::Result<IvshmemLink> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &socket.0, EventData::new_u64(LISTENER), EventFlags::IN)?;
        let mut queues = port.connect();
        queues.declare_up(true);
        Ok(IvshmemLink { queues, socket, size: self.size, memory: None, members: BTreeMap::new(), epoll })
    }
}

impl HostDevice for IvshmemServer {
    fn open(&mut self, port: &PortHandle) -> Result<Box<dyn Link>, OpenError> {
        let socket =
            SocketFile::listen(&self.path, self.group).map_err(|error| OpenError::Refused(error.to_string()))?;
        Ok(Box::new(self.link(port, socket)?))
    }

    fn resume(
        &mut self,
        saved: Value,
        inherited: &mut InheritedFds,
        port: &PortHandle,
    ) -> Result<Box<dyn Link>, OpenError> {
        let saved: SavedIvshmem = serde_json::from_value(saved).map_err(io::Error::from)?;
        let mut link = self.link(port, SocketFile::resume(saved.socket, inherited)?)?;
        link.memory = saved.memory.map(|memory| inherited.claim(memory)).transpose()?;
        for (id, [socket, doorbell]) in saved.members {
            link.insert(id, IvshmemMember { socket: inherited.claim(socket)?, doorbell: inherited.claim(doorbell)? })?;
        }
        Ok(Box::new(link))
    }
}

impl IvshmemMember {
    fn tell(&self, number: i64, descriptor: Option<&OwnedFd>) -> io::Result<()> {
        Ok(send_message(&self.socket, [&number.to_le_bytes(), &[]], descriptor.map(AsFd::as_fd).as_slice())?)
    }
}

/// No member can take pages from the others by shrinking it.
fn sealed_memory(size: u64) -> io::Result<OwnedFd> {
    let memory = memfd_create("vuswitch-shared", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&memory, size)?;
    fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memory)
}

impl IvshmemLink {
    fn insert(&mut self, id: u64, member: IvshmemMember) -> io::Result<()> {
        epoll::add(&self.epoll, &member.socket, EventData::new_u64(id), EventFlags::IN)?;
        self.members.insert(id, member);
        Ok(())
    }

    fn admit(&mut self) -> Result<(), Fault> {
        let socket = self.socket.0.accept()?.0.into();
        check_descriptor_reserve()?;
        let id = (0..MOST_MEMBERS).find(|id| !self.members.contains_key(id));
        let id = id.ok_or_else(|| format!("it has {MOST_MEMBERS} members already; add another shared: port"))?;
        let new = IvshmemMember { socket, doorbell: eventfd::create()? };
        if self.members.is_empty() {
            self.memory = Some(sealed_memory(self.size)?);
        }
        new.tell(PROTOCOL_VERSION, None)?;
        new.tell(id as i64, None)?;
        new.tell(MEMORY, self.memory.as_ref())?;
        for (&other, member) in self.members.iter().chain([(&id, &new)]) {
            new.tell(other as i64, Some(&member.doorbell))?;
        }
        // One that reads none of this misses only doorbells.
        self.members.values().for_each(|member| drop(member.tell(id as i64, Some(&new.doorbell))));
        self.queues.log().info(format_args!("member {id} has joined"));
        self.queues.port().counter("shared_joins", &[]).add(1);
        Ok(self.insert(id, new)?)
    }

    fn remove(&mut self, id: u64) {
        let Some(gone) = self.members.remove(&id) else { return };
        let _ = epoll::delete(&self.epoll, &gone.socket);
        self.members.values().for_each(|member| drop(member.tell(id as i64, None)));
        self.memory.take_if(|_| self.members.is_empty());
        self.queues.log().info(format_args!("member {id} has left"));
    }
}

impl AsFd for IvshmemLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Link for IvshmemLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        let mut events = [MaybeUninit::uninit(); MOST_MEMBERS as usize + 1];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) else {
            return Ok(Progress::Open);
        };
        // A member never speaks, so its event is its end. Those come first, to free their numbers.
        events.iter().for_each(|event| self.remove(event.data.u64()));
        if events.iter().any(|event| event.data.u64() == LISTENER)
            && let Err(cause) = self.admit()
        {
            self.queues.log().alert(format_args!("refused a member: {cause}"));
        }
        Ok(Progress::Open)
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        let members = self.members.iter().map(|(&id, it)| (id, [&it.socket, &it.doorbell].map(|fd| exporter.keep(fd))));
        let members = members.collect();
        let memory = self.memory.as_ref().map(|memory| exporter.keep(memory));
        Ok(serde_json::to_value(SavedIvshmem {
            socket: self.socket.1.save(&self.socket.0, exporter),
            memory,
            members,
        })?)
    }
}
