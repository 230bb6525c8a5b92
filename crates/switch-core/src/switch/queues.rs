//! A connection's handle on its port: how queues start and stop.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use super::PortHandle;
use crate::datapath::{PrivateFrames, TaskSource};
use crate::{DropReason, Fault, GuestId, PortLog, Presence, QueueObserver, RouteCache, Sink, Source, Task};

/// How long `flush` waits for a source that keeps filling, or is throttled.
const LONGEST_FLUSH: Duration = Duration::from_millis(200);
/// The queue number under which injected frames are counted.
const INJECTED: u16 = u16::MAX;
/// The number of a port's task, which reports show as the first transmit queue.
const TASK: u16 = 1;

#[derive(Debug, thiserror::Error)]
#[error("the front end asks for an MTU of {asked}, but the port has mtu={allowed}; raise one or lower the other")]
pub struct MtuTooLarge {
    asked: u16,
    allowed: u16,
}

/// Starts and stops the queues of one port. Sources and sinks share one range of queue numbers, and
/// are always dropped on the caller's thread. Dropping the handle stops them all.
pub struct PortQueues {
    port: PortHandle,
    /// Running or paused.
    present: BTreeSet<u16>,
    /// It is up, although it has no queues.
    is_declared_up: bool,
    observer: Option<Box<dyn QueueObserver>>,
}

impl PortHandle {
    /// The handle through which a new connection brings its queues. Drop the previous one first.
    pub fn connect(&self) -> PortQueues {
        self.log().forget_warning();
        let report = self.local_report();
        self.switch().port(self.id()).before_connection = (report.ingress.frames, report.drops());
        self.switch().port(self.id()).connection = Some((Instant::now(), 0));
        self.shared().set_connected(true);
        PortQueues { port: self.clone(), present: BTreeSet::new(), is_declared_up: false, observer: None }
    }
}

impl PortQueues {
    /// Call before any source starts. It lasts until the connection ends.
    pub fn set_route_cache(&mut self, cache: Arc<dyn RouteCache>) {
        let mut switch = self.port.switch();
        switch.forwarder.set_route_cache(self.port.id(), Some(cache.clone()));
        switch.route_caches.insert(self.port.id(), cache);
    }

    /// Call before any queue starts.
    pub fn observe(&mut self, observer: impl QueueObserver + 'static) {
        self.observer = Some(Box::new(observer));
    }

    pub fn port(&self) -> &PortHandle {
        &self.port
    }

    pub fn log(&self) -> &PortLog {
        self.port.log()
    }

    /// Starts a source, in place of any that has its number.
    pub fn start_source(&mut self, queue: u16, source: Box<dyn Source>) {
        self.pause(queue);
        self.present.insert(queue);
        self.update_presence();
        self.port.switch().start_source((self.port.id(), queue), source);
    }

    /// Starts the task of a port that has no queues, in place of any other. It runs whether or not the port is up.
    pub fn start_task(&mut self, task: Box<dyn Task>) {
        self.pause(TASK);
        self.port.switch().start_source((self.port.id(), TASK), Box::new(TaskSource(task)));
    }

    /// Says whether a port that has no queues is up. One that is not forgets its fault.
    pub fn declare_up(&mut self, is_up: bool) {
        self.is_declared_up = is_up;
        self.update_presence();
    }

    /// Starts a sink, in place of any that has its number. It gets what waited while that was paused.
    pub fn start_sink(&mut self, queue: u16, sink: Box<dyn Sink>) {
        self.pause(queue);
        let sink = self.port.switch().notify(sink);
        self.port.shared().receiver().start(queue, sink);
        self.present.insert(queue);
        self.update_presence();
    }

    /// Drops a queue's source or sink once every worker has let go of it. Addresses stay learned, and
    /// frames for a sink wait in its backlog, until the queue is started again or stopped.
    pub fn pause(&mut self, queue: u16) {
        let mut source = self.port.switch().take_source((self.port.id(), queue));
        if let Some(remainder) = source.as_mut().and_then(|input| input.sender.remainder.take()) {
            self.port.switch().source((self.port.id(), queue)).remainder = Some(remainder);
        }
        let sink = self.port.shared().receiver().output(queue).and_then(|output| output.sink.replace_sink(None));
        let sink = sink.map(|sink| self.port.switch().notify(sink));
        drop((source, sink));
    }

    /// Ends a queue. A port with no queues left forgets its addresses and its fault.
    pub fn stop(&mut self, queue: u16) {
        self.pause(queue);
        self.port.shared().receiver().remove(queue);
        self.port.switch().stop_source((self.port.id(), queue));
        self.present.remove(&queue);
        self.update_presence();
    }

