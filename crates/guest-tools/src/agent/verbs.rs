//! Passes one RDMA program's regions and queues on to the switch.
//!
//! The program's driver has pinned its regions. The agent holds the program's device context, so that they stay pinned
//! if it is killed. Nothing shows the agent what is pinned, so it must trust the program's user.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use vuswitch_guest_abi::PageRuns;
use vuswitch_guest_abi::agent::{FromAgent, RUNS_OF_A_LINE, ToAgent};
use vuswitch_guest_abi::local::{AgentReply, ProgramRequest};
use vuswitch_guest_abi::verbs::{EntryLayout, MOST_PINNED, VerbsRefusal, VerbsRequest};

use super::pins::{PinnedMemory, page_runs};
use super::session::GuestSession;
use super::state::{AgentClient, AgentState};

struct VerbsOwner<'a> {
    agent: &'a AgentState,
    client: &'a AgentClient,
    session: Arc<GuestSession>,
    number: u64,
    pagemap: File,
    /// By whether they are a pair's, and by their number.
    queues: HashMap<(bool, u32), PinnedMemory>,
    _context: OwnedFd,
}

impl AgentState {
    /// Serves a program until it hangs up.
    pub fn serve_verbs(&self, client: &AgentClient, context: OwnedFd) -> Result<()> {
        let session = self.session().map_err(anyhow::Error::msg)?;
        ensure!(session.abilities.has_rdma, "the guest's vsock port has no rdma=on");
        let is_trusted = client.uid == 0 || self.rdma_users.contains(&client.uid);
        ensure!(is_trusted, "only root, and users that the agent's --rdma-user names, may use the engine");
        let pagemap = File::open(format!("/proc/{}/pagemap", client.pid))?;
        let number = session.serial();
        let mut tables = session.tables();
        ensure!(!tables.is_over, "the switch has gone");
        tables.owners.insert(number, client.socket.0.try_clone()?);
        drop(tables);
        let mut owner =
            VerbsOwner { agent: self, client, session, number, pagemap, queues: HashMap::new(), _context: context };
        client.socket.set_patience(None)?;
        client.socket.send(&AgentReply::Abilities(owner.session.abilities), &[])?;
        while let Ok((ProgramRequest::Verbs(request), mut descriptors)) = client.socket.receive() {
            match owner.obey(request, descriptors.pop()) {
                Ok(memory) => client.socket.send(&AgentReply::Done, memory.map(|it| it.file.as_fd()).as_slice())?,
                Err(error) => client.socket.send(&AgentReply::Declined { reason: format!("{error:#}") }, &[])?,
            }
        }
        Ok(())
    }
}

impl VerbsOwner<'_> {
    fn ask(&self, request: VerbsRequest, pages: &PageRuns) -> Result<()> {
        let serial = self.session.serial();
        let mut messages: Vec<_> = pages.chunks(RUNS_OF_A_LINE).map(|runs| FromAgent::Pages(runs.to_vec())).collect();
        messages.push(FromAgent::Verbs { serial, owner: self.number, request });
        match self.session.ask(serial, &messages).recv() {
            Ok(ToAgent::Verbs { outcome, .. }) => outcome.map_err(|refusal| anyhow::Error::msg(refusal.describe())),
            _ => bail!("the switch has gone"),
        }
    }

    /// Returns the memory of a new queue.
    fn obey(&mut self, request: VerbsRequest, event: Option<OwnedFd>) -> Result<Option<&PinnedMemory>> {
        let (key, len) = match request {
            VerbsRequest::AddQueue { queue, entries } => {
                ((false, queue), EntryLayout::of_completions(entries).map(EntryLayout::end))
            }
            VerbsRequest::AddPair(terms) => ((true, terms.number), terms.shape.layouts().map(|[_, last]| last.end())),
            _ => return self.pass_on(request).map(|()| None),
        };
        ensure!(!self.queues.contains_key(&key), "it has such a queue already");
        let memory = PinnedMemory::new(len.context("its queues are too large")?).context("cannot pin a queue")?;
        self.ask(request, &memory.pages)?;
        self.session.tables().events.extend(event.map(|event| ((self.number, key.1), event)));
        Ok(Some(self.queues.entry(key).or_insert(memory)))
    }

    fn pass_on(&mut self, request: VerbsRequest) -> Result<()> {
        let pages = match request {
            VerbsRequest::AddRegion(terms) => {
                ensure!(terms.len < MOST_PINNED as u64 / 16 * 15, VerbsRefusal::OverQuota.describe());
                page_runs(&self.pagemap, terms.virtual_address, terms.len)?
            }
            _ => PageRuns::new(),
        };
        let outcome = self.ask(request, &pages);
        let mut tables = self.session.tables();
        match request {
            VerbsRequest::RemoveQueue { queue } => {
                self.queues.remove(&(false, queue));
                tables.events.remove(&(self.number, queue));
            }
            VerbsRequest::RemovePair { number } => {
                self.queues.remove(&(true, number));
                if let Some((user, mut row)) = tables.pairs.remove(&(self.number, number)) {
                    row.reason = "it has ended".into();
                    self.agent.note((user, row));
                }
            }
            VerbsRequest::Connect { number, peer, peer_number } => {
                let pair = format!("rdma pair {number} to {peer_number} of {peer}");
                match &outcome {
                    Ok(()) => {
                        drop(tables.pairs.insert(
                            (self.number, number),
                            self.client.row(&pair, "engine", "to a guest of the switch"),
                        ))
                    }
                    Err(error) => self.agent.note(self.client.row(&pair, "rxe", &error.to_string())),
                }
            }
            _ => {}
        }
        outcome
    }
}

impl Drop for VerbsOwner<'_> {
    fn drop(&mut self) {
        // Whatever the answer, the switch has then let go.
        let _ = self.ask(VerbsRequest::RemoveAll, &PageRuns::new());
        let mut tables = self.session.tables();
        tables.owners.remove(&self.number);
        tables.events.retain(|key, _| key.0 != self.number);
        tables.pairs.retain(|key, _| key.0 != self.number);
    }
}
