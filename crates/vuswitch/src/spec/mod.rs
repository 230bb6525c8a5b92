//! A port's settings, as users write them: `PATH,key=value,...`.

#[cfg(test)]
mod tests;
mod values;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use vuswitch_core::{PortSettings, Priority};
use vuswitch_vhost_port::Offer;

pub use values::group as parse_group;

pub const KEYS_HELP: &str = "\
Keys:
  name=NAME                 default: the file name without .sock
  strategy=copy|remap|s2h   how frames reach this guest
  swap-from=BYTES           the shortest frame that remap swaps (default: 1024)
  tenant=NAME               ports that trust each other
  setter=fifo|external      where s2h runs the guest's setter (default: child)
  socket=listen|connect     what the switch does (default: listen)
  group=GROUP               who else may connect to the socket
  mtu=BYTES|auto            default: what the VMM names, or else 9000
  disable=packed+uso        features not to offer
  send-rate=100mbit|10kpps  limit on what the port sends, or off
  priority=high|normal|low  scheduling class
  worker=N|auto             the worker that reads the port";

const KEYS: &str =
    "name, strategy, swap-from, tenant, setter, socket, group, mtu, disable, send-rate, priority, worker";
const LONGEST_NAME: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum StrategyName {
    /// One copy, guest to guest
    #[default]
    Copy,
    /// Swap pages through kvm-helper, and copy where that cannot be done
    Remap,
    /// A setter beside each guest; the switch maps no guest memory
    S2h,
}

impl std::fmt::Display for StrategyName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| out.write_str(value.get_name()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketRole {
    Listen,
    Connect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetterHome {
    Child,
    /// A child under `SCHED_FIFO`.
    Fifo,
    /// The setter connects to the port's socket, in place of the VMM.
    External,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortSpec {
    pub name: String,
    pub attachment: Attachment,
    pub settings: PortSettings,
}

/// How front ends attach to a port. Unlike its other settings, this cannot change under a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// Absolute.
    pub path: PathBuf,
    pub role: SocketRole,
    pub group: Option<u32>,
    pub strategy: StrategyName,
    pub setter: SetterHome,
    pub offer: Offer,
    pub tenant: Option<String>,
    /// `None` for the default.
    pub swap_from: Option<u16>,
}

impl PortSpec {
    /// A relative path is taken from `directory`, or else from the working directory.
    pub fn parse(text: &str, directory: Option<&Path>, strategy: StrategyName) -> Result<Self> {
        Self::parse_fields(&split(text), directory, strategy).with_context(|| format!("port {}", quoted(text)))
    }

    fn parse_fields(fields: &[String], directory: Option<&Path>, strategy: StrategyName) -> Result<Self> {
        let (target, settings) = fields.split_first().context("it is empty")?;
        let is_reserved = target == "nat" || ["tap:", "xdp:", "stream:"].iter().any(|kind| target.starts_with(kind));
        ensure!(!is_reserved, "only vhost-user sockets are supported; for a file of that name, put ./ before it");
        let file_name = Path::new(target).file_name().and_then(|name| name.to_str()).filter(|_| !target.ends_with('/'));
        let file_name = file_name.context("it must start with a socket's path, such as a.sock")?;
        let path = std::path::absolute(directory.unwrap_or(Path::new("")).join(target))?;
        let attachment = Attachment {
            path,
            role: SocketRole::Listen,
            group: None,
            strategy,
            setter: SetterHome::Child,
            offer: Offer::default(),
            tenant: None,
            swap_from: None,
        };
        let name = file_name.strip_suffix(".sock").unwrap_or(file_name).to_owned();
        Self { name, attachment, settings: PortSettings::default() }.with(settings)
    }

    /// A copy with these `key=value` settings.
    pub fn with(&self, settings: &[String]) -> Result<Self> {
        let (mut spec, mut seen) = (self.clone(), Vec::new());
        for setting in settings {
            let (key, value) = setting.split_once('=').ok_or_else(|| {
                anyhow!("{} is not of the form key=value; write a comma in a path as two commas", quoted(setting))
            })?;
            let key = key.trim().to_ascii_lowercase().replace('_', "-");
            ensure!(!seen.contains(&key), "{key} is given twice; keep one");
            spec.set(&key, value.trim()).with_context(|| quoted(setting))?;
            seen.push(key);
        }
        let is_plain = !spec.name.chars().any(char::is_control) && (1..=LONGEST_NAME).contains(&spec.name.len());
        ensure!(is_plain, "a name has 1 to {LONGEST_NAME} bytes and no control characters; give one with name=");
        let is_ours = spec.attachment.role == SocketRole::Listen;
        ensure!(
            is_ours || spec.attachment.group.is_none(),
            "with socket=connect the VMM owns the socket; leave out group="
        );
        let Attachment { strategy, setter, tenant, .. } = &spec.attachment;
        ensure!(*setter == SetterHome::Child || *strategy == StrategyName::S2h, "setter= needs strategy=s2h");
        ensure!(
            *setter != SetterHome::External || is_ours && tenant.is_none(),
            "an external setter connects to the switch, and serves one port; leave out socket=connect and tenant="
        );
        Ok(spec)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let Self { name, attachment, settings } = self;
        match key {
            "name" => value.clone_into(name),
            "strategy" => attachment.strategy = values::variant(value)?,
            "swap-from" => attachment.swap_from = values::number_or_auto(value, 0..=u16::MAX)?,
            "tenant" => attachment.tenant = Some(value.to_owned()).filter(|name| !name.is_empty()),
            "setter" => {
                use SetterHome::{Child, External, Fifo};
                attachment.setter = values::choice(value, &[("child", Child), ("fifo", Fifo), ("external", External)])?;
            }
            "socket" => {
                attachment.role =
                    values::choice(value, &[("listen", SocketRole::Listen), ("connect", SocketRole::Connect)])?;
            }
            "group" => attachment.group = Some(values::group(value)?),
            "disable" => attachment.offer = values::offer(value)?,
            "mtu" => settings.mtu = values::number_or_auto(value, 68..=u16::MAX)?,
            "send-rate" => settings.send_rate = values::rate(value)?,
            "priority" => {
                let classes = [("high", Priority::High), ("normal", Priority::Normal), ("low", Priority::Low)];
                settings.priority = values::choice(value, &classes)?;
            }
            "worker" => settings.worker = values::number_or_auto(value, 0..=255)?,
            _ => bail!("there is no such key; the keys are {KEYS}"),
        }
        Ok(())
    }
}

/// Splits at commas. As in QEMU, two commas stand for one.
fn split(text: &str) -> Vec<String> {
    let (mut fields, mut field) = (Vec::new(), String::new());
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        if character == ',' && characters.next_if_eq(&',').is_none() {
            fields.push(std::mem::take(&mut field));
        } else {
            field.push(character);
        }
    }
    fields.extend((!field.is_empty()).then_some(field));
    fields
}

/// A user's text for a message: escaped, and cut if it is long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
