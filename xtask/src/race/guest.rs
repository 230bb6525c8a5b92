//! The program that plays both guests, and keeps frames circling between them.

use std::io::{BufRead, BufReader, PipeReader, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::contender_processes::ContenderProcesses;
use super::options::{GUEST_CPU, GuestKind, RaceOptions, RacePrograms, SWITCH_CPU};
use super::process::{ProcessGroup, pinned, wait_for};

const MACS: [&str; 2] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];
const SLICE: Duration = Duration::from_millis(80);
const SLICE_OF_REQUESTS: Duration = Duration::from_millis(250);

/// dpdk-testpmd on one CPU. Further arguments go to the application, not to DPDK's runtime.
pub fn testpmd(
    cpu: usize,
    runtime: &[&str],
    devices: impl IntoIterator<Item = String>,
    options: &RaceOptions,
) -> Command {
    let mut command = Command::new("stdbuf");
    command.args(["-oL", "dpdk-testpmd", "--lcores", &format!("0@{cpu},1@{cpu}")]);
    command.args(["--in-memory", "--no-pci", "--no-telemetry"]).args(runtime);
    command.args(devices.into_iter().map(|device| format!("--vdev={device}")));
    let buffer_size = options.largest_size().saturating_add(64).max(2048).saturating_add(128);
    command.args(["--", "--total-num-mbufs=4096", &format!("--mbuf-size={buffer_size}")]);
    command
}

pub struct LoadGenerator {
    kind: GuestKind,
    window: u16,
    input: ChildStdin,
    lines: Receiver<String>,
}

impl LoadGenerator {
    /// Returns once both of the guest's ports are set up.
    pub fn start(
        processes: &mut ContenderProcesses,
        has_switch: bool,
        options: &RaceOptions,
        programs: &RacePrograms,
    ) -> Result<Self> {
        let sockets = processes.sockets();
        let mut command = match options.guest {
            _ if !has_switch => {
                let mut command = pinned(SWITCH_CPU);
                command.arg(&programs.cold_floor);
                command
            }
            kind @ (GuestKind::Kernel | GuestKind::KernelTouch) => {
                let mut command = pinned(GUEST_CPU);
                command.arg(&programs.kernel).args(&sockets).args((kind == GuestKind::KernelTouch).then_some("touch"));
                command
            }
            kind @ (GuestKind::Blast | GuestKind::Paged) => {
                let mut command = pinned(GUEST_CPU);
                command
                    .arg(if kind == GuestKind::Blast { &programs.blast } else { &programs.paged_blast })
                    .args(&sockets);
                command
            }
            GuestKind::Testpmd => {
                let devices = [0, 1].map(|n| {
                    format!("net_virtio_user{n},path={},mac={},{}", sockets[n].display(), MACS[n], options.virtio)
                });
                let mut command = testpmd(GUEST_CPU, &["--single-file-segments"], devices, options);
                command.args(["-i", "--forward-mode=mac"]);
                command.args([0, 1].map(|n| format!("--eth-peer={n},{}", MACS[1 - n])));
                command
            }
        };
        let (output, writer) = std::io::pipe()?;
        let mut group = ProcessGroup::spawn(command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer))?;
        // It holds the pipe's writing end, and would hide the guest's exit.
        drop(command);
        let input = group.0.stdin.take().context("the guest has no input")?;
        processes.groups.push(group);

        let mut guest = Self { kind: options.guest, window: options.window, input, lines: lines_of(output) };
        match guest.kind {
            GuestKind::Testpmd => drop(guest.testpmd_rate()?),
            _ => drop(guest.tell("", "ready", 1)?),
        }
        Ok(guest)
    }

    /// Millions of frames a second, received by both ports together.
    pub fn measure(&mut self, size: u16) -> Result<f64> {
        match self.kind {
            GuestKind::Blast | GuestKind::Paged => {
                Ok(self.ask(&format!("{size} {} {}", SLICE.as_millis(), self.window))?[0])
            }
            GuestKind::Kernel | GuestKind::KernelTouch => {
                Ok(self.ask(&format!("{size} {} {} 0", SLICE.as_millis(), self.window))?[0])
            }
            GuestKind::Testpmd => {
                self.tell(&format!("set txpkts {size}\nstart tx_first 4"), "TX RS bit", 2)?;
                sleep(Duration::from_millis(30));
                self.testpmd_rate()?;
                sleep(SLICE);
                let rate = self.testpmd_rate()?;
                self.tell("stop", "Done.", 1)?;
                // The switch finishes the frames in flight before it is frozen.
                sleep(Duration::from_millis(5));
                Ok(rate)
            }
        }
    }

    /// The median microseconds from a request to its answer, with a rest of `gap` microseconds before each.
    pub fn time_requests(&mut self, gap: u32) -> Result<f64> {
        let answer = self.ask(&format!("{} {} 1 {gap}", self.kind.sizes().start(), SLICE_OF_REQUESTS.as_millis()))?;
        answer.get(3).copied().context("that guest does not time its requests")
    }

    /// The numbers of an answer: a rate, the frames that were lost and wrong, and any more.
    fn ask(&mut self, command: &str) -> Result<Vec<f64>> {
        let answer = self.tell(command, "", 1)?;
        let numbers: Vec<f64> = answer.split_whitespace().map_while(|word| word.parse().ok()).collect();
        let [_, lost, wrong, ..] = numbers[..] else { bail!("the guest answered {answer:?}") };
        ensure!(lost + wrong == 0.0, "for `{command}`, {lost} frames were lost and {wrong} wrong");
        Ok(numbers)
    }

    /// The rate since the last call.
    fn testpmd_rate(&mut self) -> Result<f64> {
        let statistics = self.tell("show port stats all", "Tx-pps", 2)?;
        let rates = statistics.split("Rx-pps:").skip(1).filter_map(|rest| rest.split_whitespace().next());
        Ok(rates.map(str::parse::<f64>).sum::<Result<f64, _>>()? / 1e6)
    }

    /// Sends a command, and returns the output up to the `times`th line that holds `until`.
    fn tell(&mut self, command: &str, until: &str, mut times: usize) -> Result<String> {
        // If the guest has ended, its last words below say more than a broken pipe would.
        let _ = writeln!(self.input, "{command}");
        let mut seen = String::new();
        wait_for("the guest's answer", || {
            match self.lines.recv_timeout(Duration::from_millis(200)) {
                Ok(line) => {
                    times -= usize::from(line.contains(until));
                    seen += &line;
                    seen.push('\n');
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("the guest ended:\n{seen}"),
            }
            Ok((times == 0).then_some(()))
        })?;
        Ok(seen)
    }
}

fn lines_of(output: PipeReader) -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
    });
    lines
}
