//! Batches from one guest to another through the real daemon, under each strategy.

use std::path::Path;
use std::time::{Duration, Instant};

use vuswitch_guest_driver::{AREA_DEVICE, Guest, GuestConfig, PAGE, traffic};
use vuswitch_suite::{PATIENCE, TestSwitch};

use crate::daemon::{self, join};
use crate::load::{ethernet, submit};

/// The longest frame that fits in a page with room to spare for its header.
pub const LONGEST_FRAME: usize = PAGE - 96;

/// How frames reach the receiver.
#[derive(Clone, Copy, PartialEq)]
pub enum MeasuredPath {
    Copy,
    RemapSwapping,
    /// What remap does for guests without a swap area, and so for all where kvm-helper is not loaded.
    RemapCopying,
    S2h,
    S2hOneTenant,
}

impl MeasuredPath {
    /// Those that this machine can take.
    pub fn available() -> Vec<Self> {
        let mut paths = vec![Self::Copy, Self::RemapCopying, Self::S2h, Self::S2hOneTenant];
        if Path::new(AREA_DEVICE).exists() {
            paths.push(Self::RemapSwapping);
        }
        paths
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::RemapSwapping => "remap_swapping",
            Self::RemapCopying => "remap_copying_without_areas",
            Self::S2h => "s2h",
            Self::S2hOneTenant => "s2h_one_tenant",
        }
    }

    fn strategy(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::RemapSwapping | Self::RemapCopying => "remap",
            Self::S2h | Self::S2hOneTenant => "s2h",
        }
    }
}

/// Two guests whose buffers have a page each, so that every strategy gets the same rings.
pub struct DeliveryBench {
    path: MeasuredPath,
    from: Guest,
    to: Guest,
    switch: TestSwitch,
}

impl DeliveryBench {
    pub fn start(path: MeasuredPath) -> Self {
        let keys = if path == MeasuredPath::S2hOneTenant { ",tenant=t" } else { "" };
        let switch = daemon::start(path.strategy(), &[format!("from{keys}"), format!("to{keys}")]);
        let [mut from, mut to] = ["from", "to"].map(|port| {
            let mut config = GuestConfig::default().paged(LONGEST_FRAME);
            if path == MeasuredPath::RemapSwapping {
                config = config.in_swap_area().expect("this user may open kvm-helper");
            }
            join(&switch, port, &config)
        });
        // The timed batches are only counted, so these frames are checked byte by byte.
        let report = traffic::exchange(&mut from, &mut to, LONGEST_FRAME, Duration::from_millis(20));
        let report = report.expect("the rings are sound");
        assert!(report.frames > 0 && report.lost + report.corrupt + report.foreign == 0, "{report:?}");
        for guest in [&mut from, &mut to] {
            guest.rx().ring.disable_interrupts();
            guest.tx().ring.disable_interrupts();
        }
        Self { path, from, to, switch }
    }

    /// The time from publishing each batch until all of it has arrived, summed.
    pub fn time(&mut self, batches: u64, frames: usize, len: usize) -> Duration {
        let before = self.frames_by_path();
        let time = (0..batches).map(|_| self.time_batch(frames, len)).sum();
        let sent = batches * frames as u64;
        // A port's counters may lag its ring.
        let what = format!("the receiver counts {sent} more frames as {}", self.path.name());
        vuswitch_suite::eventually(&what, || self.frames_by_path() >= before + sent);
        time
    }

    fn time_batch(&mut self, frames: usize, len: usize) -> Duration {
        let head = ethernet(self.to.mac, self.from.mac);
        for _ in 0..frames {
            submit(self.from.tx(), &head, len);
        }
        let start = Instant::now();
        self.from.tx().ring.publish();
        let mut arrived = 0;
        while arrived < frames {
            arrived += self.to.rx().discard().expect("the ring is sound");
            assert!(start.elapsed() < PATIENCE, "{arrived} of {frames} frames arrived");
        }
        let time = start.elapsed();
        assert_eq!(arrived, frames);
        self.to.rx().refill();
        time
    }

    /// How many frames the switch says have reached the receiver by the path that is measured.
    fn frames_by_path(&self) -> u64 {
        let port = self.switch.port("to");
        assert_eq!(port.strategy, self.path.strategy());
        match self.path {
            MeasuredPath::RemapSwapping => port.swapped.values().sum(),
            MeasuredPath::RemapCopying => port.copied.get("no_area").copied().unwrap_or(0),
            _ => port.tx_frames,
        }
    }
}
