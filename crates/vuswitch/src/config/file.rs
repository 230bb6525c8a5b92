//! The config file: the switch's options, `[defaults]`, and a `[[port]]` table for each port.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use vuswitch_core::MAX_PORTS;
use vuswitch_port_runtime::SocketFile;

use super::options::{OPTION_KEYS, Options, Workers};
use super::syntax;
use super::text::ConfigText;
use crate::keys::{
    DefaultKeys, GatewayNetworks, Neighbours, PortSpec, SocketRole, SpecContext, all_keys, describe_surplus,
    no_such_key, normal_key, quoted,
};
use crate::unit::WritableFolders;

pub const MOST_MISTAKES: usize = 50;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub options: Options,
    pub ports: Vec<PortSpec>,
}

impl Config {
    /// The error names the first mistakes, each with its line. `flags` override the file's options, and
    /// `beside` are ports that the file's must agree with.
    pub fn load(path: &Path, flags: &Options, beside: &[PortSpec]) -> Result<Self> {
        Self::parse(&ConfigText::read(path)?, flags, beside)
    }

    pub fn parse(ConfigText { path, text }: &ConfigText, flags: &Options, beside: &[PortSpec]) -> Result<Self> {
        let writable = WritableFolders::for_config(path);
        let mut mistakes = Vec::new();
        let mut is_whole = false;
        for start in syntax::growing_starts(text) {
            let part = syntax::part_worth_reading(start);
            let (document, errors) = DeTable::parse_recoverable(part);
            let is_badly_damaged = part.len() < start.len() && errors.len() > MOST_MISTAKES;
            let mut reader = ConfigReader::new(part, errors, writable.as_ref());
            let config = reader.document(document.get_ref(), path.parent(), flags, beside);
            mistakes = reader.mistakes;
            is_whole = part.len() == text.len() && mistakes.len() <= MOST_MISTAKES;
            if is_whole && mistakes.is_empty() {
                return Ok(config);
            }
            if is_badly_damaged || mistakes.len() > MOST_MISTAKES {
                break;
            }
        }
        mistakes.sort_by_key(|(line, _)| *line);
        mistakes.truncate(MOST_MISTAKES);
        let lines: String =
            mistakes.iter().map(|(line, mistake)| format!("\n{path:?}, line {line}: {mistake}")).collect();
        let rest = if is_whole { "" } else { ", and perhaps more after these" };
        bail!("mistakes in the config file: {}{rest}{lines}", mistakes.len())
    }
}

struct ConfigReader<'a> {
    /// Of the service, if the file is its config.
    writable: Option<&'a WritableFolders>,
    line_ends: Vec<usize>,
    /// What the parser made of a line that it could not read is no mistake of its own.
    broken_lines: BTreeSet<usize>,
    /// Each with its line.
    mistakes: Vec<(usize, String)>,
    /// How many of them are the parser's. They must not crowd out the mistakes of earlier lines.
    syntax_mistakes: usize,
}

/// A key in its normal form, where it stands, and its value.
type TableEntry<'t, 'i> = (String, Range<usize>, &'t DeValue<'i>);

impl<'a> ConfigReader<'a> {
    fn new(text: &str, mut errors: Vec<toml::de::Error>, writable: Option<&'a WritableFolders>) -> Self {
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        let mut reader =
            Self { writable, line_ends, broken_lines: BTreeSet::new(), mistakes: Vec::new(), syntax_mistakes: 0 };
        errors.sort_by_key(syntax::offset);
        for error in &errors {
            let line = reader.line_of(syntax::offset(error));
            if !reader.has_enough() && reader.broken_lines.insert(line) {
                reader.mistakes.push((line, syntax::explain(text, error)));
            }
        }
        reader.syntax_mistakes = reader.mistakes.len();
        reader
    }

    fn line_of(&self, offset: usize) -> usize {
        self.line_ends.partition_point(|&end| end < offset) + 1
    }

    fn has_enough(&self) -> bool {
        self.mistakes.len() > self.syntax_mistakes + MOST_MISTAKES
    }

