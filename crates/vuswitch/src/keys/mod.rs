//! A port's settings, as users write them: `PATH,key=value,...`.

mod keys;
mod kind;
mod policy;
mod strategy;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use vuswitch_core::PortSettings;
use vuswitch_vhost_port::FeatureOffer;

pub use keys::{key_names, keys_help, no_such_key, normal_key};
pub use kind::Kind;
pub use policy::{Link, PLACING_KEYS, PolicySpec, address as parse_address, address_of_socket};
pub use strategy::StrategyName;
pub use values::{group as parse_group, variant as parse_variant};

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
    pub policy: PolicySpec,
    pub given: Given,
}

/// The keys that were given, with their values as typed. Two ways of typing the same are equal.
#[derive(Clone, Debug, Default, Eq)]
pub struct Given(pub BTreeMap<String, String>);

impl PartialEq for Given {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A port as it is stored. Every later version must read this form.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredPort {
    /// See [`Attachment::target`].
    pub path: PathBuf,
    pub settings: BTreeMap<String, String>,
}

impl StoredPort {
    pub fn peer(&self) -> Option<&str> {
        self.settings.get("peer").map(String::as_str).filter(|peer| !peer.eq_ignore_ascii_case("none"))
    }

    /// This port, with the changes that lead from `old` to `new`.
    pub fn rebased(mut self, old: &Self, new: &Self) -> Self {
        self.settings.retain(|key, _| old.settings.get(key) == new.settings.get(key));
        let changed = new.settings.iter().filter(|&(key, value)| old.settings.get(key) != Some(value));
        self.settings.extend(changed.map(|(key, value)| (key.clone(), value.clone())));
        Self { path: new.path.clone(), ..self }
    }
}

/// How front ends attach to a port. Unlike its other settings, this cannot change under a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub kind: Kind,
    /// Absolute, or empty if the kind has no socket.
    pub path: PathBuf,
    pub role: SocketRole,
    pub group: Option<u32>,
    pub strategy: StrategyName,
    pub setter: SetterHome,
    pub offer: FeatureOffer,
    pub tenant: Option<String>,
    /// `None` for the default.
    pub swap_from: Option<u16>,
}

impl Attachment {
    /// The path in its shortest form: a socket's is limited in length, and the daemon never leaves its folder.
    pub fn socket_path(&self) -> &Path {
        let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
        here.and_then(|here| self.path.strip_prefix(here).ok()).unwrap_or(&self.path)
    }

    /// What a spec of it starts with.
    pub fn target(&self) -> PathBuf {
        match (&self.kind, self.kind.interface()) {
            (Kind::VhostUser, _) => self.path.clone(),
            (Kind::Stream, _) => format!("stream:{}", self.path.display()).into(),
            (kind, Some(interface)) => format!("{}:{interface}", kind.name()).into(),
            (kind, None) => kind.name().into(),
        }
    }
}

impl PortSpec {
    /// A relative path is taken from `directory`, or else from the working directory.
    pub fn parse(text: &str, directory: Option<&Path>, strategy: StrategyName) -> Result<Self> {
        let fields = split(text);
        let parsed = fields.split_first().context("it is empty");
        parsed
            .and_then(|(target, settings)| Self::at(target, directory, strategy)?.with(settings))
            .with_context(|| format!("port {}", quoted(text)))
    }

    /// A port with no keys. Afterwards, `check` it.
    pub fn at(target: &str, directory: Option<&Path>, strategy: StrategyName) -> Result<Self> {
        let (kind, target) = Kind::of(target)?;
        let file_name = Path::new(target).file_name().and_then(|name| name.to_str()).filter(|_| !target.ends_with('/'));
        let file_name = file_name.context("it must start with a socket's path, such as a.sock, or be a host port")?;
        let path = kind.has_socket().then(|| std::path::absolute(directory.unwrap_or(Path::new("")).join(target)));
        let attachment = Attachment {
            path: path.transpose()?.unwrap_or_default(),
            role: SocketRole::Listen,
            group: None,
            // A host port has none, and must not differ when the default changes.
            strategy: if kind == Kind::VhostUser { strategy } else { StrategyName::default() },
            kind,
            setter: SetterHome::Child,
            offer: FeatureOffer::default(),
            tenant: None,
            swap_from: None,
        };
        let (settings, policy, given) = Default::default();
        Ok(Self {
            name: file_name.strip_suffix(".sock").unwrap_or(file_name).to_owned(),
            attachment,
            settings,
            policy,
            given,
        })
    }

