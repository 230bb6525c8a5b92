//! Bulk TCP between two namespaces, each with one of a switch's TAP devices. Both ends share the guest's core.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::contender_processes::ContenderProcesses;
use super::host;
use super::host_ports::DEVICES;
use super::namespace::RaceNamespace;
use super::options::{GUEST_CPU, HostRace, RaceOptions, RacePrograms};
use super::process::wait_for;
use super::report::{median, paired_ratio, range};
use super::switch::SwitchKind;
use crate::shell::{RunCommand, command};

const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const WARM_UP: Duration = Duration::from_millis(100);
const SLICE: Duration = Duration::from_millis(400);
const PATIENCE: Duration = Duration::from_secs(10);
const BLOCK: usize = 128 << 10;

struct TcpContender {
    processes: ContenderProcesses,
    ends: [RaceNamespace; 2],
}

pub fn race(options: &RaceOptions, programs: &RacePrograms) -> Result<()> {
    let names = &options.contenders;
    let field = names.iter().map(|name| TcpContender::start(name, options, programs)).collect::<Result<Vec<_>>>()?;
    let _spinners = host::keep_cores_awake()?;
    let mut rates = vec![Vec::new(); field.len()];
    for round in 1..=options.rounds {
        eprintln!("round {round} of {}", options.rounds);
        for ((name, contender), rates) in names.iter().zip(&field).zip(&mut rates) {
            contender.processes.signal(Signal::CONT);
            let rate = wait_for("a transfer", || contender.measure().map(Some));
            rates.push(rate.with_context(|| contender.processes.failure_of(name))?);
            contender.processes.signal(Signal::STOP);
        }
    }
    println!("| contender | Gbit/s | range | ÷ {} |\n|---|---:|---:|---:|", names[0]);
    for (name, ours) in names.iter().zip(&rates) {
        println!("| `{name}` | {:.2} | {} | {:.2} |", median(ours.clone()), range(ours), paired_ratio(ours, &rates[0]));
    }
    println!("\nOne TCP connection. Rounds: {}. A ratio is the median of the rounds' own ratios.", options.rounds);
    Ok(())
}

impl TcpContender {
    fn start(name: &str, options: &RaceOptions, programs: &RacePrograms) -> Result<Self> {
        let mut processes = ContenderProcesses::new()?;
        let switch = SwitchKind::named(name);
        HostRace::Tcp.start(&switch, &mut processes, options, programs).with_context(|| processes.failure_of(name))?;
        sleep(switch.time_to_notice_queues());
        let home = RaceNamespace::current()?;
        let end = |n: usize| -> Result<RaceNamespace> {
            let namespace = RaceNamespace::enter_new()?;
            let device = DEVICES[n];
            home.enter()?;
            let path = format!("/proc/{}/fd/{}", std::process::id(), namespace.0.as_raw_fd());
            command(&format!("ip link set {device} netns {path}")).read()?;
            namespace.enter()?;
            command(&format!("ip address add {}/24 dev {device}", ADDRESSES[n])).read()?;
            command(&format!("ip link set {device} up")).read()?;
            Ok(namespace)
        };
        let ends = [end(0)?, end(1)?];
        sleep(switch.time_to_notice_queues());
        processes.signal(Signal::STOP);
        Ok(Self { processes, ends })
    }

    /// Gigabits of payload a second.
    fn measure(&self) -> Result<f64> {
        self.ends[1].enter()?;
        let listener = TcpListener::bind((ADDRESSES[1], 0))?;
        self.ends[0].enter()?;
        let sender = TcpStream::connect_timeout(&listener.local_addr()?, PATIENCE)?;
        let receiver = listener.accept()?.0;
        thread::scope(|scope| {
            // It ends with an error when the receiver hangs up.
            scope.spawn(move || send(sender));
            scope.spawn(move || receive(receiver)).join().map_err(|_| anyhow!("the receiver panicked"))?
        })
    }
}

fn move_to_guest_cpu() -> io::Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(GUEST_CPU);
    Ok(sched_setaffinity(None, &cpus)?)
}

fn send(mut socket: TcpStream) -> io::Result<()> {
    move_to_guest_cpu()?;
    socket.set_write_timeout(Some(PATIENCE))?;
    let block = vec![0x55; BLOCK];
    loop {
        socket.write_all(&block)?;
    }
}

fn receive(mut socket: TcpStream) -> Result<f64> {
    move_to_guest_cpu()?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut block = vec![0; BLOCK];
    let mut rate_over = |time: Duration| -> Result<f64> {
        let start = Instant::now();
        let mut bytes = 0;
        while start.elapsed() < time {
            bytes += socket.read(&mut block)?;
        }
        Ok(bytes as f64 * 8e-9 / start.elapsed().as_secs_f64())
    };
    rate_over(WARM_UP)?;
    rate_over(SLICE)
}
