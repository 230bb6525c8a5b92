//! Shell completions, made from the command line's definition. They ask the switch for its ports.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use clap::{Arg, Command};
use clap_complete::Shell;

use super::output::print;
use crate::api::PortRow;
use crate::control::{self, Request};
use crate::keys::all_keys;

pub const EXAMPLES: &str = "\
Examples:
  source <(vuswitch completions bash)
  vuswitch completions fish >~/.config/fish/completions/vuswitch.fish";

/// The generator knows only fixed values, so this one stands for the ports until the script is written.
const PORTS: &str = "@PORTS@";
/// A shell waits no longer for a switch that is stopped.
const PATIENCE: Duration = Duration::from_secs(2);

/// `words` is the shell's way to name what has been typed.
fn ask(words: &str) -> String {
    format!("vuswitch complete-ports -- {words} 2>/dev/null")
}

fn offer_values(command: Command) -> Command {
    let offer = |argument: Arg| match argument.get_id().as_str() {
        "name" | "names" | "port" => argument.value_parser([PORTS]),
        "settings" => argument.value_parser(PossibleValuesParser::new(keys())),
        _ => argument,
    };
    command.mut_args(offer).mut_subcommands(offer_values)
}

fn keys() -> impl Iterator<Item = String> {
    all_keys().map(|key| format!("{}=", key.name))
}

pub fn script(command: Command, shell: Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut offer_values(command), "vuswitch", &mut script);
    let script = String::from_utf8(script)?;
    let script = match shell {
        Shell::Zsh => script.replace(&format!("({PORTS})"), &format!("{{compadd -- $({})}}", ask("${(z)BUFFER}"))),
        Shell::Fish => {
            // Its generator leaves out positional arguments.
            let after = |commands, values| {
                format!("complete -c vuswitch -f -n '__fish_seen_subcommand_from {commands}' -a '{values}'\n")
            };
            let ports = format!("({})", ask("(commandline -opc)"));
            script.replace(PORTS, &ports)
                + &after("wait ports doctor capture show set remove", ports.clone())
                + &after("set", Vec::from_iter(keys()).join(" "))
        }
        _ => script.replace(PORTS, &format!("$({})", ask(r#""${COMP_WORDS[@]}""#))),
    };
    print(script.trim_end())
}

/// Shells expand what they complete, so a name that could be more than text to them is left out.
pub fn port_names(control: Option<&Path>, typed: &[String]) -> Result<()> {
    std::thread::spawn(|| {
        std::thread::sleep(PATIENCE);
        std::process::exit(1)
    });
    let mut words = typed.iter().flat_map(|word| word.splitn(2, '=')).filter(|word| !word.is_empty());
    let control = words.find(|&word| word == "--control").and_then(|_| words.next()).map(Path::new).or(control);
    let (ports, _): (Vec<PortRow>, _) = control::open(control, &Request::Ports)?;
    let is_plain = |name: &String| name.chars().all(|it| it.is_alphanumeric() || "._-+/@".contains(it));
    print(&Vec::from_iter(ports.into_iter().map(|port| port.name).filter(is_plain)).join("\n"))
}
