//! One connection between a setter's port and a switch.

use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use vuswitch_core::{PortConfig, PortQueues, PortSettings};
use vuswitch_port_runtime::lock;

use super::backpressure::{BackpressureHook, UplinkSink};
use super::port::SetterPort;
use super::shared::TenantPeer;
use crate::channel::{Channel, RingId};
use crate::protocol::{DescriptorPolicy, GuestReport, ProtocolError, ProtocolReader, Settings, ToSetter, ToSwitch};
use crate::queues::RingSource;

const SINK: u16 = 0;
const SOURCE: u16 = 1;

pub(super) struct SwitchSession<'s> {
    port: &'s SetterPort,
    reader: ProtocolReader,
    channel: Arc<Channel>,
    queues: PortQueues,
    _session_lock: MutexGuard<'s, ()>,
}

/// Whether a port's guest ends with its session, and the other way round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GuestLifetime {
    SameAsSession,
    Independent,
}

impl<'s> SwitchSession<'s> {
    /// Takes the place of any session that the port has.
    pub fn open(port: &'s SetterPort, socket: UnixStream) -> Result<Self, ProtocolError> {
        let mut reader = ProtocolReader::new(socket, DescriptorPolicy::Keep);
        reader.greet(None)?;
        let ToSetter::Welcome { offer, settings } = reader.receive(None)? else {
            return Err(ProtocolError::Garbled("the session does not start with a welcome".to_owned()));
        };
        let channel = Channel::open(reader.take_descriptors())?;
        let backpressure = &port.backpressure;
        backpressure.control.hang_up();
        let session_lock = lock(&port.session_lock);
        *lock(&port.offer) = offer.into();

        port.reset_counters();
        channel.counters().are_kept.store(1, Relaxed);
        let mut session = Self { port, reader, channel, queues: port.uplink.connect(), _session_lock: session_lock };
        session.configure(settings)?;
        backpressure.set_channel(Some(&session.channel));
        backpressure.control.connect(Some(session.reader.socket().clone()));
        let uplink = UplinkSink {
            backpressure: backpressure.clone(),
            room_eventfd: session.channel.room_eventfd(RingId::ToSwitch).clone(),
        };
        session.queues.start_sink(SINK, Box::new(uplink));
        backpressure.set_open(true);
        let source = RingSource::new(session.channel.clone(), RingId::ToSetter, BackpressureHook(backpressure.clone()));
        session.queues.start_source(SOURCE, Box::new(source));
        Ok(session)
    }

    /// Answers the switch until it leaves. `Ok`: it said goodbye.
    pub fn run(mut self, lifetime: GuestLifetime) -> Result<(), ProtocolError> {
        let control = &self.port.backpressure.control;
        loop {
            match self.reader.receive(None)? {
                ToSetter::Welcome { .. } => return Err(ProtocolError::Garbled("a second welcome".to_owned())),
                ToSetter::Configure { settings } => {
                    self.configure(settings)?;
                    control.send_message(&ToSwitch::Report { report: self.report(lifetime) });
                }
                ToSetter::Query => control.send_message(&ToSwitch::Report { report: self.report(lifetime) }),
                ToSetter::Synced => {
                    // Frames for a guest that has stopped are dropped now, and not given to its successor.
                    self.drain();
                    control.synced();
                }
                // The guest's thread answers, once the switch has its last frames.
                ToSetter::Bye if lifetime == GuestLifetime::SameAsSession => self.port.disconnect(),
                ToSetter::Bye => {
                    self.port.backpressure.set_open(false);
                    control.send_message(&ToSwitch::Closed { report: self.report(lifetime), cause: None });
                    return Ok(());
                }
            }
        }
    }

    fn configure(&self, settings: Settings) -> Result<(), ProtocolError> {
        let SetterPort { number, guest, uplink, setter, .. } = self.port;
        let priority = settings.priority.into();
        setter.shared.set_peer(*number, Some(TenantPeer { port: guest.id(), channel: self.channel.clone(), priority }));
        let changes = [(uplink, PortSettings { priority, ..uplink.settings() }), (guest, settings.into())];
        let changes = changes.map(|(port, settings)| (port.clone(), PortConfig { settings, ..PortConfig::default() }));
        setter.switch.configure(changes.into()).map_err(std::io::Error::other)?;
        Ok(())
    }

    fn drain(&mut self) {
        if self.channel.ring(RingId::ToSetter).waiting() > 0 {
            self.queues.flush(SOURCE);
        }
    }

    fn report(&mut self, lifetime: GuestLifetime) -> GuestReport {
        self.drain();
        GuestReport {
            is_leaving: lifetime == GuestLifetime::SameAsSession && self.port.is_leaving(),
            ..self.port.report()
        }
    }
}

impl Drop for SwitchSession<'_> {
    fn drop(&mut self) {
        let SetterPort { backpressure, setter, number, .. } = self.port;
        backpressure.set_open(false);
        backpressure.control.hang_up();
        backpressure.control.connect(None);
        // The worker has ended its batch once it lets go of the source.
        self.queues.stop(SOURCE);
        self.queues.stop(SINK);
        backpressure.set_channel(None);
        setter.shared.set_peer(*number, None);
    }
}
