//! Carries out a command line.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::arguments::{Cli, Command, PortCommand, WorkersCommand};
use super::output::{OutputFormat, print};
use super::{capture, demo, libvirt_hook, manual, show, tables, top};
use crate::config::{Config, Options};
use crate::control::{self, Finding, Request};
use crate::daemon;
use crate::text::printable;

/// The whole `vuswitch` command, for a program's `main`.
pub fn run_command_line() -> ExitCode {
    let custom_strategies = &crate::custom::names();
    let cli = Cli::parse_with(std::env::args_os(), custom_strategies).unwrap_or_else(|error| error.exit());
    match run(cli, custom_strategies) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output has seen enough.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "vuswitch: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn run(Cli { control, command }: Cli, custom_strategies: &[&'static str]) -> Result<()> {
    let control = control.as_deref();
    let change = |request| control::ask(control, &request).map(drop);
    match command {
        Command::Demo { strategy, format } => demo::run(strategy, format.json),
        Command::Run(options) => daemon::run(&options, control),
        Command::Setter(options) => crate::setter::run(options),
        Command::Doctor(format) => doctor(control, &format),
        Command::Capture { name, write, count } => capture::run(control, name, &write, count),
        Command::Check { file } => {
            let flags = Options { custom_strategies: custom_strategies.to_vec(), ..Options::default() };
            print(&format!("{file:?} is valid, with {} ports", Config::load(&file, &flags, &[])?.ports.len()))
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
        Command::Ports(format) => list(control, &Request::Ports, &format, tables::ports),
        Command::Fdb(format) => list(control, &Request::Fdb, &format, tables::addresses),
        Command::Port(PortCommand::Add { spec }) => {
            change(Request::PortAdd { spec, directory: std::env::current_dir().ok() })
        }
        Command::Port(PortCommand::Remove { name }) => change(Request::PortRemove { name }),
        Command::Port(PortCommand::Set { name, settings }) => change(Request::PortSet { name, settings }),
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
        Command::Completions { shell } => manual::completions(Cli::command_with(custom_strategies), shell),
        Command::Man => manual::man(Cli::command_with(custom_strategies)),
    }
}

fn list<Row: DeserializeOwned>(
    control: Option<&Path>,
    request: &Request,
    format: &OutputFormat,
    table: fn(&[Row]) -> String,
) -> Result<()> {
    let rows: Value = control::ask(control, request)?;
    if format.json {
        return print(&printable(&serde_json::to_string_pretty(&rows)?));
    }
    let rows: Vec<Row> = serde_json::from_value(rows).context("the switch's answer is not understood; try --json")?;
    print(&printable(&table(&rows)))
}

fn doctor(control: Option<&Path>, format: &OutputFormat) -> Result<()> {
    let answer = control::ask(control, &Request::Doctor)?;
    let findings = Vec::<Finding>::deserialize(&answer).context("the switch's answer is not understood")?;
    let lines: Vec<_> = findings.iter().map(|it| format!("port {}: {}", it.port, it.message)).collect();
    match format.json {
        true => print(&printable(&serde_json::to_string_pretty(&answer)?)),
        false if findings.is_empty() => print("Nothing is wrong."),
        false => print(&printable(&lines.join("\n"))),
    }?;
    ensure!(findings.is_empty(), "problems found: {}", findings.len());
    Ok(())
}
