//! The config file: the switch's options, and a `[[port]]` table for each port.

mod options;
#[cfg(test)]
mod tests;
mod text;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use vuswitch_core::MAX_PORTS;
use vuswitch_vhost_port::SocketFile;

use crate::spec::{PortSpec, key_names, no_such_key, normal_key, quoted};
pub use options::{Options, Workers};

const MOST_MISTAKES: usize = 50;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub options: Options,
    pub ports: Vec<PortSpec>,
}

impl Config {
    /// The error names every mistake with its line. `flags` override the file's options, and
    /// `beside` are ports that the file's must agree with.
    pub fn load(path: &Path, flags: &Options, beside: &[PortSpec]) -> Result<Self> {
        let text = text::read(path).with_context(|| format!("cannot read the config file {path:?}"))?;
        let mut reader = Reader { directory: path.parent(), mistakes: Vec::new() };
        let config = reader.document(&text, flags, beside);
        if reader.mistakes.is_empty() {
            return Ok(config);
        }
        reader.mistakes.sort_by_key(|(at, _)| *at);
        let line = |(at, mistake): &(usize, String)| {
            let number = text.as_bytes()[..text.len().min(*at)].split(|&byte| byte == b'\n').count();
            format!("\n{path:?}, line {number}: {mistake}")
        };
        let lines: String = reader.mistakes.iter().take(MOST_MISTAKES).map(line).collect();
        bail!("mistakes in the config file: {}{lines}", reader.mistakes.len())
    }
}

struct Reader<'a> {
    /// Where relative paths start.
    directory: Option<&'a Path>,
    /// Each with its offset in the text.
    mistakes: Vec<(usize, String)>,
}

/// A key in its normal form, where it stands, and its value.
type Entry<'t, 'i> = (String, Range<usize>, &'t DeValue<'i>);

impl Reader<'_> {
    fn note<T>(&mut self, place: &Range<usize>, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.mistakes.push((place.start, format!("{error:#}")))).ok()
    }

    fn document(&mut self, text: &str, flags: &Options, beside: &[PortSpec]) -> Config {
        let (mut config, (document, errors)) = (Config::default(), DeTable::parse_recoverable(text));
        for error in &errors {
            let at = error.span().map_or(0, |span| span.start);
            self.mistakes.push((at, error.message().replace('\n', "; ") + &look_alike_hint(text, at)));
        }
        let (lists, options): (Vec<_>, _) = self.entries(document.get_ref()).into_iter().partition(|it| it.0 == "port");
        for (key, place, value) in options {
            // A table under a wrong name is better served by the nearest name than by a word on its type.
            let value = if Options::has_key(&key) { text_of(value) } else { Ok(String::new()) };
            self.note(&place, value.and_then(|value| config.options.set(&key, value.trim())).context(quoted(&key)));
        }
        let options = flags.clone().or(config.options.clone());
        for (_, place, list) in lists {
            let tables = list.as_array().context("write each port as a [[port]] table, with two brackets");
            for (index, table) in self.note(&place, tables).into_iter().flatten().enumerate() {
                if index == MAX_PORTS {
                    self.mistakes.push((table.span().start, format!("a switch has at most {MAX_PORTS} ports")));
                    break;
                }
                let Some(port) = self.port(table, &options) else { continue };
                if self.note(&table.span(), port.check_beside(config.ports.iter().chain(beside))).is_some() {
                    config.ports.push(port);
                }
            }
        }
        // What the parser made of a line that it could not read is no mistake of its own.
        let broken: BTreeSet<_> =
            self.mistakes[..errors.len()].iter().take(MOST_MISTAKES).map(|it| line_start(text, it.0)).collect();
        let later = self.mistakes.split_off(errors.len());
        self.mistakes
            .extend(later.into_iter().filter(|it| broken.is_empty() || !broken.contains(&line_start(text, it.0))));
        config
    }

    fn entries<'t, 'i>(&mut self, table: &'t DeTable<'i>) -> Vec<Entry<'t, 'i>> {
        let mut seen = BTreeSet::new();
        let entry = |(key, value): (&Spanned<std::borrow::Cow<'i, str>>, &'t Spanned<DeValue<'i>>)| {
            let (name, place) = (normal_key(key.get_ref()), key.span());
            let once = if seen.insert(name.clone()) { Ok(()) } else { Err(anyhow!("{name} is given twice; keep one")) };
            self.note(&place, once).map(|()| (name, place, value.get_ref()))
        };
        table.iter().filter_map(entry).collect()
    }

    fn port(&mut self, table: &Spanned<DeValue<'_>>, options: &Options) -> Option<PortSpec> {
        let (whole, before, strategy) = (table.span(), self.mistakes.len(), options.strategy.unwrap_or_default());
        let entries = self.note(&whole, table.get_ref().as_table().context("write each port as a [[port]] table"))?;
        let (paths, keys): (Vec<_>, _) = self.entries(entries).into_iter().partition(|it| it.0 == "path");
        let path = self.note(&whole, paths.first().context(r#"this port has no path; add path = "a.sock""#));
        let spec = path.and_then(|(_, place, value)| {
            self.note(
                place,
                text_of(value).and_then(|path| PortSpec::at(&path, self.directory, strategy)).context("path"),
            )
        });
        // Without a path, the other keys are still worth checking.
        let mut spec = spec.or_else(|| PortSpec::at("/port", None, strategy).ok())?;
        for (key, place, value) in keys {
            let outcome = match key_names().any(|known| known == key) {
                true => text_of(value).and_then(|value| spec.set(&key, &value)),
                false => Err(anyhow!(no_such_key(&key, key_names().chain(["path"])))),
            };
            self.note(&place, outcome.context(quoted(&key)));
        }
        (self.mistakes.len() == before)
            .then(|| self.note(&whole, spec.check().and_then(|()| can_start(&spec, options))))?
            .map(|()| spec)
    }
}

fn can_start(spec: &PortSpec, options: &Options) -> Result<()> {
    if let (Some(pin), Some(Workers::Fixed(count))) = (spec.settings.worker, options.workers) {
        ensure!(pin < count.into(), "with workers = {count} there is no worker {pin}; they are numbered from 0");
    }
    Ok(SocketFile::check_length(spec.attachment.socket_path())?)
}

fn line_start(text: &str, at: usize) -> usize {
    text.as_bytes()[..at.min(text.len())].iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1)
}

/// Text from a web page or a word processor has spaces and quotes that only look like TOML's.
fn look_alike_hint(text: &str, at: usize) -> String {
    let line = text[line_start(text, at)..].chars().take(200).take_while(|&it| it != '\n' && it != '#');
    let found = line.filter(|it| !it.is_ascii()).find(|it| it.is_whitespace() || "‘’“”\u{200b}".contains(*it));
    found.map(|it| format!("; type a plain space or quote in place of U+{:04X}", u32::from(it))).unwrap_or_default()
}

/// A value as it would be typed on the command line.
fn text_of(value: &DeValue<'_>) -> Result<String> {
    Ok(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).context("it is too large")?.to_string()
        }
        DeValue::Float(number) => number.as_str().trim_end_matches(".0").to_owned(),
        DeValue::Array(items) => {
            ensure!(!items.iter().any(|item| item.get_ref().is_array()), "a list cannot hold lists");
            items.iter().map(|item| text_of(item.get_ref())).collect::<Result<Vec<_>>>()?.join("+")
        }
        DeValue::Datetime(_) | DeValue::Table(_) => bail!("use text in quotes, a number, true or false, or a list"),
    })
}
