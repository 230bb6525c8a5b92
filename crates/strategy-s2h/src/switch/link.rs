//! One session with a setter, on its port's thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::Value;
use vuswitch_core::{DropReason, Fault, Interrupts, PortQueues, Presence, Priority};
use vuswitch_port_runtime::{FdExporter, InheritedFds, Link, Progress};
use vuswitch_vhost_port::FeatureOffer;

use super::child::ChildSlot;
use super::remote::{ANSWER_TIMEOUT, RemoteSetter};
use super::saved::SavedLink;
use super::tenancy::TenancyMember;
use crate::channel::{Channel, RingId};
use crate::protocol::{DescriptorPolicy, ProtocolError, ProtocolReader, ToSetter, ToSwitch, plain, send, warning};
use crate::queues::{ChannelSide, RingSink, RingSource};
use crate::ring::Consumer;
use crate::urgency;

/// The channel's queue numbers, which make a pair as a guest's do.
const SINK: u16 = 0;
const SOURCE: u16 = 1;
/// A child may be slow to start on a busy host.
const CHILD_START_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct SetterLink {
    queues: PortQueues,
    reader: ProtocolReader,
    remote: Arc<RemoteSetter>,
    channel: Arc<Channel>,
    presence: Presence,
    has_last_report: bool,
    slot: Option<ChildSlot>,
}

impl SetterLink {
    pub fn open(
        socket: UnixStream,
        mut queues: PortQueues,
        offer: FeatureOffer,
        slot: Option<ChildSlot>,
    ) -> Result<Self, ProtocolError> {
        let mut reader = ProtocolReader::new(socket, DescriptorPolicy::Refuse);
        reader.greet(Some(Instant::now() + if slot.is_some() { CHILD_START_TIMEOUT } else { ANSWER_TIMEOUT }))?;
        let channel = Channel::create()?;
        let port = queues.port().clone();
        let settings = port.settings();
        let welcome = ToSetter::Welcome { offer: offer.into(), settings: (&settings).into() };
        send(reader.socket(), &welcome, &channel.descriptors())?;

        let member = join_tenancy(slot.as_ref(), &mut queues, &channel);
        let remote = Arc::new(RemoteSetter::new(reader.socket().clone(), member, port.local_report()));
        port.set_remote_half(Some(remote.clone()));
        // A change before the remote half was in place reached nobody.
        let latest = port.settings();
        remote.apply(&latest);
        if latest != settings {
            remote.ask(&ToSetter::Configure { settings: (&latest).into() });
        }
        Ok(Self { queues, reader, remote, channel, presence: Presence::Absent, has_last_report: false, slot })
    }

    pub fn resume(
        saved: SavedLink,
        inherited: &mut InheritedFds,
        mut queues: PortQueues,
        slot: Option<ChildSlot>,
    ) -> io::Result<Self> {
        let mut reader = ProtocolReader::new(inherited.claim(saved.socket)?.into(), DescriptorPolicy::Refuse);
        reader.0.bytes = saved.bytes;
        let channel = Channel::resume(inherited.claim_all(saved.channel)?, saved.last_ticket)?;
        let member = join_tenancy(slot.as_ref(), &mut queues, &channel);
        let remote = Arc::new(RemoteSetter::resume(reader.socket().clone(), member, &saved.counters));
        queues.port().set_remote_half(Some(remote.clone()));
        remote.apply(&queues.port().settings());
        queues.set_announced_mtu(saved.mtu);
        let mut link =
            Self { queues, reader, remote, channel, presence: Presence::Absent, has_last_report: false, slot };
        link.set_presence(match (saved.is_sending, saved.is_receiving) {
            (_, true) => Presence::Receiving,
            (true, false) => Presence::Sending,
            (false, false) => Presence::Absent,
        });
        Ok(link)
    }

    fn handle(&mut self, message: ToSwitch) -> Result<Progress, Fault> {
        match message {
            ToSwitch::Presence { presence } => self.set_presence(presence.into()),
            ToSwitch::Sync { mtu } => {
                self.queues.set_announced_mtu(mtu);
                self.drain();
                // A failure hangs up, as the next read shows.
                let _ = send(self.reader.socket(), &ToSetter::Synced, &[]);
            }
            ToSwitch::Report { report } => self.remote.record(&report),
            ToSwitch::Log { is_warning: true, text } => {
                let warning = warning(&text);
                self.queues.log().warn_of(warning.kind, format_args!("{warning}"));
            }
            ToSwitch::Log { is_warning: false, text } => self.queues.log().info(format_args!("{}", plain(&text))),
            ToSwitch::Closed { report, cause } => {
                self.remote.record(&report);
                self.has_last_report = true;
                return cause.map_or(Ok(Progress::Closed), |cause| Err(warning(&cause).into()));
            }
        }
        Ok(Progress::Open)
    }

