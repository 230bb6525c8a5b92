//! Carries out a command line.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use super::arguments::{Cli, Command, FdbCommand, PortCommand, WorkersCommand};
use super::output::print;
use super::reports::{self, list};
use super::{capture, completions, demo, events, exec, libvirt_hook, manual, show, tables, top, wait};
use crate::api::SwitchBuilder;
use crate::config::{Config, Options};
use crate::control::{self, RefusalCode, Request, RequestRefusal};
use crate::custom::Strategy;
use crate::daemon;
use crate::keys::{SpecContext, split_settings};
use crate::text::printable;

/// The whole `vuswitch` command, for a program's `main`.
pub fn run_command_line() -> ExitCode {
    run_with_builder(SwitchBuilder::default())
}

/// Like [`run_command_line`], with one more choice for `--strategy` and `strategy=`.
///
/// `make` is called each time that a receive queue starts, on a thread that is not confined.
pub fn run_command_line_with<S: Strategy>(
    name: &'static str,
    make: impl Fn() -> S + Send + Sync + 'static,
) -> ExitCode {
    run_with_builder(SwitchBuilder::default().strategy(name, make))
}

fn run_with_builder(builder: SwitchBuilder) -> ExitCode {
    let cli = Cli::parse_with(std::env::args_os(), &builder.strategy_names()).unwrap_or_else(|error| error.exit());
    if let Command::Exec(options) = cli.command {
        return exec::run(cli.control.as_deref(), options).unwrap_or_else(|(error, status)| fail(&error, status));
    }
    // Setters and gateways run the binary that runs now, even if its file has been replaced.
    match run(cli, builder.setter_program("/proc/self/exe").confine_workers()) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output has seen enough.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => fail(&error, 1),
    }
}

fn fail(error: &anyhow::Error, status: u8) -> ExitCode {
    let _ = writeln!(io::stderr(), "vuswitch: {}", printable(&format!("{error:#}")));
    status.into()
}

fn run(Cli { control, command }: Cli, builder: SwitchBuilder) -> Result<()> {
    let custom_strategies = &builder.strategy_names();
    let control = control.as_deref();
    let change = |request| control::ask(control, &request).map(drop);
    match command {
        Command::Demo { strategy, format } => demo::run(builder, strategy, format.json),
        Command::Run(options) => daemon::run(&options, control, builder),
        Command::Setter(options) => crate::setter::run(options),
        Command::Gateway { .. } => vuswitch_gateway::run_child().context("the gateway failed"),
        Command::MakeTap { .. } => Ok(vuswitch_host_ports::run_tap_helper()?),
        Command::Exec(_) => unreachable!("it has statuses of its own"),
        Command::Doctor(selection) => reports::doctor(control, &selection),
        Command::Status(format) => reports::status(control, &format),
        Command::Events(format) => events::run(control, &format),
        Command::Wait(flags) => wait::run(control, flags),
        Command::Capture { name, write, count } => capture::run(control, name, &write, count),
        Command::Check { file } => {
            let flags = Options { custom_strategies: custom_strategies.to_vec(), ..Options::default() };
            let ports = Config::load(&file, &flags, &[])?.ports.len();
            print(&format!("{file:?} is valid, with {ports} port{}", if ports == 1 { "" } else { "s" }))
        }
        Command::Upgrade { binary } => {
            let answer =
                control::ask(control, &Request::Upgrade { binary: binary.map(std::path::absolute).transpose()? })?;
            let version = answer["version"].as_str().unwrap_or("?");
            let pause = answer["pause_seconds"].as_f64().unwrap_or(0.0);
            print(&format!("version {version} has taken over, after a pause of {:.1} ms", pause * 1e3))
        }
        Command::Reload => change(Request::Reload),
        Command::CanTakeOver => {
            daemon::answer_takeover_question(|arguments| match Cli::parse_with(arguments, custom_strategies)?.command {
                Command::Run(flags) => Ok(flags),
                _ => bail!("only `run` can be upgraded"),
            })
        }
        Command::Ports(selection) => reports::ports(control, &selection),
        Command::Fdb { change: Some(FdbCommand::Flush { port }), .. } => change(Request::FdbFlush { port }),
        Command::Fdb { format, change: None } => list(control, &Request::Fdb, &format, tables::addresses),
        Command::Leases(format) => list(control, &Request::Leases, &format, tables::leases),
        Command::Port(PortCommand::Add { spec }) => {
            change(Request::PortAdd { spec, directory: std::env::current_dir().ok() })
        }
        Command::Port(PortCommand::Remove { name, if_exists }) => match change(Request::PortRemove { name }) {
            Err(error) if if_exists && RequestRefusal::of(&error).code == RefusalCode::NotFound => Ok(()),
            outcome => outcome,
        },
        Command::Port(PortCommand::Set { name, settings }) => {
            change(Request::PortSet { name, settings: SpecContext::default().resolve_all(&split_settings(&settings)) })
        }
        Command::Workers { format, change: None } => list(control, &Request::Workers, &format, tables::workers),
        Command::Workers { change: Some(WorkersCommand::Add { cpu }), .. } => {
            print(&format!("added worker {}", control::ask(control, &Request::WorkersAdd { cpu })?["worker"]))
        }
        Command::Workers { change: Some(WorkersCommand::Remove { number }), .. } => {
            change(Request::WorkersRemove { worker: number })
        }
        Command::Port(PortCommand::Show(options)) => show::run(control, &options),
        Command::Top => top::run(control),
        Command::LibvirtHook(hook) => libvirt_hook::run(control, &hook),
        Command::Completions { shell } => completions::script(Cli::command_with(custom_strategies), shell),
        Command::CompletePorts { typed } => completions::port_names(control, &typed),
        Command::Man { page } => manual::run(Cli::command_with(custom_strategies), page),
    }
}