    /// Waits, though not for ever, until what is in a source now has been sent on.
    pub fn flush(&mut self, queue: u16) {
        let key = (self.port.id(), queue);
        let start = Instant::now();
        while let Some(time_left) = LONGEST_FLUSH.checked_sub(start.elapsed()) {
            let (sender, hang_up) = mpsc::channel();
            match self.port.switch().worker_of(key) {
                Some(worker) => worker.send(move |worker| worker.tell_when_empty(key, sender)),
                None => return,
            }
            let _ = hang_up.recv_timeout(time_left);
            if !self.observer.as_ref().is_some_and(|observer| observer.is_holding_back()) {
                return;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Sends one frame as if it came from the port, through a source that `hook` may add to.
    pub fn inject(&mut self, frame: Vec<u8>, hook: impl FnOnce(Box<dyn Source>) -> Box<dyn Source>) -> io::Result<()> {
        let silent = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let source = Box::new(PrivateFrames::new(vec![frame], silent));
        self.port.switch().start_source((self.port.id(), INJECTED), hook(source));
        self.flush(INJECTED);
        self.pause(INJECTED);
        self.port.switch().stop_source((self.port.id(), INJECTED));
        self.tell_observer();
        Ok(())
    }

    /// Stops the port for a cause found outside the data path.
    pub fn fail(&mut self, cause: &Fault) {
        self.port.shared().fail(cause, &*self.port.switch().forwarder);
    }

    /// Counts frames that the port's device dropped before a source could take them.
    pub fn count_host_drops(&self, frames: u64) {
        self.port.switch().port(self.port.id()).carried[0].drops.add(DropReason::HostDropped, frames);
    }

    /// Names the guest by something that only its own VMM can present, until the connection ends.
    pub fn identify_guest(&mut self, guest: Option<GuestId>) {
        self.port.switch().forwarder.identify_guest(self.port.id(), guest);
    }

    pub fn is_faulted(&self) -> bool {
        self.port.shared().is_faulted()
    }

    /// Applies the MTU that the front end gives its guest, until the connection ends.
    pub fn announce_mtu(&mut self, asked: u16) -> Result<(), MtuTooLarge> {
        if let Some(allowed) = self.port.settings().mtu.filter(|&allowed| allowed < asked) {
            return Err(MtuTooLarge { asked, allowed });
        }
        self.set_announced_mtu(Some(asked));
        self.tell_observer();
        Ok(())
    }

    /// Like `announce_mtu`, unchecked: the lower of this and the port's own MTU holds.
    pub fn set_announced_mtu(&mut self, mtu: Option<u16>) {
        let mut state = self.port.switch();
        let record = state.port(self.port.id());
        record.announced_mtu = mtu;
        record.shared.apply(&record.settings, mtu);
    }

    pub fn announced_mtu(&self) -> Option<u16> {
        self.port.switch().port(self.port.id()).announced_mtu
    }

    /// For reports.
    pub fn note_features(&self, features: u64) {
        if let Some((_, noted)) = &mut self.port.switch().port(self.port.id()).connection {
            *noted = features;
        }
    }

    fn tell_observer(&self) {
        if let Some(observer) = &self.observer {
            observer.changed(self.announced_mtu());
        }
    }

    fn update_presence(&self) {
        let shared = self.port.shared();
        let presence = match shared.receiver().has_queues() {
            true => Presence::Receiving,
            false if self.present.is_empty() && !self.is_declared_up => Presence::Absent,
            false => Presence::Sending,
        };
        if presence != Presence::Receiving {
            shared.discard_delayed(DropReason::ReceiverStopped);
        }
        let mut state = self.port.switch();
        state.assign_drainers(shared);
        let former = std::mem::replace(&mut state.port(shared.id).presence, presence);
        if (former == Presence::Receiving) != (presence == Presence::Receiving) {
            state.tell_stages(shared.id);
        }
        if former != presence || presence == Presence::Absent {
            shared.set_presence(presence, &*state.forwarder);
        }
        drop(state);
        self.tell_observer();
    }
}

impl Drop for PortQueues {
    fn drop(&mut self) {
        while let Some(&queue) = self.present.last() {
            self.stop(queue);
        }
        self.pause(TASK);
        self.port.switch().stop_source((self.port.id(), TASK));
        self.set_announced_mtu(None);
        self.declare_up(false);
        let mut state = self.port.switch();
        state.forwarder.disconnect(self.port.id());
        state.forwarder.set_route_cache(self.port.id(), None);
        state.route_caches.remove(&self.port.id());
        state.port(self.port.id()).connection = None;
        self.port.shared().set_connected(false);
    }
}
