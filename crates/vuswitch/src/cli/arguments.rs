//! The command line. Scripts rely on all of it.

use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use vuswitch_core::WorkerId;

use super::output::OutputFormat;
use super::reports::PortSelection;
use super::{completions, exec, libvirt_hook, manual, show, top, wait};
use crate::config::{RunFlags, strategy_parser};
use crate::keys::{StrategyName, all_keys};

/// A fast vhost-user switch for virtual machines
#[derive(Parser)]
#[command(version, after_help = "Start with: vuswitch demo")]
pub struct Cli {
    /// The switch's control socket [default: $VUSWITCH_CONTROL, or else that of your switch or of the system service]
    #[arg(long, global = true, value_name = "PATH")]
    pub control: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// The command line of a program that adds these strategies.
    pub fn command_with(custom_strategies: &[&'static str]) -> clap::Command {
        let offer_all = |argument: clap::Arg| match argument.get_id() == "strategy" {
            true => argument.value_parser(strategy_parser(custom_strategies)),
            false => argument,
        };
        Self::command().mut_subcommands(|command| command.mut_args(offer_all))
    }

    pub fn parse_with(
        arguments: impl IntoIterator<Item = impl Into<std::ffi::OsString> + Clone>,
        custom_strategies: &[&'static str],
    ) -> Result<Self, clap::Error> {
        let mut cli = Self::from_arg_matches(&Self::command_with(custom_strategies).try_get_matches_from(arguments)?)?;
        let from_environment = std::env::var_os("VUSWITCH_CONTROL").filter(|path| !path.is_empty());
        cli.control = cli.control.or(from_environment.map(PathBuf::from));
        if let Command::Run(run) = &mut cli.command {
            run.options.custom_strategies = custom_strategies.to_vec();
        }
        Ok(cli)
    }
}

fn keys_help() -> String {
    let line = |key: &vuswitch_keys::KeyInfo| format!("\n  {:29} {}", format!("{}={}", key.name, key.values), key.help);
    format!("Keys:{}", all_keys().map(line).collect::<String>())
}

#[derive(Subcommand)]
pub enum Command {
    /// Send verified frames between two built-in guests, and show the rate
    Demo {
        #[arg(long, value_parser = strategy_parser(&[]), default_value_t)]
        strategy: StrategyName,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Run the switch in the foreground
    #[command(after_help = format!("Example:\n  vuswitch run --port a.sock --port b.sock,mtu=1500\n\n{}", keys_help()))]
    Run(RunFlags),
    /// Wait until the switch answers, or until ports are in a state
    #[command(after_help = wait::EXAMPLES)]
    Wait(wait::WaitFlags),
    /// Show the version, the uptime, the networks and the problems
    Status(OutputFormat),
    /// Print each change of a port as it happens
    Events(OutputFormat),
    /// List the ports and their counters
    Ports(PortSelection),
    /// List the learned addresses, or forget them
    Fdb {
        #[command(flatten)]
        format: OutputFormat,
        #[command(subcommand)]
        change: Option<FdbCommand>,
    },
    /// List the addresses that gateways have leased
    Leases(OutputFormat),
    /// Add, remove or change a port of the running switch
    #[command(subcommand)]
    Port(PortCommand),
    /// List the workers and their queues, or add or remove one
    Workers {
        #[command(flatten)]
        format: OutputFormat,
        #[command(subcommand)]
        change: Option<WorkersCommand>,
    },
    /// Say why ports carry nothing, and what to do; fail if anything is wrong
    #[command(after_help = "A port whose VM is off is listed, and fails the command only if it is named.")]
    Doctor(PortSelection),
    /// Record a port's frames, in both directions, as pcapng
    #[command(
        after_help = "Examples:\n  vuswitch capture a --write a.pcapng --count 100\n  vuswitch capture a --write - | tshark -r -"
    )]
    Capture {
        name: String,
        /// Where to write, or - for standard output
        #[arg(long, short, value_name = "FILE|-")]
        write: PathBuf,
        /// Stop after this many frames [default: at Ctrl-C]
        #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        count: Option<u64>,
    },
    /// Report each mistake in a config file
    #[command(after_help = "Example:\n  vuswitch check /etc/vuswitch/vuswitch.toml")]
    Check { file: PathBuf },
    /// Read the config file again, and apply what changed in it; fail if any of that fails
    #[command(after_help = "Example:\n  vuswitch reload")]
    Reload,
    /// Replace the running switch's binary, with no guest disconnected and no frame lost
    #[command(after_help = "Example:\n  cargo install --locked --path crates/vuswitch && vuswitch upgrade")]
    Upgrade {
        /// The new binary [default: the file that the switch was started from]
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
    },
    /// Asked by a running switch, before it hands over to this binary
    #[command(hide = true)]
    CanTakeOver,
    /// Serve one guest of an s2h port, as another user than the switch
    #[command(after_help = crate::setter::EXAMPLE)]
    Setter(crate::setter::SetterOptions),
    /// Started by a running switch, for a nat port
    #[command(hide = true)]
    Gateway {
        #[arg(long, required = true)]
        child: bool,
    },
    /// Started by a running switch, for a netns: port
    #[command(hide = true)]
    MakeTap {
        #[arg(long, required = true)]
        child: bool,
    },
    /// Run a command in a network namespace of its own, on a new port
    #[command(after_help = exec::EXAMPLES)]
    Exec(exec::ExecOptions),
    /// Watch rates, drops and worker load
    #[command(after_help = top::EXAMPLES)]
    Top,
    /// Add and remove a libvirt domain's ports; libvirt calls this
    #[command(after_help = libvirt_hook::EXAMPLES)]
    LibvirtHook(libvirt_hook::HookArguments),
    /// Print a shell's completion script
    #[command(after_help = completions::EXAMPLES)]
    Completions { shell: clap_complete::Shell },
    /// Asked by the completion scripts
    #[command(hide = true)]
    CompletePorts { typed: Vec<String> },
    /// Print a man page
    #[command(after_help = manual::EXAMPLES)]
    Man {
        #[arg(value_enum, default_value = "command")]
        page: manual::ManPage,
    },
}

#[derive(Subcommand)]
pub enum FdbCommand {
    /// Forget the learned addresses; no guest can take another's address meanwhile
    Flush {
        /// Only those of this port
        #[arg(long, value_name = "NAME")]
        port: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum PortCommand {
    /// Add a port; it is no error if it exists with the same settings
    #[command(after_help = format!("Example:\n  vuswitch port add d.sock,priority=high\n\n{}", keys_help()))]
    Add { spec: String },
    /// Show a port's settings and counters, or what to paste into a VMM
    #[command(after_help = show::EXAMPLES)]
    Show(show::ShowFlags),
    /// Disconnect a port and remove it
    Remove {
        name: String,
        /// Succeed if there is no such port
        #[arg(long)]
        if_exists: bool,
    },
    /// Change a port's keys
    #[command(after_help = format!("Example:\n  vuswitch port set a send-rate=100mbit\n\n{}", keys_help()))]
    Set {
        name: String,
        #[arg(required = true, value_name = "KEY=VALUE")]
        settings: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum WorkersCommand {
    /// Start another worker
    Add {
        /// Bind it to this CPU
        #[arg(long, value_name = "N")]
        cpu: Option<usize>,
    },
    /// Hand a worker's queues to the others, and end it
    Remove { number: WorkerId },
}
