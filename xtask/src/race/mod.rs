//! `cargo xtask race`: vuswitch against DPDK, Open vSwitch and the floor.

mod contender;
mod guest;
mod host;
mod host_ports;
mod plot;
mod process;
mod report;
mod switch;
mod tcp;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::packages;
use crate::shell::{RunCommand, command, root, target_dir};
use contender::Contender;
use host_ports::HostRace;
use switch::SwitchKind;

pub const C_PROGRAMS: [&str; 2] = ["blast", "floor"];
const GUEST_CPU: usize = 0;
const SWITCH_CPU: usize = 1;
const DEFAULT_WINDOW: u16 = 128;
/// blast has 2 KiB buffers, each of which starts with a virtio header.
const LARGEST_BLAST_FRAME: u16 = 2048 - 12;
const PROBE_SIZE: u16 = 64;
const DEFAULT_FIELD: [&str; 4] = ["dpdk", "ovs", "copy", "floor"];
const HELPER: &str = "/dev/kvm-helper";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GuestKind {
    /// DPDK's own virtio driver
    Testpmd,
    /// A driver so light that the switch is the bottleneck
    Blast,
    /// The built-in driver, with one frame to a page in swap areas; it needs kvm-helper
    Paged,
}

#[derive(Clone, clap::Args)]
pub struct RaceOptions {
    /// dpdk, ovs, floor, or a strategy with keys for both ports, such as copy or s2h,tenant=t.
    /// The first is the baseline of every ratio. Where kvm-helper is loaded, races of remap follow the default one
    #[arg(value_name = "CONTENDER", default_values = DEFAULT_FIELD)]
    contenders: Vec<String>,
    /// Frame sizes in bytes
    #[arg(long, value_delimiter = ',', default_value = "64,512,1514")]
    #[arg(value_parser = clap::value_parser!(u16).range(60..=9014))]
    sizes: Vec<u16>,
    /// How many slices each contender runs for each size
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// What sends and receives the frames
    #[arg(long, value_enum, default_value_t = GuestKind::Testpmd)]
    guest: GuestKind,
    /// blast's frames in flight each way, of which 1 measures latency; or paged's frames in a batch
    #[arg(long, default_value_t = DEFAULT_WINDOW, value_parser = clap::value_parser!(u16).range(1..=256))]
    window: u16,
    /// testpmd's virtio-user options, such as packed_vq=1,in_order=0
    #[arg(long, default_value = "queue_size=256")]
    virtio: String,
    /// Race host ports, by default against the rivals that have them. ovs has DPDK's TAP driver, and ovs-tap its own
    #[arg(long, value_enum, value_name = "RACE")]
    host: Option<HostRace>,
    /// Also draw the rates, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

impl RaceOptions {
    fn largest_size(&self) -> u16 {
        self.sizes.iter().copied().max().unwrap_or(PROBE_SIZE)
    }

