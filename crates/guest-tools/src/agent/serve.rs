//! The agent's start, its loop of sessions, and its requests.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::io::{DupFlags, dup3};
use rustix::net::{SocketFlags, accept_with, bind, listen};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use vuswitch_guest_abi::agent::{FromAgent, ToAgent};
use vuswitch_guest_abi::lane::{GUEST_AREA, LANE_LEN};
use vuswitch_guest_abi::local::{AgentReply, PLAIN_REASON_LEN, ProgramRequest};

use super::keeper;
use super::lanes::describe;
use super::session::{GuestSession, LiveLane, OwnedRow, lock, privileged_vsock};
use super::state::{AgentClient, AgentState};
use crate::local_socket::{AGENT_PATIENCE, LocalSocket};

const RETRY_TIME: Duration = Duration::from_secs(1);
const MOST_THREADS: usize = 2048;
/// The switch's quotas are no lower.
const MOST_LANES: usize = 4096;
const DRIVER: &str = "/sys/bus/virtio/drivers/vmw_vsock_virtio_transport";

pub fn run(rdma_users: &[String]) -> Result<()> {
    ensure!(geteuid().is_root(), "the agent pins memory and reads its page numbers; run it as root");
    let user = |name: &String| {
        let by_name = nix::unistd::User::from_name(name).ok().flatten().map(|user| user.uid.as_raw());
        by_name.or(name.parse().ok()).with_context(|| format!("there is no user {name:?}; use a name or a number"))
    };
    let system = rustix::system::sysinfo();
    let agent = Arc::new(AgentState {
        session: Mutex::new(Err("the agent is starting".to_owned())),
        listeners: Mutex::default(),
        notes: Mutex::default(),
        spare: Mutex::default(),
        most_lanes: MOST_LANES.min(system.totalram as usize * system.mem_unit as usize / 8 / LANE_LEN),
        rdma_users: rdma_users.iter().map(user).collect::<Result<_>>()?,
    });
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    // Its death would end every lane. Some containers forbid this.
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");

    let (listener, address) = LocalSocket::unconnected()?;
    bind(&listener, &address).context("another agent runs already, or a program has taken its socket's name")?;
    listen(&listener, 1024)?;
    let listener = &*Box::leak(Box::new(listener));
    let placeholder = OwnedFd::from(fs::File::open("/dev/null")?);
    let mut switch = placeholder.try_clone()?;
    keeper::start(listener.as_raw_fd(), switch.as_raw_fd())?;
    let server = agent.clone();
    thread::spawn(move || accept_programs(&server, listener));
    loop {
        let error = keep_session(&agent, &mut switch);
        let cause = match error.kind() {
            ErrorKind::TimedOut => "the switch does not answer; see that it runs".to_owned(),
            ErrorKind::ConnectionReset => {
                "the switch refuses; give this guest's vsock port lanes=on or rdma=on".to_owned()
            }
            _ if error.raw_os_error().is_some() => {
                format!("there is no vsock to the switch ({error}); give the guest the device")
            }
            _ => error.to_string(),
        };
        let former = std::mem::replace(&mut *lock(&agent.session), Err(cause.clone()));
        if former.as_ref().err() != Some(&cause) {
            eprintln!("vuswitch-guest: {cause}");
        }
        let is_dead = error.kind() == ErrorKind::TimedOut;
        while is_dead && let Err(error) = restart_device() {
            eprintln!("vuswitch-guest: cannot restart the vsock device: {error}");
            thread::sleep(10 * RETRY_TIME);
        }
        // Linux ends a device's sockets a moment before it stops the device.
        thread::sleep(RETRY_TIME);
        former.iter().for_each(|session| session.end());
        dup3(&placeholder, &mut switch, DupFlags::CLOEXEC)?;
    }
}

/// `switch` is where the keeper looks for the connection.
fn keep_session(agent: &Arc<AgentState>, switch: &mut OwnedFd) -> io::Error {
    let mut open = || {
        let socket = privileged_vsock()?;
        dup3(&socket, switch, DupFlags::CLOEXEC)?;
        GuestSession::open(socket)
    };
    let (session, mut reader) = match open() {
        Ok(opened) => opened,
        Err(error) => return error,
    };
    eprintln!("vuswitch-guest: connected to the switch as {}", session.abilities.address);
    *lock(&agent.session) = Ok(session.clone());
    session.listen(&mut reader, |call| {
        let ToAgent::Incoming { offer, from, port } = call else { return };
        let own = session.clone();
        if !spawn(agent, move |agent| agent.answer(&own, offer, from, port)) {
            session.tell(&[FromAgent::Refuse { offer }]);
        }
    })
}

