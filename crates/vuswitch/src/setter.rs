//! `vuswitch setter`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use tracing::Level;
use vuswitch_port_runtime::Endpoint;
use vuswitch_strategy_s2h::setter::{run_child, run_external};

use crate::keys::parse_group;
use crate::logging;

pub const EXAMPLE: &str = "\
Example:
  vuswitch run --port /run/vuswitch/a.sock,strategy=s2h,setter=external,group=vms
  vuswitch setter --switch /run/vuswitch/a.sock --socket vm.sock    # as the VM's user; QEMU connects to vm.sock";

#[derive(Args)]
pub struct SetterOptions {
    /// The socket of a port that has setter=external
    #[arg(long, value_name = "PATH", required_unless_present = "child")]
    switch: Option<PathBuf>,
    /// The vhost-user socket, for the VMM
    #[arg(long, value_name = "PATH", required_unless_present = "child")]
    socket: Option<PathBuf>,
    /// Connect to the VMM's socket, instead of listening
    #[arg(long, conflicts_with = "group")]
    connect: bool,
    /// Who else may connect to the socket
    #[arg(long, value_parser = parse_group)]
    group: Option<u32>,
    /// Move frames under SCHED_FIFO
    #[arg(long)]
    fifo: bool,
    #[arg(long, hide = true, conflicts_with_all = ["switch", "socket"])]
    child: bool,
}

pub fn run(options: SetterOptions) -> Result<()> {
    let (Some(switch), Some(socket)) = (options.switch, options.socket) else {
        vuswitch_sandbox::unblock_stop_signals()?;
        return run_child(options.fifo).context("the setter failed");
    };
    let endpoint =
        if options.connect { Endpoint::connect(&socket)? } else { Endpoint::listen(&socket, options.group)? };
    run_external(&switch, endpoint, options.fifo, || logging::start(Level::INFO)).context("the setter failed")
}
