//! What a setter tells the switch about one guest. It outlives sessions, and brings each up to date.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use vuswitch_core::Presence;
use vuswitch_port_runtime::lock;

use crate::protocol::{ToSwitch, plain, send};

/// How long a front end waits for a switch that does not answer.
const SYNC_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct ControlLink {
    state: Mutex<ControlState>,
    has_answer: Condvar,
}

#[derive(Default)]
struct ControlState {
    socket: Option<Arc<UnixStream>>,
    presence: Option<Presence>,
    mtu: Option<u16>,
    unanswered: u32,
    is_slow: bool,
}

impl ControlState {
    /// A failure hangs up, which ends the session.
    fn send_message(&self, message: &ToSwitch) -> bool {
        self.socket.as_ref().is_some_and(|socket| send(socket, message, &[]).is_ok())
    }

    fn ask_for_sync(&mut self) {
        self.unanswered += u32::from(self.send_message(&ToSwitch::Sync { mtu: self.mtu }));
    }
}

impl ControlLink {
    pub fn connect(&self, socket: Option<Arc<UnixStream>>) {
        let mut state = lock(&self.state);
        state.socket = socket;
        state.unanswered = 0;
        state.is_slow = false;
        state.ask_for_sync();
        state.send_message(&ToSwitch::Presence { presence: state.presence.unwrap_or(Presence::Absent).into() });
        self.has_answer.notify_all();
    }

    pub fn hang_up(&self) {
        if let Some(socket) = &lock(&self.state).socket {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn send_message(&self, message: &ToSwitch) {
        lock(&self.state).send_message(message);
    }

    pub fn log(&self, is_warning: bool, text: &str) {
        if is_warning {
            tracing::warn!("{text}")
        } else {
            tracing::info!("{text}")
        }
        self.send_message(&ToSwitch::Log { is_warning, text: plain(text) });
    }

    pub fn set_presence(&self, presence: Presence) {
        let mut state = lock(&self.state);
        if state.presence.replace(presence) != Some(presence) {
            state.send_message(&ToSwitch::Presence { presence: presence.into() });
        }
    }

    /// Returns once the switch has acted on all that it was told, and has forwarded the guest's frames.
    pub fn sync(&self, mtu: Option<u16>) {
        let mut state = lock(&self.state);
        let has_new_mtu = std::mem::replace(&mut state.mtu, mtu) != mtu;
        if has_new_mtu || !state.is_slow {
            state.ask_for_sync();
        }
        let is_open = |state: &mut ControlState| state.unanswered > 0 && !state.is_slow;
        if let Ok((mut state, wait)) = self.has_answer.wait_timeout_while(state, SYNC_TIMEOUT, is_open) {
            state.is_slow |= wait.timed_out();
        }
    }

    pub fn synced(&self) {
        let mut state = lock(&self.state);
        state.unanswered = state.unanswered.saturating_sub(1);
        state.is_slow &= state.unanswered > 0;
        self.has_answer.notify_all();
    }
}
