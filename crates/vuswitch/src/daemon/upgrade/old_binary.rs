//! The old binary's half of an upgrade.

use std::convert::Infallible;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use tracing::info;
use vuswitch_port_runtime::FdExporter;

use super::exec::{AddressSpaceChild, exec};
use super::handover::{CONSENT, Handover, Question, SavedDaemon, VARIABLE, VERSION};
use super::resources::DaemonResources;
use crate::api::handover::{SavedSwitch, export};
use crate::api::{PortSet, Switch};
use crate::config::Options;
use crate::daemon::origins::PortOrigins;
use crate::keys::{AttachmentKind, PortSpec, STRATEGY, StoredPort, StrategyName, quoted};

const LONGEST_QUESTION: Duration = Duration::from_secs(10);

/// Returns only if the upgrade fails, with the switch running as before.
pub fn hand_over(
    switch: &Switch,
    options: &Options,
    origins: &PortOrigins,
    resources: &DaemonResources,
    binary: Option<PathBuf>,
    client: BorrowedFd<'_>,
) -> Result<Infallible> {
    let binary =
        binary.or(resources.binary.clone()).context("the switch's own file is not known; name one with --binary")?;
    let ports = switch.port_set();
    ask(&ports, options, &binary).with_context(|| format!("{binary:?} cannot take over"))?;
    info!("upgrading to {binary:?}");
    resources.log.flush();

    let (configured, as_configured) = origins.save_config();
    // The new binary cannot attach a swap area while the old address space has the helper's view.
    let has_remap = ports.specs().any(|spec| spec.attachment.strategy == StrategyName::Remap);
    let has_view = has_remap && vuswitch_strategy_remap::is_helper_loaded();
    let keep_address_space = || if has_view { None } else { AddressSpaceChild::start() };
    let run_binary = |child: Option<AddressSpaceChild>, switch: SavedSwitch, mut exporter: FdExporter| {
        let mut saved = SavedDaemon {
            options: options.into(),
            configured,
            as_configured,
            named_vlans: switch.named_vlans,
            loose_ends: Some(switch.wire_ends),
            workers: switch.workers,
            ports: switch.ports,
            control: resources.control.1.save(&resources.control.0, &mut exporter),
            metrics: resources.metrics.as_ref().map(|listener| exporter.keep(listener)),
            client: exporter.keep(client),
            descriptors: exporter.0,
            holder: child.as_ref().map(|child| child.pid.as_raw_pid()),
            dying_setters: vuswitch_port_runtime::unreaped_children(),
            held_at: switch.held_at,
        };
        saved.descriptors.sort_unstable();
        saved.descriptors.dedup();
        let file = Handover::write(&saved, &switch.backlogs)?;
        saved.descriptors.push(file.as_raw_fd());
        let variable = (VARIABLE, format!("{}:{}", std::process::id(), file.as_raw_fd()));
        // SAFETY: `export` keeps the ports' threads from closing anything, and the other owners are borrowed here.
        Err(unsafe { exec(&binary, variable, &saved.descriptors) }).with_context(|| format!("cannot run {binary:?}"))
    };
    export(switch, keep_address_space, run_binary)?
}

/// Runs the new binary beside the old, and has it read all that it would have to understand.
fn ask(ports: &PortSet, options: &Options, binary: &Path) -> Result<()> {
    let with_strategy = |spec: &Arc<PortSpec>| {
        // With its defaults, so that a binary that lacks one of their keys refuses.
        let mut port = StoredPort { settings: spec.given.0.clone(), ..spec.to_stored() };
        if spec.attachment.kind == AttachmentKind::VhostUser {
            port.settings.insert(STRATEGY.info.name.to_owned(), spec.attachment.strategy.to_string());
        }
        port
    };
    let question = Question {
        version: VERSION,
        arguments: std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect(),
        options: options.into(),
        ports: ports.specs().map(with_strategy).collect(),
    };
    // Files, not pipes, so that a program that neither reads nor ends cannot make us wait.
    let file = || memfd_create("vuswitch-question", MemfdFlags::CLOEXEC).map(std::fs::File::from);
    let mut input = file()?;
    let mut output = file()?;
    input.write_all(&serde_json::to_vec(&question)?)?;
    input.rewind()?;
    let mut command = Command::new(binary);
    command.arg("can-take-over").stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = command.spawn()?;
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > LONGEST_QUESTION || output.metadata()?.len() > 1 << 20 {
            child.kill()?;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    let mut said = Vec::new();
    output.rewind()?;
    output.take(4096).read_to_end(&mut said)?;
    let status = child.wait()?;
    let said = String::from_utf8_lossy(&said);
    ensure!(
        status.success() && said.trim() == CONSENT,
        "it said {} ({status}); name a vuswitch that is no older",
        quoted(said.trim())
    );
    Ok(())
}
