//! Requests to the agent. Each has a connection of its own, so the program has no descriptor that it does not know of.

use std::os::fd::{BorrowedFd, OwnedFd};

use vuswitch_guest_abi::local::{AgentReply, ProgramRequest};

use crate::local_socket::LocalSocket;
use crate::next::keeping_errno;

/// `None`: no agent answers.
pub fn ask(request: &ProgramRequest, descriptor: Option<BorrowedFd<'_>>) -> Option<(AgentReply, Vec<OwnedFd>)> {
    keeping_errno(|| {
        let agent = LocalSocket::to_agent().ok()?;
        agent.send(request, descriptor.as_slice()).ok()?;
        agent.receive().ok()
    })
}

/// Tells `vuswitch-guest status` why something takes that path.
pub fn note(what: String, path: &str, reason: &str) {
    ask(&ProgramRequest::Note { what, path: path.to_owned(), reason: reason.to_owned() }, None);
}
