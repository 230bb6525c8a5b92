//! `cargo xtask race`: vuswitch against DPDK, Open vSwitch and the floor.

mod contender;
mod guest;
mod host;
mod process;
mod report;
mod switch;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::packages;
use crate::shell::{Run, command, root, target_dir};
use contender::Contender;
use switch::Switch;

pub const C_PROGRAMS: [&str; 2] = ["blast", "floor"];
const GUEST_CPU: usize = 0;
const SWITCH_CPU: usize = 1;
const DEFAULT_WINDOW: u16 = 128;
/// blast has 2 KiB buffers, each of which starts with a virtio header.
const LARGEST_BLAST_FRAME: u16 = 2048 - 12;
const PROBE_SIZE: u16 = 64;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GuestKind {
    /// DPDK's own virtio driver
    Testpmd,
    /// A driver so light that the switch is the bottleneck
    Blast,
}

#[derive(Clone, clap::Args)]
pub struct Options {
    /// dpdk, ovs, floor, or a strategy with keys for both ports, such as copy or s2h,tenant=t.
    /// The first is the baseline of every ratio
    #[arg(value_name = "CONTENDER", default_values = ["dpdk", "ovs", "copy", "floor"])]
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
    /// blast's frames in flight each way; 1 measures latency
    #[arg(long, default_value_t = DEFAULT_WINDOW, value_parser = clap::value_parser!(u16).range(1..=256))]
    window: u16,
    /// testpmd's virtio-user options, such as packed_vq=1,in_order=0
    #[arg(long, default_value = "queue_size=256")]
    virtio: String,
}

impl Options {
    fn largest_size(&self) -> u16 {
        self.sizes.iter().copied().max().unwrap_or(PROBE_SIZE)
    }
}

/// What was built for this race.
struct Programs {
    vuswitch: PathBuf,
    blast: PathBuf,
    floor: PathBuf,
}

pub fn source_of(program: &str) -> PathBuf {
    root().join(format!("xtask/race/{program}.c"))
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        options.guest != GuestKind::Blast || options.largest_size() <= LARGEST_BLAST_FRAME,
        "blast sends at most {LARGEST_BLAST_FRAME} bytes a frame: use --guest testpmd for larger ones"
    );
    host::require_cores()?;
    let programs = prepare(options)?;

    // From here on a signal only makes the next wait fail, so that everything below is dropped in order.
    process::catch_signals()?;
    let _huge_pages = host::HugePages::reserve()?;
    let mut field = (options.contenders.iter())
        .map(|name| Contender::start(name, options, &programs))
        .collect::<Result<Vec<_>>>()?;
    // The floor's rate depends on little but the distance between the cores, which can change at any moment.
    let probing = Options { guest: GuestKind::Blast, window: DEFAULT_WINDOW, ..options.clone() };
    let mut probe = Contender::start("floor", &probing, &programs)?;
    let _spinners = host::keep_cores_awake()?;

    let mut results = report::Results::new(options);
    for round in 1..=options.rounds {
        eprintln!("round {round} of {}", options.rounds);
        for (row, &size) in options.sizes.iter().enumerate() {
            results.probes.push(probe.sample(PROBE_SIZE)?);
            for (column, contender) in field.iter_mut().enumerate() {
                results.rates[row][column].push(contender.sample(size)?);
            }
        }
    }
    print!("{results}");
    Ok(())
}

fn prepare(options: &Options) -> Result<Programs> {
    let field: Vec<_> = options.contenders.iter().map(|name| Switch::named(name)).collect();
    let mut needed = vec![packages::C_COMPILER];
    if options.guest == GuestKind::Testpmd || field.contains(&Switch::Dpdk) {
        needed.push(packages::TESTPMD);
    }
    if field.contains(&Switch::OpenVswitch) {
        needed.push(packages::OPEN_VSWITCH);
    }
    packages::install(&needed)?;

    let given = std::env::var_os("VUSWITCH").map(PathBuf::from);
    if given.is_none() && field.iter().any(|switch| matches!(switch, Switch::Vuswitch { .. })) {
        command("cargo build --release -p vuswitch").env("CARGO_TARGET_DIR", target_dir()).run()?;
    }
    let folder = target_dir().join("race");
    std::fs::create_dir_all(&folder)?;
    Ok(Programs {
        vuswitch: given.unwrap_or_else(|| target_dir().join("release/vuswitch")),
        blast: compile("blast", &folder)?,
        floor: compile("floor", &folder)?,
    })
}

fn compile(program: &str, folder: &Path) -> Result<PathBuf> {
    let binary = folder.join(program);
    command("cc -O3 -march=native -o").arg(&binary).arg(source_of(program)).run()?;
    Ok(binary)
}