    fn set_presence(&mut self, presence: Presence) {
        let before = std::mem::replace(&mut self.presence, presence);
        if before == Presence::Absent && presence != Presence::Absent {
            self.start_source();
        }
        match (before == Presence::Receiving, presence == Presence::Receiving) {
            (false, true) => {
                self.queues.start_sink(SINK, Box::new(RingSink::new(self.channel.clone(), RingId::ToSetter)))
            }
            (true, false) => self.queues.stop(SINK),
            _ => {}
        }
        if before != Presence::Absent && presence == Presence::Absent {
            self.stop_source();
        }
    }

    fn start_source(&mut self) {
        let source = RingSource::new(self.channel.clone(), RingId::ToSwitch, SwitchSide(self.remote.clone()));
        self.queues.start_source(SOURCE, Box::new(source));
    }

    /// Forwards what is in the ring, and counts what a rate limit or a fault kept there too long.
    fn stop_source(&mut self) {
        self.queues.flush(SOURCE);
        self.queues.stop(SOURCE);
        let mut rest = Consumer::new(self.channel.clone(), RingId::ToSwitch);
        let mut frames = 0;
        let _ = rest.consume(|_, _| {
            frames += 1;
            true
        });
        rest.release();
        self.remote.counters().abandoned.add(DropReason::NoDestination, frames);
    }

    fn drain(&mut self) {
        match self.presence {
            _ if self.channel.ring(RingId::ToSwitch).waiting() == 0 => {}
            // A front end may announce a guest whose rings do not run yet.
            Presence::Absent => {
                self.start_source();
                self.stop_source();
            }
            _ => self.queues.flush(SOURCE),
        }
    }

    /// Handles messages until `is_done`, the end of the session, or the timeout.
    fn listen_until(&mut self, is_done: impl Fn(&RemoteSetter) -> bool) -> Result<Progress, Fault> {
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        while !is_done(&self.remote) {
            match self.reader.receive(Some(deadline)) {
                Err(ProtocolError::Silent) => break,
                Err(error) => return Err(self.explain(error)),
                Ok(message) if matches!(message, ToSwitch::Closed { .. }) => return self.handle(message),
                Ok(message) => self.handle(message)?,
            };
        }
        Ok(Progress::Open)
    }

    fn explain(&self, error: ProtocolError) -> Fault {
        match (&self.slot, error) {
            (Some(slot), ProtocolError::HungUp) => {
                format!(
                    "its setter, process {}, died; a new one starts when the front end reconnects",
                    slot.process.child.pid()
                )
            }
            (None, ProtocolError::HungUp) => "its setter hung up".to_owned(),
            (_, error) => format!("its setter failed: {error}"),
        }
        .into()
    }
}

fn join_tenancy(
    slot: Option<&ChildSlot>,
    queues: &mut PortQueues,
    channel: &Arc<Channel>,
) -> Option<Arc<TenancyMember>> {
    let member = TenancyMember::join(slot?.process.tenancy.clone()?, queues.port().id(), slot?.number, channel);
    queues.set_route_cache(member.clone());
    Some(member)
}

impl AsFd for SetterLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.socket().as_fd()
    }
}

impl Link for SetterLink {
    fn advance(&mut self) -> Result<Progress, Fault> {
        let message = self.reader.try_receive().map_err(|error| self.explain(error))?;
        message.map_or(Ok(Progress::Open), |message| self.handle(message))
    }

    fn save(&self, exporter: &mut FdExporter) -> io::Result<Value> {
        Ok(serde_json::to_value(SavedLink {
            socket: exporter.keep(self.reader.socket()),
            bytes: self.reader.0.bytes.clone(),
            channel: self.channel.descriptors().map(|fd| exporter.keep(fd)),
            last_ticket: self.channel.last_ticket(),
            is_sending: self.presence != Presence::Absent,
            is_receiving: self.presence == Presence::Receiving,
            mtu: self.queues.announced_mtu(),
            counters: self.remote.save(),
            slot: self.slot.as_ref().map(|slot| slot.save(exporter)),
        })?)
    }

    fn confirm(&mut self) -> Result<Progress, Fault> {
        self.remote.ask(&ToSetter::Query);
        self.listen_until(|remote| {
            let counters = remote.counters();
            counters.is_answered() && !counters.is_leaving
        })
    }
}

impl Drop for SetterLink {
    fn drop(&mut self) {
        if !self.has_last_report {
            let _ = send(self.reader.socket(), &ToSetter::Bye, &[]);
            let _ = self.listen_until(|_| false);
        }
        self.set_presence(Presence::Absent);
        if let Some(member) = &self.remote.member {
            member.leave();
        }
        let port = self.queues.port();
        self.remote.close(&port.local_report(), &self.channel);
        port.set_remote_half(None);
    }
}

struct SwitchSide(Arc<RemoteSetter>);

impl ChannelSide for SwitchSide {
    fn share_core(&self, channel: &Channel, interrupts: &mut Interrupts) {
        interrupts.core_sharing.class = Some(Priority::High);
        if self.0.is_high_priority.load(Relaxed) {
            urgency::mark_busy();
        }
        urgency::publish(channel);
    }

    fn before_poll(&mut self) {
        if let Some(member) = &self.0.member {
            member.note_epoch();
        }
    }
}
