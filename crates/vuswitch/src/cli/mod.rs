//! The `vuswitch` command: `arguments` defines it, `commands` carries it out, and the larger commands have a module each.

mod arguments;
mod capture;
mod commands;
mod demo;
mod exec;
mod libvirt_hook;
mod manual;
mod output;
mod show;
mod tables;
mod top;

pub use commands::{run_command_line, run_command_line_with};
