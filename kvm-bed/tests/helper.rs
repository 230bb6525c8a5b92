//! `kvm-helper` on each supported kernel. All tests share one boot of each; the checks are in `programs/`.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use vuswitch_kvm_bed::{DebianKernel, EmulatedHost, KernelSeries, Transcript};

const STRESS: &str = "time check spinning_guests_never_see_a_stale_page";

/// Makes a test of each check in `programs/`, grouped by the commands that prepare for it.
macro_rules! checks {
    ($($set_up:literal => [$($name:ident),+ $(,)?])+) => {
        const CHECKS: &[(&str, &[&str])] = &[$(($set_up, &[$(stringify!($name)),+])),+];
        $($(
            #[test]
            fn $name() -> Result<()> {
                on_each_kernel(|boot| boot.passed(stringify!($name)).map(drop))
            }
        )+)+
    };
}

checks! {
    "load_helper quota_mib=16" => [
        the_first_mapping_fixes_an_areas_size,
        new_pages_are_zeroed,
        a_user_cannot_exceed_the_quota,
        pages_are_charged_to_the_openers_cgroup_until_they_are_freed,
        an_area_above_the_cgroups_limit_is_refused_and_leaves_nothing,
        a_bad_attach_is_refused,
        a_vmm_cannot_move_or_remove_the_pages_of_an_attached_area,
        a_detached_area_takes_its_present_pages_out_of_the_view,
        a_swap_changes_every_mapping_of_the_areas_and_not_the_view,
        a_slot_out_of_range_or_repeated_refuses_the_batch,
        a_foreign_descriptor_or_an_area_swapped_with_itself_is_refused,
        an_oversized_or_malformed_batch_is_refused,
        a_pinned_or_misnamed_page_stays_while_the_rest_are_swapped,
        a_new_switch_finds_every_page_after_one_is_killed_in_mid_swap,
        swaps_that_name_the_areas_in_opposite_orders_do_not_deadlock,
        a_portable_batch_costs_a_fault_a_page_and_a_flush_a_run,
    ]
    "load_helper in_place=1" => [
        an_in_place_batch_costs_no_fault_and_one_flush,
        a_page_that_the_vmm_touched_or_pinned_is_not_swapped_in_place,
        a_slot_whose_writes_are_logged_is_refused,
        the_in_place_path_follows_a_moved_area_and_a_restarted_switch,
        a_leaf_that_does_not_come_from_the_area_is_left_alone,
        an_area_whose_vmm_has_died_can_still_be_swapped,
    ]
    "unload_kvm; load_kvm tdp_mmu=0; load_helper in_place=1" => [
        without_the_tdp_mmu_swaps_are_portable,
    ]
}

fn boot(series: KernelSeries) -> Result<Transcript> {
    let kernel = DebianKernel::fetch(series, Path::new(env!("CARGO_TARGET_TMPDIR")))?;
    let mut machine = EmulatedHost::new(&kernel)?;
    let mut sources = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/programs"))? {
        sources.extend(Some(entry?.path()).filter(|path| path.extension().is_some_and(|end| end == "c")));
    }
    machine.add_c_program("check", &sources)?;

    machine.step("portable stress", &format!("load_helper; {STRESS}"));
    machine.step("in-place stress", &format!("load_helper in_place=1; {STRESS}"));
    machine.step("control", &format!("load_helper --without-flush in_place=1; {STRESS}"));
    for (set_up, names) in CHECKS {
        machine.step(set_up, set_up);
        for name in *names {
            machine.step(name, &format!("check {name}"));
        }
    }
    machine.step("unload", "unload_kvm");
    let transcript = machine.run()?;
    println!("{transcript}");
    Ok(transcript)
}

fn on_each_kernel(test: impl Fn(&Transcript) -> Result<()>) -> Result<()> {
    static BOOTS: LazyLock<[Result<Transcript>; 2]> = LazyLock::new(|| KernelSeries::ALL.map(boot));
    BOOTS.iter().try_for_each(|boot| test(boot.as_ref().map_err(|error| anyhow!("{error:#}"))?))
}

/// The number after `name=` in the stress's report.
fn figure(report: &str, name: &str) -> Result<u32> {
    let value = report.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    Ok(value.with_context(|| format!("no {name} in: {report}"))?.parse()?)
}

/// A stress proves nothing unless it took its path and both guests looked.
fn check_stress(report: &str, path: &str) -> Result<()> {
    assert_eq!(figure(report, "batches")?, 10_000, "{report}");
    assert!(figure(report, path)? >= 5_000, "{report}");
    assert!(figure(report, "first_checks")?.min(figure(report, "second_checks")?) >= 500, "{report}");
    Ok(())
}

#[test]
fn spinning_guests_see_no_stale_page_on_the_portable_path() -> Result<()> {
    on_each_kernel(|boot| {
        let report = boot.passed("portable stress")?;
        assert_eq!(figure(report, "in_place")?, 0, "the in-place path must be off by default");
        check_stress(report, "portably")
    })
}

#[test]
fn spinning_guests_see_no_stale_page_on_the_in_place_path() -> Result<()> {
    on_each_kernel(|boot| check_stress(boot.passed("in-place stress")?, "in_place"))
}

#[test]
fn a_helper_built_without_the_flush_fails_the_stress() -> Result<()> {
    on_each_kernel(|boot| {
        let (status, report) = boot.finished("control")?;
        assert!(status != 0 && figure(report, "stale")? > 0, "{report}");
        Ok(())
    })
}

#[test]
fn no_area_view_or_vm_is_left_to_keep_a_module_loaded() -> Result<()> {
    on_each_kernel(|boot| {
        CHECKS.iter().try_for_each(|(set_up, _)| boot.passed(set_up).map(drop))?;
        boot.passed("unload").map(drop)
    })
}

#[test]
fn the_kernel_never_warns() -> Result<()> {
    on_each_kernel(Transcript::kernel_was_content)
}
