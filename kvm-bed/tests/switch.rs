//! The daemon's remap strategy on each supported kernel. All tests share one boot of each; most checks
//! are in `src/bin/scenes`.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use vuswitch_kvm_bed::{DebianKernel, EmulatedHost, KernelSeries, Transcript};

/// Makes a test of each group of scenes, with the helper's parameters and the number of scenes in it.
macro_rules! scenes {
    ($($name:ident: $parameters:literal, $filter:literal, $count:literal;)+) => {
        const SCENES: &[(&str, &str)] = &[$(($parameters, $filter)),+];
        $(
            #[test]
            #[ignore = "slow: cargo xtask test --all"]
            fn $name() -> Result<()> {
                on_each_kernel($filter, |output| assert!(output.contains(concat!("ok. ", $count, " passed")), "{output}"))
            }
        )+
    };
}

scenes! {
    kvm_guests_swap_portably_at_a_fault_a_page_and_see_only_frames: "", "strangers_swap_portably", 1;
    kvm_guests_swap_in_place_at_one_flush_a_batch_and_see_only_frames: "in_place=1", "strangers_swap_in_place", 1;
    one_tenants_pages_arrive_whole_and_uncopied: "in_place=1", "one_tenants_pages_move_whole", 1;
    what_must_not_be_swapped_is_copied_and_counted: "", "drivers::", 8;
}

const RACE: &str = "
    cd /tmp
    vuswitch run --control control --strategy remap --port a --port b 2>log &
    until vuswitch ports --control control >/dev/null 2>&1; do sleep 0.1; done
    echo '9014 100 8' | paged-blast a b
    vuswitch ports --control control
    kill $!
    wait";

fn boot(series: KernelSeries) -> Result<Transcript> {
    let kernel = DebianKernel::fetch(series, Path::new(env!("CARGO_TARGET_TMPDIR")))?;
    let mut machine = EmulatedHost::new(&kernel)?;
    let programs = [env!("CARGO_BIN_EXE_scenes"), "/usr/bin/qemu-system-x86_64"].map(Path::new);
    for program in programs.into_iter().chain([&*vuswitch_suite::example("paged-blast")]) {
        machine.add_program(program)?;
    }
    machine.add_program(vuswitch_suite::binary())?;
    machine.add_guest_rom()?;

    for (parameters, filter) in SCENES {
        let scenes = "VUSWITCH=/usr/local/bin/vuswitch VUSWITCH_STRATEGIES=remap scenes --test-threads=1 --color=never";
        machine.step(filter, &format!("load_helper {parameters}; {scenes} {filter}"));
    }
    machine.step("demo", "load_helper; vuswitch demo --strategy remap --json");
    machine.step("race", RACE);
    machine.step("unload", "unload kvm_helper");
    let transcript = machine.run()?;
    println!("{transcript}");
    Ok(transcript)
}

fn boots() -> impl Iterator<Item = Result<&'static Transcript>> {
    static BOOTS: LazyLock<[Result<Transcript>; 2]> = LazyLock::new(|| KernelSeries::ALL.map(boot));
    BOOTS.iter().map(|boot| boot.as_ref().map_err(|error| anyhow!("{error:#}")))
}

fn on_each_kernel(step: &str, check: impl Fn(&str)) -> Result<()> {
    boots().try_for_each(|boot| boot?.passed(step).map(&check))
}

#[test]
#[ignore = "slow: cargo xtask test --all"]
fn the_demo_swaps() -> Result<()> {
    boots().try_for_each(|boot| {
        let report: Value = serde_json::from_str(boot?.passed("demo")?)?;
        let count = |name| report[name].as_u64().context("a count is missing");
        assert!((1..count("frames")?).contains(&count("swapped")?), "{report}");
        Ok(())
    })
}

#[test]
#[ignore = "slow: cargo xtask test --all"]
fn the_races_guests_get_their_frames_by_swaps_which_the_table_of_ports_shows() -> Result<()> {
    on_each_kernel("race", |output| {
        assert!(output.lines().nth(1).is_some_and(|answer| answer.ends_with(" 0 0")), "{output}");
        let swaps = output.split_once("SWAPPED").map_or("", |(_, table)| table);
        assert_eq!(swaps.matches(" portable  -").count(), 2, "{output}");
    })
}

#[test]
#[ignore = "slow: cargo xtask test --all"]
fn the_kernel_never_warns_and_no_area_is_left() -> Result<()> {
    on_each_kernel("unload", |_| {})?;
    boots().try_for_each(|boot| boot?.kernel_was_content())
}
