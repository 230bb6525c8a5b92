//! A station's time with one switch.

use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use vuswitch_core::{PortConfig, PortQueues, PortSettings};

use super::gate::{Gatekeeper, Uplink};
use super::station::Station;
use super::wire::Peer;
use crate::channel::{Channel, Way};
use crate::lock;
use crate::protocol::{Descriptors, Inbox, ProtocolError, Report, Settings, ToSetter, ToSwitch};
use crate::queues::RingSource;

const SINK: u16 = 0;
const SOURCE: u16 = 1;

pub(super) struct Session<'s> {
    station: &'s Station,
    inbox: Inbox,
    channel: Arc<Channel>,
    queues: PortQueues,
    _turn: MutexGuard<'s, ()>,
}

/// Whether a station's guest ends with its session, and the other way round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tie {
    Bound,
    Free,
}

impl<'s> Session<'s> {
    /// Takes the place of any session that the station has.
    pub fn open(station: &'s Station, socket: UnixStream) -> Result<Self, ProtocolError> {
        let mut inbox = Inbox::new(socket, Descriptors::Keep);
        inbox.greet(None)?;
        let ToSetter::Welcome { offer, settings } = inbox.receive(None)? else {
            return Err(ProtocolError::Garbled("the session does not start with a welcome".to_owned()));
        };
        let channel = Channel::open(inbox.take_descriptors())?;
        let gate = &station.gate;
        gate.line.hang_up();
        let turn = lock(&station.turn);
        *lock(&station.offer) = offer.into();

        station.count_afresh();
        channel.counters().are_kept.store(1, Relaxed);
        let mut session = Self { station, inbox, channel, queues: station.uplink.connect(), _turn: turn };
        session.configure(settings)?;
        gate.set_channel(Some(&session.channel));
        gate.line.connect(Some(session.inbox.socket().clone()));
        let uplink = Uplink { gate: gate.clone(), bell: session.channel.room_bell(Way::Up).clone() };
        session.queues.start_sink(SINK, Box::new(uplink));
        gate.set_open(true);
        let source = RingSource::new(session.channel.clone(), Way::Down, Gatekeeper(gate.clone()));
        session.queues.start_source(SOURCE, Box::new(source));
        Ok(session)
    }

    /// Answers the switch until it leaves. `Ok`: it said goodbye.
    pub fn run(mut self, tie: Tie) -> Result<(), ProtocolError> {
        let line = &self.station.gate.line;
        loop {
            match self.inbox.receive(None)? {
                ToSetter::Welcome { .. } => return Err(ProtocolError::Garbled("a second welcome".to_owned())),
                ToSetter::Configure { settings } => {
                    self.configure(settings)?;
                    line.tell(&ToSwitch::Report { report: self.report(tie) });
                }
                ToSetter::Query => line.tell(&ToSwitch::Report { report: self.report(tie) }),
                ToSetter::Synced => {
                    // Frames for a guest that has stopped are dropped now, and not given to its successor.
                    self.drain();
                    line.synced();
                }
                // The guest's thread answers, once the switch has its last frames.
                ToSetter::Bye if tie == Tie::Bound => self.station.dismiss(),
                ToSetter::Bye => {
                    self.station.gate.set_open(false);
                    line.tell(&ToSwitch::Closed { report: self.report(tie), cause: None });
                    return Ok(());
                }
            }
        }
    }

    fn configure(&self, settings: Settings) -> Result<(), ProtocolError> {
        let Station { number, guest, uplink, board, .. } = self.station;
        let priority = settings.priority.into();
        board.set_peer(*number, Some(Peer { port: guest.id(), channel: self.channel.clone(), priority }));
        let changes = [(uplink, PortSettings { priority, ..uplink.settings() }), (guest, settings.into())];
        let changes = changes.map(|(port, settings)| (port.clone(), PortConfig { settings, ..PortConfig::default() }));
        self.station.switch.configure(changes.into()).map_err(std::io::Error::other)?;
        Ok(())
    }

    fn drain(&mut self) {
        if self.channel.ring(Way::Down).waiting() > 0 {
            self.queues.flush(SOURCE);
        }
    }

    fn report(&mut self, tie: Tie) -> Report {
        self.drain();
        Report { is_leaving: tie == Tie::Bound && self.station.is_leaving(), ..self.station.report() }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        let Station { gate, board, number, .. } = self.station;
        gate.set_open(false);
        gate.line.hang_up();
        gate.line.connect(None);
        // The worker has ended its batch once it lets go of the source.
        self.queues.stop(SOURCE);
        self.queues.stop(SINK);
        gate.set_channel(None);
        board.set_peer(*number, None);
    }
}
