//! The `vuswitch` command: `arguments` defines it, `commands` carries it out, and the larger commands have a module each.

mod arguments;
mod capture;
mod commands;
mod completions;
mod demo;
mod events;
mod exec;
mod libvirt_hook;
mod manual;
mod output;
mod reports;
mod show;
mod tables;
mod top;
mod wait;

pub use commands::{run_command_line, run_command_line_with};
