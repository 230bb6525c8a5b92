//! The setting of the containment tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use vuswitch_guest_driver::traffic::{self, TrafficReport};
use vuswitch_guest_driver::{Guest, GuestConfig};
use vuswitch_suite::{Rig, TestSwitch, eventually};

use crate::support::{BackgroundThread, GuestExt, converse, join, split};

/// A guest that will misbehave on port a, its peer on b, and two bystanders that talk all along.
pub struct ContainmentSetup {
    pub hostile: Guest,
    pub peer: Guest,
    bystanders: BackgroundThread<(TrafficReport, [Guest; 2])>,
    progress: Arc<AtomicU64>,
    pub switch: TestSwitch,
}

impl ContainmentSetup {
    pub fn new(rig: &Rig, config: GuestConfig) -> Self {
        let switch = rig.switch(&["a", "b", "x", "y"]);
        // Spare receive buffers take the frames that the others flood.
        let mut roomy = split();
        roomy.rx.size = 4096;
        let [mut x, mut y] = ["x", "y"].map(|port| join(&switch, port, roomy.clone()));
        converse(&mut x, &mut y);
        let (mut hostile, mut peer) = (join(&switch, "a", config), join(&switch, "b", roomy));
        converse(&mut hostile, &mut peer);

        let progress = Arc::new(AtomicU64::new(0));
        let frames = progress.clone();
        let bystanders = BackgroundThread::start(move |go_on| {
            let report = traffic::exchange_while(&mut x, &mut y, 300, |report| {
                frames.store(report.frames, Ordering::Relaxed);
                thread::sleep(Duration::from_micros(500));
                go_on()
            });
            (report.expect("the bystanders' rings are sound"), [x, y])
        });
        let scene = Self { hostile, peer, bystanders, progress, switch };
        scene.expect_progress();
        scene
    }

    /// Waits until the bystanders have exchanged more frames than can have been under way.
    #[track_caller]
    pub fn expect_progress(&self) {
        let goal = self.progress.load(Ordering::Relaxed) + 2000;
        eventually("the bystanders carry on", || self.progress.load(Ordering::Relaxed) > goal);
    }

    /// Waits for port a to stop, and returns the cause.
    #[track_caller]
    pub fn expect_fault(&self) -> String {
        let cause = self.switch.wait_for_state("a", "faulted").fault.expect("a fault has a cause");
        assert!(!cause.is_empty());
        self.expect_progress();
        cause
    }

    #[track_caller]
    pub fn recover_by_reset(&mut self) {
        self.hostile.reset().expect("the guest resets");
        self.expect_recovery();
    }

    #[track_caller]
    pub fn recover_by_reconnection(&mut self) {
        let _ = self.hostile.connection.stream().shutdown(std::net::Shutdown::Both);
        self.switch.wait_for_state("a", "waiting");
        self.hostile = join(&self.switch, "a", self.hostile.config.clone());
        self.expect_recovery();
    }

    #[track_caller]
    fn expect_recovery(&mut self) {
        assert_eq!(self.switch.wait_for_state("a", "up").fault, None);
        self.hostile.reach(&mut self.peer);
        self.peer.reach(&mut self.hostile);
    }

    /// Checks that nobody else was harmed.
    #[track_caller]
    pub fn finish(self) {
        self.finish_then(|_| {});
    }

    /// Checks that nobody else was harmed, and calls `check` with the guests connected but quiet.
    #[track_caller]
    pub fn finish_then(self, check: impl FnOnce(&TestSwitch)) {
        self.expect_progress();
        let (report, _guests) = self.bystanders.stop();
        assert_eq!((report.lost, report.corrupt), (0, 0), "{report:?}");
        for port in self.switch.ports().iter().filter(|port| port.name != "a") {
            assert_eq!(port.state, "up", "{port:?}");
        }
        assert_eq!(self.switch.log_lines(&["panicked"]), [""; 0]);
        check(&self.switch);
    }
}