    fn note<T>(&mut self, place: &Range<usize>, outcome: Result<T>) -> Option<T> {
        let line = self.line_of(place.start);
        if let Err(error) = &outcome
            && !self.has_enough()
            && !self.broken_lines.contains(&line)
        {
            self.mistakes.push((line, format!("{error:#}")));
        }
        outcome.ok()
    }

    fn document(
        &mut self,
        document: &DeTable<'_>,
        directory: Option<&Path>,
        flags: &Options,
        beside: &[PortSpec],
    ) -> Config {
        let (lists, entries): (Vec<_>, _) = self.entries(document).into_iter().partition(|it| it.0 == "port");
        let (defaults, entries): (Vec<_>, _) = entries.into_iter().partition(|it| it.0 == "defaults");
        let mut options = self.options(entries, flags);
        if let Some((_, place, table)) = defaults.first() {
            let context = flags.clone().or(options.clone()).spec_context(directory);
            options.defaults = self.defaults(place, table, &context).unwrap_or_default();
        }
        let in_force = flags.clone().or(options.clone());
        let context = in_force.spec_context(directory);
        let mut neighbours = Neighbours::from_iter(beside);
        let mut ports = Vec::new();
        let mut places = HashMap::new();
        for (_, place, list) in lists {
            let tables = list.as_array().context("write each port as a [[port]] table, with two brackets");
            for (index, table) in self.note(&place, tables).into_iter().flatten().enumerate() {
                if index == MAX_PORTS || self.has_enough() {
                    self.note::<()>(&table.span(), Err(anyhow!("a switch has at most {MAX_PORTS} ports")));
                    break;
                }
                let Some(port) = self.port(table, &in_force, &context) else { continue };
                self.note(&table.span(), neighbours.insert(&port).map_err(Into::into));
                places.insert(port.name.clone(), table.span());
                ports.push(port);
            }
        }
        let all = || beside.iter().chain(&ports);
        let peers: HashSet<_> = all().filter_map(|port| port.policy.peer.as_ref()).collect();
        let bridged = all().filter(|port| port.policy.peer.is_none() && !peers.contains(&port.name));
        for [surplus, first] in GatewayNetworks::of(bridged).surplus {
            if let Some(place) = places.get(surplus) {
                self.note::<()>(place, Err(anyhow!(describe_surplus(first))));
            }
        }
        Config { options, ports }
    }

    fn options(&mut self, entries: Vec<TableEntry<'_, '_>>, flags: &Options) -> Options {
        let mut options = Options { custom_strategies: flags.custom_strategies.clone(), ..Options::default() };
        for (key, place, value) in entries {
            if self.has_enough() {
                break;
            }
            let outcome = if let Some((_, set)) = OPTION_KEYS.iter().find(|(name, _)| *name == key) {
                text_of(value).and_then(|value| set(&mut options, value.trim()))
            } else if port_keys().any(|known| known == key) {
                Err(anyhow!("it is a key of a port; move it below that port's [[port]], or below [defaults]"))
            } else {
                Err(no_such_key(&key, option_keys().chain(["port", "defaults"])).into())
            };
            self.note(&place, outcome.context(quoted(&key)));
        }
        options
    }

    fn defaults(&mut self, place: &Range<usize>, table: &DeValue<'_>, context: &SpecContext) -> Option<DefaultKeys> {
        let table = self.note(place, table.as_table().context("write it as a [defaults] table, with one bracket"))?;
        let mut defaults = DefaultKeys::default();
        for (key, place, value) in self.entries(table) {
            if self.has_enough() {
                return None;
            }
            let outcome = if key == "path" {
                Err(anyhow!("it cannot be the same for every port; put [[port]] above it"))
            } else if !port_keys().any(|known| known == key) && option_keys().any(|known| known == key) {
                Err(anyhow!("it is an option of the whole switch; move it above [defaults]"))
            } else {
                text_of(value).and_then(|value| {
                    let mut extended = defaults.clone();
                    extended.set(&key, &value, context)?;
                    extended.check(context)?;
                    defaults = extended;
                    Ok(())
                })
            };
            self.note(&place, outcome.context(quoted(&key)));
        }
        Some(defaults)
    }

