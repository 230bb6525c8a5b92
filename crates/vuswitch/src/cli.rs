//! The command line. Scripts rely on all of it.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use vuswitch_core::WorkerId;
use vuswitch_core::bridge::DEFAULT_ADDRESSES_PER_PORT;

use crate::spec::{KEYS_HELP, StrategyName};

/// A fast vhost-user switch for virtual machines
#[derive(Parser)]
#[command(version, after_help = "Start with: vuswitch demo")]
pub struct Cli {
    /// The switch's control socket [default: one of this user's, or else the system service's]
    #[arg(long, global = true, value_name = "PATH")]
    pub control: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Send verified frames between two built-in guests, and show the rate
    Demo {
        #[arg(long, value_enum, default_value_t)]
        strategy: StrategyName,
        #[command(flatten)]
        format: Format,
    },
    /// Run the switch in the foreground
    #[command(after_help = format!("Example:\n  vuswitch run --port a.sock --port b.sock,mtu=1500\n\n{KEYS_HELP}"))]
    Run(Run),
    /// List the ports and their counters
    Ports(Format),
    /// List the learned addresses
    Fdb(Format),
    /// Add, remove or change a port of the running switch
    #[command(subcommand)]
    Port(PortCommand),
    /// List the workers and their queues, or add or remove one
    Workers {
        #[command(flatten)]
        format: Format,
        #[command(subcommand)]
        change: Option<WorkersCommand>,
    },
    /// Serve one guest of an s2h port, as another user than the switch
    #[command(after_help = crate::setter::EXAMPLE)]
    Setter(crate::setter::Options),
    /// Watch rates, drops and worker load
    #[command(after_help = crate::top::EXAMPLES)]
    Top,
    /// Add and remove a libvirt domain's ports; libvirt calls this
    #[command(after_help = crate::libvirt_hook::EXAMPLES)]
    LibvirtHook(crate::libvirt_hook::Hook),
    /// Print a shell's completion script
    #[command(after_help = crate::manual::COMPLETIONS_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    #[command(after_help = crate::manual::MAN_EXAMPLES)]
    Man,
}

#[derive(Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args, Clone)]
pub struct Run {
    /// A socket's path, then any keys as ",key=value"; once for each port
    #[arg(long = "port", value_name = "SPEC")]
    pub ports: Vec<String>,
    /// How frames reach the guests of ports that name no strategy
    #[arg(long, value_enum, default_value_t)]
    pub strategy: StrategyName,
    /// How many threads move frames
    #[arg(long, value_name = "N|auto", default_value = "1", value_parser = parse_workers)]
    pub workers: Workers,
    /// How many addresses the switch learns for one port
    #[arg(long, value_name = "N", default_value_t = DEFAULT_ADDRESSES_PER_PORT as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub addresses_per_port: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workers {
    Fixed(u8),
    Auto,
}

fn parse_workers(text: &str) -> Result<Workers, &'static str> {
    match text.parse() {
        Ok(count @ 1..) => Ok(Workers::Fixed(count)),
        _ if text.eq_ignore_ascii_case("auto") => Ok(Workers::Auto),
        _ => Err("use a number from 1 to 255, or auto"),
    }
}

#[derive(Subcommand)]
pub enum PortCommand {
    /// Add a port; it is no error if it exists with the same settings
    #[command(after_help = format!("Example:\n  vuswitch port add d.sock,priority=high\n\n{KEYS_HELP}"))]
    Add { spec: String },
    /// Show a port's settings and counters, or what to paste into a VMM
    #[command(after_help = crate::show::EXAMPLES)]
    Show(crate::show::Show),
    /// Disconnect a port and remove it
    Remove { name: String },
    /// Change a port's keys
    #[command(after_help = format!("Example:\n  vuswitch port set a send-rate=100mbit\n\n{KEYS_HELP}"))]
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
