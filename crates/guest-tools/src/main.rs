//! `vuswitch-guest`: the tools that a guest needs for lanes, RDMA and shared memory.

mod agent;
mod local_socket;
mod mapping;
mod pipe;
mod run;
mod status;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

/// Carries a guest's sockets and RDMA through shared memory to vuswitch
#[derive(Parser)]
#[command(version)]
enum GuestCommand {
    /// Serve the programs of this guest; it needs root
    Agent {
        /// Let this user's RDMA use the engine, as root's does; such a user could corrupt the guest's memory
        #[arg(long, value_name = "USER")]
        rdma_user: Vec<String>,
    },
    /// Run a program with its TCP, UDP and RDMA on lanes, wherever that is possible
    #[command(after_help = "Example:\n  vuswitch-guest run -- curl http://example.org/")]
    Run {
        /// How long a read or a wait polls before it sleeps
        #[arg(long, value_name = "TIME", default_value = "50us", value_parser = humantime::parse_duration)]
        spin: Duration,
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        program: Vec<OsString>,
    },
    /// List each connection's path, and why it took that
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy standard input to a guest on the same shared: port, or from one to standard output; it needs root
    #[command(
        after_help = "Example:\n  vuswitch-guest pipe --listen >file   # it prints its number\n  vuswitch-guest pipe 0 <file"
    )]
    Pipe(pipe::PipeOptions),
}

fn main() -> ExitCode {
    let (outcome, status) = match GuestCommand::parse() {
        GuestCommand::Agent { rdma_user } => (agent::run(&rdma_user), 1),
        GuestCommand::Run { spin, program } => {
            let (error, status) = run::run(spin, &program);
            (Err(error), status)
        }
        GuestCommand::Status { json } => (status::run(json), 1),
        GuestCommand::Pipe(options) => (pipe::run(&options), 1),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("vuswitch-guest: {error:#}");
            status.into()
        },
        |()| ExitCode::SUCCESS,
    )
}
