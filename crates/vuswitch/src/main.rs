//! The `vuswitch` command.

fn main() -> std::process::ExitCode {
    vuswitch::run_command_line()
}