    fn mtu(&self) -> u16 {
        (self.largest_size() - 14).max(1500)
    }
}

/// What was built for this race.
struct RacePrograms {
    vuswitch: PathBuf,
    blast: PathBuf,
    floor: PathBuf,
    paged_blast: PathBuf,
}

pub fn source_of(program: &str) -> PathBuf {
    root().join(format!("xtask/race/{program}.c"))
}

pub fn run(options: &RaceOptions) -> Result<()> {
    ensure!(
        options.guest != GuestKind::Blast || options.largest_size() <= LARGEST_BLAST_FRAME,
        "blast sends at most {LARGEST_BLAST_FRAME} bytes a frame: use --guest testpmd for larger ones"
    );
    ensure!(options.host != Some(HostRace::Tcp) || options.plot.is_none(), "a race of TCP has no sizes to plot");
    host::require_cores()?;
    let mut options = options.clone();
    if let Some(race) = options.host.filter(|_| options.contenders == DEFAULT_FIELD) {
        options.contenders = race.default_field().iter().map(ToString::to_string).collect();
    }
    let options = &options;
    let races = with_remap(options, Path::new(HELPER).exists());
    let programs = prepare(options, races.iter().any(|race| race.guest == GuestKind::Paged))?;

    // From here on a signal only makes the next wait fail, so that everything below is dropped in order.
    process::catch_signals()?;
    let _huge_pages = host::HugePages::reserve()?;
    races.iter().try_for_each(|options| race(options, &programs))
}

/// The race that was asked for, and after the default one, a race of remap for each size of batch.
fn with_remap(options: &RaceOptions, has_helper: bool) -> Vec<RaceOptions> {
    let batches: &[u16] = if has_helper && options.contenders == DEFAULT_FIELD { &[1, 8, 32, 64] } else { &[] };
    let remap = batches.iter().map(|&window| RaceOptions {
        contenders: ["copy", "remap", "remap,tenant=t"].map(String::from).into(),
        sizes: vec![1514, 4000, 9014],
        guest: GuestKind::Paged,
        window,
        plot: None,
        ..options.clone()
    });
    std::iter::once(options.clone()).chain(remap).collect()
}

fn race(options: &RaceOptions, programs: &RacePrograms) -> Result<()> {
    if options.host == Some(HostRace::Tcp) {
        return tcp::race(options, programs);
    }
    let mut field = (options.contenders.iter())
        .map(|name| Contender::start(name, options, programs))
        .collect::<Result<Vec<_>>>()?;
    // The floor's rate depends on little but the distance between the cores, which can change at any moment.
    let probing = RaceOptions { guest: GuestKind::Blast, window: DEFAULT_WINDOW, host: None, ..options.clone() };
    let mut probe = Contender::start("floor", &probing, programs)?;
    let _spinners = host::keep_cores_awake()?;

    let mut results = report::RaceResults::new(options);
    for round in 1..=options.rounds {
        eprintln!("round {round} of {}", options.rounds);
        for (row, &size) in options.sizes.iter().enumerate() {
            results.probes.push(probe.sample(PROBE_SIZE)?);
            for (column, contender) in field.iter_mut().enumerate() {
                results.rates[row][column].push(contender.sample(size)?);
            }
        }
    }
    println!("{results}");
    options.plot.iter().try_for_each(|file| Ok(std::fs::write(file, results.plot()?)?))
}

fn prepare(options: &RaceOptions, has_paged_guests: bool) -> Result<RacePrograms> {
    let field: Vec<_> = options.contenders.iter().map(|name| SwitchKind::named(name)).collect();
    let mut needed = vec![packages::C_COMPILER];
    if options.guest == GuestKind::Testpmd || field.contains(&SwitchKind::Dpdk) {
        needed.push(packages::TESTPMD);
    }
    if field.iter().any(|switch| matches!(switch, SwitchKind::OpenVswitch { .. })) {
        needed.push(packages::OPEN_VSWITCH);
    }
    needed.extend(options.host.map(|_| packages::IPROUTE));
    packages::install(&needed)?;

    let given = std::env::var_os("VUSWITCH").map(PathBuf::from);
    if given.is_none() && field.iter().any(|switch| matches!(switch, SwitchKind::Vuswitch { .. })) {
        command("cargo build --release -p vuswitch").env("CARGO_TARGET_DIR", target_dir()).run()?;
    }
    if has_paged_guests {
        let build = "cargo build --release -p vuswitch-guest-driver --example paged-blast";
        command(build).env("CARGO_TARGET_DIR", target_dir()).run()?;
    }
    let folder = target_dir().join("race");
    std::fs::create_dir_all(&folder)?;
    Ok(RacePrograms {
        vuswitch: given.unwrap_or_else(|| target_dir().join("release/vuswitch")),
        blast: compile("blast", &folder)?,
        floor: compile("floor", &folder)?,
        paged_blast: target_dir().join("release/examples/paged-blast"),
    })
}

fn compile(program: &str, folder: &Path) -> Result<PathBuf> {
    let binary = folder.join(program);
    command("cc -O3 -march=native -o").arg(&binary).arg(source_of(program)).run()?;
    Ok(binary)
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn races(words: &[&str], has_helper: bool) -> Vec<RaceOptions> {
        let matches =
            RaceOptions::augment_args(clap::Command::new("race")).get_matches_from([&["race"], words].concat());
        with_remap(&RaceOptions::from_arg_matches(&matches).unwrap(), has_helper)
    }

    #[test]
    fn remap_follows_the_default_race_by_size_of_batch_where_the_helper_is_loaded() {
        let remap = &races(&[], true)[1..];
        assert_eq!(remap.iter().map(|race| race.window).collect::<Vec<_>>(), [1, 8, 32, 64]);
        assert!(remap.iter().all(|race| race.guest == GuestKind::Paged && race.contenders[1] == "remap"));
        assert_eq!((races(&[], false).len(), races(&["copy"], true).len()), (1, 1));
    }
}
