//! Shell completions and the man page, both made from the command line's definition.

use anyhow::Result;
use clap::Command;
use clap::builder::PossibleValuesParser;
use clap_complete::Shell;
use clap_mangen::Man;

use super::output::print;
use crate::keys::all_keys;

pub const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(vuswitch completions bash)
  vuswitch completions fish >~/.config/fish/completions/vuswitch.fish";

pub const MAN_EXAMPLES: &str = "Example:\n  vuswitch man | man -l -";

pub fn completions(command: Command, shell: Shell) -> Result<()> {
    let keys = PossibleValuesParser::new(all_keys().map(|key| format!("{}=", key.name)));
    let offer_keys = |set: Command| set.mut_arg("settings", |settings| settings.value_parser(keys));
    let mut command = command.mut_subcommand("port", |port| port.mut_subcommand("set", offer_keys));
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "vuswitch", &mut script);
    print(String::from_utf8(script)?.trim_end())
}

/// One page for all the commands.
pub fn man(command: Command) -> Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let man = Man::new(command.clone());
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    print((String::from_utf8(page)? + ".SH COMMANDS\n" + &subsections(&command)).trim_end())
}

fn subsections(parent: &Command) -> String {
    let subsection = |command: &Command| {
        let help = command.clone().render_help().to_string().replace('\\', "\\e").replace('-', "\\-");
        // `\&` keeps a leading dot or apostrophe from being a request.
        let lines: String = help.lines().map(|line| format!("\\&{line}\n")).collect();
        format!(".SS {}\n.nf\n{lines}.fi\n{}", command.get_bin_name().unwrap_or_default(), subsections(command))
    };
    parent.get_subcommands().filter(|command| !command.is_hide_set()).map(subsection).collect()
}