/// After a crash of the switch, QEMU starts the device anew only when its driver does. That also ends every vsock.
fn restart_device() -> io::Result<()> {
    for entry in fs::read_dir("/sys/bus/virtio/devices")?.flatten() {
        if fs::read_to_string(entry.path().join("device"))?.trim() == "0x0013" {
            let name = entry.file_name();
            if entry.path().join("driver").exists() {
                fs::write(format!("{DRIVER}/unbind"), name.as_encoded_bytes())?;
            }
            fs::write(format!("{DRIVER}/bind"), name.as_encoded_bytes())?;
        }
    }
    Ok(())
}

/// `false`: there are too many threads.
fn spawn(agent: &Arc<AgentState>, work: impl FnOnce(&AgentState) + Send + 'static) -> bool {
    let agent = agent.clone();
    Arc::strong_count(&agent) < MOST_THREADS
        && thread::Builder::new().stack_size(256 << 10).spawn(move || work(&agent)).is_ok()
}

fn accept_programs(agent: &Arc<AgentState>, listener: &OwnedFd) {
    loop {
        let Ok(socket) = accept_with(listener, SocketFlags::CLOEXEC) else {
            thread::sleep(RETRY_TIME / 10);
            continue;
        };
        spawn(agent, move |agent| {
            let Ok(client) = AgentClient::of(LocalSocket(socket)) else { return };
            if let Err(error) = serve(agent, &client) {
                // It may have gone.
                let _ = client.socket.send(&AgentReply::Declined { reason: format!("{error:#}") }, &[]);
            }
        });
    }
}

fn serve(agent: &AgentState, client: &AgentClient) -> Result<()> {
    client.socket.set_patience(Some(AGENT_PATIENCE))?;
    let (request, mut descriptors) = client.socket.receive()?;
    let mut descriptor = || descriptors.pop().context("the request lacks its descriptor");
    let note = |what: &str, path, error: &anyhow::Error| agent.note(client.row(what, path, &format!("{error:#}")));
    match request {
        ProgramRequest::Connect { protocol, to } => {
            return agent
                .connect(client, protocol, to)
                .inspect_err(|it| note(&describe(protocol, "to", to), "nic", it));
        }
        ProgramRequest::Claim => return agent.claim(client, &descriptor()?.into()),
        ProgramRequest::Adopt => return agent.adopt(client, &descriptor()?.into()),
        ProgramRequest::OpenEngine => {
            return agent.serve_verbs(client, descriptor()?).inspect_err(|it| note("rdma", "rxe", it));
        }
        ProgramRequest::Status => return report(agent, client),
        ProgramRequest::Listen { is_proven } => {
            lock(&agent.listeners).update(&descriptor()?.into(), Some(is_proven))?
        }
        ProgramRequest::Withdraw => lock(&agent.listeners).update(&descriptor()?.into(), None)?,
        ProgramRequest::Note { what, path, reason } => agent.note(client.row(&what, &path, &reason)),
        ProgramRequest::Verbs(_) => bail!("no engine is open"),
    }
    Ok(client.socket.send(&AgentReply::Done, &[])?)
}

/// Root sees every user's rows.
fn report(agent: &AgentState, client: &AgentClient) -> Result<()> {
    let session = agent.session();
    client.socket.send(&AgentReply::Status(session.as_ref().map(|it| it.abilities).map_err(Clone::clone)), &[])?;
    let mut rows: Vec<_> = lock(&agent.notes).iter().cloned().collect();
    if let Ok(session) = session {
        let tables = session.tables();
        let mut live: Vec<_> =
            tables.lanes.values().filter_map(lane_row).chain(tables.pairs.values().cloned()).collect();
        live.sort_by_key(|(_, row)| (row.pid, row.connection.clone()));
        rows.extend(live);
    }
    let mut visible = rows.into_iter().filter(|&(user, _)| client.uid == 0 || client.uid == user);
    Ok(visible.try_for_each(|(_, row)| client.socket.send(&AgentReply::Row(row), &[]))?)
}

fn lane_row(lane: &LiveLane) -> Option<OwnedRow> {
    let (user, mut row) = lane.row.clone()?;
    let mut reason = [0; PLAIN_REASON_LEN];
    lane.memory.file.read_exact_at(&mut reason, GUEST_AREA as u64).ok()?;
    if reason[0] != 0 {
        row.path = "vsock".into();
        row.reason = String::from_utf8_lossy(&reason).trim_end_matches('\0').to_owned();
    }
    Some((user, row))
}
