//! A switch and two built-in guests, over real vhost-user sockets.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tracing::Level;
use vuswitch_guest_driver::{AREA_DEVICE, Guest, GuestConfig, traffic};

use super::output::print;
use super::show::{self, GuestDevice};
use crate::api::SwitchBuilder;
use crate::keys::StrategyName;
use crate::logging;

const LONGEST_FRAME: usize = 9014;
const FRAME_SIZES: [usize; 4] = [64, 512, 1514, LONGEST_FRAME];
const TIME_A_SIZE: Duration = Duration::from_millis(500);

pub fn run(builder: SwitchBuilder, strategy: StrategyName, json: bool) -> Result<()> {
    let _log = logging::start(Level::WARN)?;
    let folder = tempfile::Builder::new().prefix("vuswitch-").tempdir().context("set TMPDIR to a writable folder")?;
    let switch = builder.default_strategy(strategy.name()).start()?;
    let connect = |name: &str| -> Result<Guest> {
        let path = folder.path().join(name);
        switch.add(&path.to_str().context("set TMPDIR to a folder whose path is UTF-8")?.replace(',', ",,"))?;
        Guest::connect(path, guest_config(strategy)?).context("a built-in guest cannot connect")
    };
    let mut a = connect("a.sock")?;
    let mut b = connect("b.sock")?;

    let say = |text: &str| if json { Ok(()) } else { print(text) };
    say(&format!("Two built-in guests exchange frames through the {strategy} strategy, and check every byte.\n"))?;
    let mut frames = 0;
    let mut lost = 0;
    let mut corrupt = 0;
    for size in FRAME_SIZES {
        let report = traffic::exchange(&mut a, &mut b, size, TIME_A_SIZE).context("a built-in guest failed")?;
        let rate = report.frames_per_second();
        say(&format!("{size:6} B  {:6.2} million frames/s  {:6.1} Gbit/s", rate / 1e6, rate * size as f64 * 8e-9))?;
        frames += report.frames;
        lost += report.lost;
        corrupt += report.corrupt + report.foreign;
    }
    let swapped: u64 = switch.ports().iter().flat_map(|port| port.swapped.values()).sum();
    if json {
        print(&json!({ "frames": frames, "lost": lost, "corrupt": corrupt, "swapped": swapped }).to_string())?;
    }
    say(&format!("\n{frames} frames, {lost} lost, {corrupt} corrupt."))?;
    if strategy == StrategyName::Remap {
        say(&match swapped {
            0 => format!("All were copied: swapping needs the kvm-helper module, and access to {AREA_DEVICE}."),
            _ => format!("{swapped} were delivered by swapping pages, and the rest copied."),
        })?;
    }
    ensure!(frames > 0 && lost == 0 && corrupt == 0, "the demo's frames did not all arrive intact");
    if json { Ok(()) } else { print(&next_steps(strategy)?) }
}

fn guest_config(strategy: StrategyName) -> Result<GuestConfig> {
    let plain = GuestConfig::default().sending(LONGEST_FRAME);
    if strategy != StrategyName::Remap {
        return Ok(plain);
    }
    match GuestConfig::default().paged(LONGEST_FRAME).in_swap_area() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(plain),
        config => config.with_context(|| format!("cannot get a swap area from {AREA_DEVICE}")),
    }
}

fn next_steps(strategy: StrategyName) -> Result<String> {
    let qemu = |name: &str| -> Result<String> {
        let flags = show::qemu(GuestDevice::at(&format!("{name}.sock"))?)?.join(" \\\n    ");
        Ok(format!("  qemu-system-x86_64 -accel kvm -drive file={name}.qcow2,if=virtio \\\n    {flags}"))
    };
    let choice = if strategy == StrategyName::default() { String::new() } else { format!(" --strategy {strategy}") };
    Ok(format!(
        "\nNext, run the switch:\n\n  vuswitch run{choice} --port a.sock --port b.sock\n\n\
         Start a guest on each port, from the same folder and with disk images of yours:\n\n{}\n\n{}\n\n\
         Without KVM, write -accel tcg. `vuswitch port show a --for qemu` prints these flags again.\n\
         Then watch with `vuswitch top` and `vuswitch fdb`.",
        qemu("a")?,
        qemu("b")?
    ))
}
