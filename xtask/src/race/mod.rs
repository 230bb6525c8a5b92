//! `cargo xtask race`: vuswitch against DPDK, Open vSwitch and the floor.

mod contender;
mod contender_processes;
mod guest;
mod host;
mod host_ports;
mod light_load;
mod namespace;
mod options;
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
pub use options::RaceOptions;
use options::{DEFAULT_FIELD, DEFAULT_WINDOW, GuestKind, HostRace, PROBE_SIZE, RacePrograms};
use switch::SwitchKind;

pub const C_PROGRAMS: [&str; 4] = ["blast", "floor", "kernel", "cold_floor"];
const HELPER: &str = "/dev/kvm-helper";

pub fn source_of(program: &str) -> PathBuf {
    root().join(format!("xtask/race/{program}.c"))
}

pub fn run(options: &RaceOptions) -> Result<()> {
    let sizes = options.guest.sizes();
    ensure!(
        options.sizes.iter().all(|size| sizes.contains(size)),
        "that guest sends frames of {} to {} bytes: choose other --sizes, or another --guest",
        sizes.start(),
        sizes.end()
    );
    ensure!(
        !options.guest.is_like_linux() || options.host.is_none_or(|race| race == HostRace::Tcp),
        "a race of TAP or AF_XDP ports needs --guest blast or --guest testpmd"
    );
    ensure!(options.host != Some(HostRace::Tcp) || options.plot.is_none(), "a race of TCP has no sizes to plot");
    host::require_cores()?;
    let mut options = options.clone();
    if let Some(race) = options.host.filter(|_| options.contenders == DEFAULT_FIELD) {
        options.contenders = race.default_field().iter().map(ToString::to_string).collect();
    }
    if options.sizes.is_empty() {
        let is_like_linux = options.guest.is_like_linux() && options.host.is_none();
        options.sizes = if is_like_linux { vec![66, 1514, 65_226] } else { vec![64, 512, 1514] };
    }
    if !options.gaps.is_empty() {
        // It has no guest, so it answers no request.
        options.contenders.retain(|name| name != "floor");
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
    if !options.gaps.is_empty() {
        return light_load::race(&mut field, options);
    }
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
        kernel: compile("kernel", &folder)?,
        cold_floor: compile("cold_floor", &folder)?,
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