    pub fn from_stored(stored: &StoredPort, strategy: StrategyName) -> Result<Self> {
        let settings: Vec<_> = stored.settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let spec = Self::at(&stored.path.to_string_lossy(), None, strategy).and_then(|spec| spec.with(&settings));
        spec.with_context(|| format!("port {:?}", stored.path))
    }

    pub fn to_stored(&self) -> StoredPort {
        StoredPort { path: self.attachment.target(), settings: self.given.0.clone() }
    }

    /// A copy with these `key=value` settings.
    pub fn with(&self, settings: &[String]) -> Result<Self> {
        let (mut spec, mut seen) = (self.clone(), Vec::new());
        for setting in settings {
            let (key, value) = setting.split_once('=').ok_or_else(|| {
                anyhow!(
                    "{} is not of the form key=value; join lists with +, and double a comma in a path",
                    quoted(setting)
                )
            })?;
            let key = normal_key(key);
            ensure!(!seen.contains(&key), "{key} is given twice; keep one");
            spec.set(&key, value).with_context(|| quoted(setting))?;
            seen.push(key);
        }
        spec.check()?;
        Ok(spec)
    }

    /// Checks that the keys agree with each other.
    pub fn check(&self) -> Result<()> {
        values::name(&self.name).context("give the port a name=")?;
        // A variable that was never set must not open a port to every address or VLAN.
        for key in ["allow-mac", "network", "peer", "vlan", "trunk"] {
            let is_empty = self.given.0.get(key).is_some_and(|value| policy::items(value).next().is_none());
            let is_harmless = key == "trunk" && self.policy.vlan.is_some();
            ensure!(!is_empty || is_harmless, "{key} is empty; give it a value, or write none to lift the restriction");
        }
        let Attachment { role, group, strategy, setter, tenant, .. } = &self.attachment;
        let is_ours = *role == SocketRole::Listen;
        ensure!(is_ours || group.is_none(), "with socket=connect the VMM owns the socket; leave out group=");
        ensure!(*setter == SetterHome::Child || *strategy == StrategyName::S2h, "setter= needs strategy=s2h");
        ensure!(
            *setter != SetterHome::External || is_ours && tenant.is_none(),
            "an external setter connects to the switch, and serves one port; leave out socket=connect and tenant="
        );
        ensure!(
            self.is_plugged() || self.attachment.kind.has_socket() && *setter != SetterHome::External,
            "link=unplugged hangs up on a VMM, and none is connected to this port itself; use link=down"
        );
        Ok(())
    }

    /// The keys that were given, for the log.
    pub fn describe(&self) -> String {
        let keys = self.given.0.iter().map(|(key, value)| format!(",{key}={value}"));
        format!("{:?}", self.attachment.target().to_string_lossy() + &*keys.collect::<String>())
    }
}

/// Takes `a=1,b=2` apart. A comma that no key follows belongs to its value.
pub fn split_settings(words: &[String]) -> Vec<String> {
    let mut settings: Vec<String> = Vec::new();
    for (index, part) in words.iter().flat_map(|word| word.split(',').enumerate()) {
        let starts_setting = part.split_once('=').is_some_and(|(key, _)| key_names().any(|it| it == normal_key(key)));
        match settings.last_mut().filter(|_| index > 0 && !starts_setting) {
            Some(last) => last.extend([",", part]),
            None => settings.push(part.to_owned()),
        }
    }
    settings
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
