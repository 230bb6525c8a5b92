//! What the agent's threads share.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use vuswitch_guest_abi::local::StatusRow;

use super::listeners::ListenerRegistry;
use super::pins::PinnedMemory;
use super::session::{GuestSession, OwnedRow, lock};
use crate::local_socket::LocalSocket;

const MOST_NOTES: usize = 256;
const LONGEST_NOTE: usize = 300;

pub struct AgentState {
    /// Or why there is none.
    pub session: Mutex<Result<Arc<GuestSession>, String>>,
    pub listeners: Mutex<ListenerRegistry>,
    /// The latest things that the switch does not carry.
    pub notes: Mutex<VecDeque<OwnedRow>>,
    /// A lane that neither a program nor the switch has used.
    pub spare: Mutex<Option<Arc<PinnedMemory>>>,
    pub most_lanes: usize,
    pub rdma_users: Vec<u32>,
}

/// A program that has called.
pub struct AgentClient {
    pub socket: LocalSocket,
    pub pid: i32,
    pub uid: u32,
}

impl AgentClient {
    pub fn of(socket: LocalSocket) -> std::io::Result<Self> {
        let caller = rustix::net::sockopt::socket_peercred(&socket.0)?;
        Ok(Self { socket, pid: caller.pid.as_raw_pid(), uid: caller.uid.as_raw() })
    }

    pub fn row(&self, connection: &str, path: &str, reason: &str) -> OwnedRow {
        let program = std::fs::read_to_string(format!("/proc/{}/comm", self.pid)).unwrap_or_default();
        let [program, connection, path, reason] =
            [program.trim_end(), connection, path, reason].map(|text| text.chars().take(LONGEST_NOTE).collect());
        (self.uid, StatusRow { pid: self.pid, program, connection, path, reason })
    }
}

impl AgentState {
    pub fn session(&self) -> Result<Arc<GuestSession>, String> {
        lock(&self.session).clone()
    }

    /// It takes the place of an earlier note of the same.
    pub fn note(&self, row: OwnedRow) {
        let mut notes = lock(&self.notes);
        notes.retain(|(user, it)| (*user, &it.program, &it.connection) != (row.0, &row.1.program, &row.1.connection));
        if notes.len() == MOST_NOTES {
            notes.pop_front();
        }
        notes.push_back(row);
    }
}
