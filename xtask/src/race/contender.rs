//! A switch and its guest, frozen except while they are measured.

use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::contender_processes::ContenderProcesses;
use super::guest::LoadGenerator;
use super::options::{RaceOptions, RacePrograms};
use super::switch::SwitchKind;

pub struct Contender {
    name: String,
    guest: LoadGenerator,
    processes: ContenderProcesses,
}

impl Contender {
    pub fn start(name: &str, options: &RaceOptions, programs: &RacePrograms) -> Result<Self> {
        let switch = SwitchKind::named(name);
        let mut processes = ContenderProcesses::new()?;
        let has_switch = switch != SwitchKind::Floor || !options.guest.is_like_linux();
        let started = match options.host {
            _ if !has_switch => Ok(()),
            Some(race) => race.start(&switch, &mut processes, options, programs),
            None => switch.start(&mut processes, options, programs),
        };
        let guest = started
            .and_then(|()| LoadGenerator::start(&mut processes, has_switch, options, programs))
            .with_context(|| processes.failure_of(name))?;
        sleep(switch.time_to_notice_queues());
        processes.signal(Signal::STOP);
        Ok(Self { name: name.to_owned(), guest, processes })
    }

    /// Runs one slice, and returns its rate in millions of frames a second.
    pub fn sample(&mut self, size: u16) -> Result<f64> {
        self.processes.signal(Signal::CONT);
        let rate = self.guest.measure(size).with_context(|| self.processes.failure_of(&self.name))?;
        self.processes.signal(Signal::STOP);
        Ok(rate)
    }

    /// Runs one slice of requests, and returns their microseconds and the switch's share of a core.
    pub fn sample_requests(&mut self, gap: u32) -> Result<(f64, f64)> {
        let before = self.processes.switch_cpu_time()?;
        let start = Instant::now();
        self.processes.signal(Signal::CONT);
        let trip = self.guest.time_requests(gap).with_context(|| self.processes.failure_of(&self.name))?;
        self.processes.signal(Signal::STOP);
        let elapsed = start.elapsed();
        Ok((trip, (self.processes.switch_cpu_time()? - before).div_duration_f64(elapsed)))
    }
}