    fn entries<'t, 'i>(&mut self, table: &'t DeTable<'i>) -> Vec<TableEntry<'t, 'i>> {
        let mut seen = BTreeSet::new();
        let entry = |(key, value): (&Spanned<std::borrow::Cow<'i, str>>, &'t Spanned<DeValue<'i>>)| {
            let name = normal_key(key.get_ref());
            let place = key.span();
            // A list may go on over several lines.
            let lines = self.line_of(place.start)..self.line_of(value.span().end.max(place.start)) + 1;
            if !["port", "defaults"].contains(&&*name) && self.broken_lines.range(lines.clone()).next().is_some() {
                self.broken_lines.insert(lines.start);
            }
            let once = if seen.insert(name.clone()) { Ok(()) } else { Err(anyhow!("{name} is given twice; keep one")) };
            self.note(&place, once).map(|()| (name, place, value.get_ref()))
        };
        let mut in_order: Vec<_> = table.iter().collect();
        in_order.sort_by_key(|(key, _)| key.span().start);
        in_order.into_iter().filter_map(entry).collect()
    }

    fn port(&mut self, table: &Spanned<DeValue<'_>>, options: &Options, context: &SpecContext) -> Option<PortSpec> {
        let whole = table.span();
        let before = self.mistakes.len();
        let entries = self.note(&whole, table.get_ref().as_table().context("write each port as a [[port]] table"))?;
        let (paths, keys): (Vec<_>, _) = self.entries(entries).into_iter().partition(|it| it.0 == "path");
        let path = self.note(&whole, paths.first().context(r#"this port has no path; add path = "a.sock""#));
        let spec = path.and_then(|(_, place, value)| {
            self.note(place, text_of(value).and_then(|path| Ok(PortSpec::at(&path, context)?)).context("path"))
        });
        let is_placed = spec.is_some();
        // Without a path, the other keys are still worth checking.
        let mut spec = spec.or_else(|| PortSpec::at("/port", context).ok())?;
        let mut is_sound = is_placed && self.mistakes.len() == before;
        for (key, place, value) in keys {
            if self.has_enough() {
                return None;
            }
            let outcome = if port_keys().any(|known| known == key) {
                text_of(value).and_then(|value| Ok(spec.set(&key, &context.resolve(&key, &value))?))
            } else if option_keys().any(|known| known == key) {
                Err(anyhow!("it is an option of the whole switch; move it above the first [[port]]"))
            } else {
                Err(anyhow!(no_such_key(&key, port_keys())))
            };
            is_sound &= self.note(&place, outcome.context(quoted(&key))).is_some();
        }
        if !is_sound {
            return None;
        }
        let spec = self.note(&whole, spec.finish().map_err(Into::into))?;
        self.note(&whole, can_start(&spec, options, self.writable))?;
        Some(spec)
    }
}

fn option_keys() -> impl Iterator<Item = &'static str> + Clone {
    OPTION_KEYS.into_iter().map(|(name, _)| name)
}

fn port_keys() -> impl Iterator<Item = &'static str> + Clone {
    all_keys().map(|key| key.name).chain(["path"])
}

fn can_start(spec: &PortSpec, options: &Options, writable: Option<&WritableFolders>) -> Result<()> {
    if let (Some(pin), Some(Workers::Fixed(count))) = (spec.settings.worker, options.workers) {
        ensure!(pin < count.into(), "with workers = {count} there is no worker {pin}; they are numbered from 0");
    }
    if spec.attachment.kind.has_path() && spec.attachment.role == SocketRole::Listen {
        writable.map_or(Ok(()), |writable| writable.check(&spec.attachment.path))?;
    }
    Ok(SocketFile::check_length(spec.attachment.socket_path())?)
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
