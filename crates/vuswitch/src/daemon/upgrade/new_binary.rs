//! The new binary's half of an upgrade.

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tracing::{Level, info};
use vuswitch_gateway::LeaseStore;
use vuswitch_port_runtime::SocketFile;

use super::exec::AddressSpaceChild;
use super::handover::{CONSENT, Handover, Question, VERSION};
use super::resources::{DaemonResources, hide_metrics};
use crate::api::handover::{ImportedSwitch, SavedSwitch, import};
use crate::api::{Switch, SwitchBuilder};
use crate::config::{Config, Options, RunFlags};
use crate::control::result_line;
use crate::daemon::origins::PortOrigins;
use crate::daemon::state::{SavedCommands, StateFile, spec_of_saved};
use crate::keys::PortSpec;
use crate::logging;

pub fn answer_takeover_question(parse_flags: impl FnOnce(Vec<String>) -> Result<RunFlags>) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct QuestionVersion {
        version: u32,
    }
    let question = std::io::read_to_string(std::io::stdin())?;
    let QuestionVersion { version } = serde_json::from_str(&question)?;
    ensure!(version == VERSION, "it reads version {VERSION} of the handover, not {version}");
    let Question { arguments, options, ports, .. } = serde_json::from_str(&question)?;
    let arguments = parse_flags(arguments)?;
    let options = options.restore(&arguments.options.custom_strategies)?;
    flagged_ports(&arguments, &options)?;
    load_state(&arguments, &options)?;
    arguments.state.clone().map(|path| LeaseStore::open(StateFile::new(path).lease_file())).transpose()?;
    let context = options.spec_context(None);
    for port in &ports {
        PortSpec::from_stored(port, &context)?;
    }
    Ok(writeln!(std::io::stdout(), "{CONSENT}")?)
}

pub fn flagged_ports(arguments: &RunFlags, options: &Options) -> Result<Vec<PortSpec>> {
    let context = options.spec_context(None);
    arguments.ports.iter().map(|text| Ok(PortSpec::parse(text, &context)?)).collect()
}

fn load_state(arguments: &RunFlags, options: &Options) -> Result<SavedCommands> {
    let Some(path) = &arguments.state else { return Ok(SavedCommands::default()) };
    StateFile::new(path.clone()).load(&options.spec_context(None))
}

pub struct Takeover {
    pub switch: Switch,
    pub options: Options,
    pub origins: PortOrigins,
    pub resources: DaemonResources,
    pub client: UpgradeClient,
}

/// Whoever asked for the upgrade, and waits for the answer.
pub struct UpgradeClient {
    socket: UnixStream,
    pause: Duration,
}

pub fn take_over(
    Handover { saved, backlogs, mut inherited }: Handover,
    arguments: &RunFlags,
    builder: impl FnOnce(&Options) -> SwitchBuilder,
) -> Result<Takeover> {
    let address_space = saved.holder.and_then(AddressSpaceChild::inherit);
    let options = saved.options.restore(&arguments.options.custom_strategies)?;
    let log = logging::start_as(options.log_format.unwrap_or_default(), Level::INFO)?;
    let saved_switch = SavedSwitch {
        workers: saved.workers,
        ports: saved.ports,
        backlogs,
        wire_ends: saved.loose_ends.unwrap_or_else(|| peers_in_files(arguments, &options)),
        named_vlans: saved.named_vlans,
        held_at: saved.held_at,
    };
    let metrics = saved.metrics.map(|listener| inherited.claim(listener)).transpose()?.map(Into::into);
    let builder = hide_metrics(builder(&options), metrics.as_ref())?;
    let ImportedSwitch { switch, pause, lost } = import(builder, saved_switch, &mut inherited)?;

    let running = switch.port_set();
    let in_config: HashSet<_> =
        saved.configured.iter().filter(|&name| !saved.as_configured.contains_key(name)).collect();
    let unchanged = running.specs().filter(|spec| in_config.contains(&spec.name)).map(|spec| Ok(PortSpec::clone(spec)));
    let changed = saved.as_configured.values().map(|port| spec_of_saved(port, &running.context));
    let config = unchanged.chain(changed).collect::<Result<_>>()?;
    let mut origins = PortOrigins::new(flagged_ports(arguments, &options)?, config)?;
    origins.failed.extend(lost);
    origins.adopt(&running, load_state(arguments, &options)?.changes)?;

    let control = SocketFile::resume(saved.control, &mut inherited)?;
    let client = UpgradeClient { socket: inherited.claim(saved.client)?.into(), pause };
    drop(inherited);
    drop(address_space);
    for pid in saved.dying_setters {
        vuswitch_port_runtime::reap_in_background(pid);
    }
    Ok(Takeover { switch, options, origins, resources: DaemonResources::new(control, metrics, log), client })
}

impl UpgradeClient {
    pub fn report_success(mut self) {
        let version = env!("CARGO_PKG_VERSION");
        info!("version {version} has taken over, after a pause of {:.1?}", self.pause);
        let answer = result_line(json!({ "version": version, "pause_seconds": self.pause.as_secs_f64() }));
        // The client may have left.
        let _ = self.socket.write_all(answer.as_bytes());
    }
}

/// For a binary that did not say which wires are loose. Those whose other end runs are whole all the same.
fn peers_in_files(arguments: &RunFlags, options: &Options) -> BTreeSet<String> {
    let config = arguments.config.iter().flat_map(|path| Config::load(path, options, &[]));
    let changes = load_state(arguments, options).into_iter().flat_map(|state| state.changes);
    let configured = config.flat_map(|config| config.ports).filter_map(|spec| spec.policy.peer);
    configured.chain(changes.filter_map(|change| Some(change.port?.peer()?.to_owned()))).collect()
}
