//! The man pages, made from the definitions of the command line and of the keys.

use anyhow::{Context, Result};
use clap::builder::StyledStr;
use clap::{Command, ValueEnum};
use clap_mangen::Man;

use super::output::print;
use crate::config::OPTION_KEYS;
use crate::keys::{all_keys, kinds_of};

pub const EXAMPLES: &str = "Examples:\n  vuswitch man | man -l -\n  vuswitch man config | man -l -";

#[derive(Clone, Copy, ValueEnum)]
pub enum ManPage {
    /// vuswitch(1)
    Command,
    /// vuswitch.toml(5)
    Config,
}

pub fn run(command: Command, page: ManPage) -> Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let text = match page {
        ManPage::Command => {
            let mut options = Vec::new();
            Man::new(command.clone()).render_options_section(&mut options)?;
            let page = include_str!("vuswitch.1").replace("@OPTIONS@\n", &String::from_utf8(options)?);
            page.replace("@COMMANDS@\n", &subsections(&command))
        }
        ManPage::Config => {
            include_str!("vuswitch.toml.5").replace("@OPTIONS@\n", &options(&command)?).replace("@KEYS@\n", &keys())
        }
    };
    print(text.replace("@VERSION@", env!("CARGO_PKG_VERSION")).trim_end())
}

/// `\&` keeps a leading dot or apostrophe from being a request.
fn roff(text: &str) -> String {
    text.replace('\\', "\\e").replace('-', "\\-").lines().map(|line| format!("\\&{line}\n")).collect()
}

fn subsections(parent: &Command) -> String {
    let subsection = |command: &Command| {
        let text = |styled: Option<&StyledStr>| roff(&styled.map(ToString::to_string).unwrap_or_default());
        let own = command.get_arguments().filter(|it| !it.is_global_set() && it.get_id() != "help");
        let arguments: String =
            own.map(|it| format!(".TP\n{}{}", roff(&it.to_string()), text(it.get_help()))).collect();
        // The keys have a page of their own.
        let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples = roff(examples.split("\n\nKeys:").next().unwrap_or_default());
        format!(
            ".SS {}\n{}.PP\n{}{arguments}.PP\n.nf\n{examples}.fi\n{}",
            command.get_bin_name().unwrap_or_default(),
            text(command.get_about()),
            text(Some(&command.clone().render_usage())),
            subsections(command)
        )
    };
    parent.get_subcommands().filter(|command| !command.is_hide_set()).map(subsection).collect()
}

fn entry(name: &str, values: &str, text: &str) -> String {
    format!(".TP\n{}{}", roff(&format!("{name} = {values}")), roff(text))
}

fn options(command: &Command) -> Result<String> {
    let run = command.find_subcommand("run").context("there is no command run")?;
    let flags = run.get_arguments().filter(|flag| OPTION_KEYS.iter().any(|&(key, _)| flag.get_long() == Some(key)));
    let describe = |flag: &clap::Arg| {
        let mut values = Vec::from_iter(flag.get_possible_values().iter().map(|value| value.get_name().to_owned()));
        if values.is_empty() {
            values.extend(flag.get_value_names().into_iter().flatten().map(ToString::to_string));
        }
        let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
        entry(flag.get_long().unwrap_or_default(), &values.join("|"), &help)
    };
    Ok(flags.map(describe).collect())
}

fn keys() -> String {
    let describe = |key: &vuswitch_keys::KeyInfo| {
        let live = if key.is_live { "" } else { " It cannot change while a guest is connected, if at all." };
        entry(key.name, key.values, &format!("{} Ports: {}.{live}", key.help, kinds_of(key)))
    };
    all_keys().map(describe).collect()
}
