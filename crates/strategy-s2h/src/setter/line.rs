//! What a setter tells the switch about one guest. It outlives sessions, and brings each up to date.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use vuswitch_core::Presence;

use crate::lock;
use crate::protocol::{ToSwitch, plain, send};

/// How long a front end waits for a switch that does not answer.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Line {
    state: Mutex<State>,
    has_answer: Condvar,
}

#[derive(Default)]
struct State {
    socket: Option<Arc<UnixStream>>,
    presence: Option<Presence>,
    mtu: Option<u16>,
    unanswered: u32,
    is_slow: bool,
}

impl State {
    /// A failure hangs up, which ends the session.
    fn tell(&self, message: &ToSwitch) -> bool {
        self.socket.as_ref().is_some_and(|socket| send(socket, message, &[]).is_ok())
    }

    fn ask_for_sync(&mut self) {
        self.unanswered += u32::from(self.tell(&ToSwitch::Sync { mtu: self.mtu }));
    }
}

impl Line {
    pub fn connect(&self, socket: Option<Arc<UnixStream>>) {
        let mut state = lock(&self.state);
        (state.socket, state.unanswered, state.is_slow) = (socket, 0, false);
        state.ask_for_sync();
        state.tell(&ToSwitch::Presence { presence: state.presence.unwrap_or(Presence::Absent).into() });
        self.has_answer.notify_all();
    }

    pub fn hang_up(&self) {
        lock(&self.state).socket.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    pub fn tell(&self, message: &ToSwitch) {
        lock(&self.state).tell(message);
    }

    pub fn log(&self, is_warning: bool, text: &str) {
        if is_warning {
            tracing::warn!("{text}")
        } else {
            tracing::info!("{text}")
        }
        self.tell(&ToSwitch::Log { is_warning, text: plain(text) });
    }

    pub fn set_presence(&self, presence: Presence) {
        let mut state = lock(&self.state);
        if state.presence.replace(presence) != Some(presence) {
            state.tell(&ToSwitch::Presence { presence: presence.into() });
        }
    }

    /// Returns once the switch has acted on all that it was told, and has forwarded the guest's frames.
    pub fn sync(&self, mtu: Option<u16>) {
        let mut state = lock(&self.state);
        let has_new_mtu = std::mem::replace(&mut state.mtu, mtu) != mtu;
        if has_new_mtu || !state.is_slow {
            state.ask_for_sync();
        }
        let is_open = |state: &mut State| state.unanswered > 0 && !state.is_slow;
        if let Ok((mut state, wait)) = self.has_answer.wait_timeout_while(state, PATIENCE, is_open) {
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
