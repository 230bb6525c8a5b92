//! What a switch starts with: its flags, and its config file.

mod accepted;
mod file;
mod options;
mod syntax;
#[cfg(test)]
mod tests;
mod text;

pub use accepted::AcceptedCopy;
pub use file::Config;
pub use options::{OPTION_KEYS, Options, RunFlags, Workers, parse_log_format, strategy_parser};
