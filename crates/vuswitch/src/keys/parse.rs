//! Reads a port from the forms in which users write it, and the switch stores it.

use std::path::{Path, PathBuf};

use vuswitch_host_ports::Netns;
use vuswitch_keys::{KeyError, ensure, normal_key, quoted, values};

use super::attachment::{Attachment, SetterHome};
use super::kind::AttachmentKind;
use super::policy::TRUNK;
use super::spec::{DefaultKeys, PortSpec, StoredPort};
use super::strategy::StrategyName;
use super::table::{all_keys, find_key};

/// What a spec leaves to the switch that reads it.
#[derive(Clone, Debug, Default)]
pub struct SpecContext {
    /// Where a relative path starts, or `None` for the working directory.
    pub directory: Option<PathBuf>,
    pub default_strategy: StrategyName,
    pub custom_strategies: Vec<&'static str>,
    pub defaults: DefaultKeys,
}

impl SpecContext {
    fn absolute(&self, path: &Path) -> std::io::Result<PathBuf> {
        std::path::absolute(self.directory.as_deref().unwrap_or(Path::new("")).join(path))
    }

    /// The value of a key as a port has it. Only a relative path changes.
    pub fn resolve(&self, key: &str, value: &str) -> String {
        let names_a_file = find_key(&normal_key(key)).is_some_and(|key| key.names_a_file);
        let path = values::unless_none(value.trim()).filter(|_| names_a_file);
        let path = path.and_then(|path| self.absolute(Path::new(path)).ok());
        path.map_or_else(|| value.to_owned(), |path| path.to_string_lossy().into_owned())
    }

    /// The same for settings of the form `key=value`.
    pub fn resolve_all(&self, settings: &[String]) -> Vec<String> {
        let resolve = |setting: &String| {
            setting.split_once('=').map(|(key, value)| format!("{key}={}", self.resolve(key, value)))
        };
        settings.iter().map(|setting| resolve(setting).unwrap_or_else(|| setting.clone())).collect()
    }
}

impl PortSpec {
    pub fn parse(text: &str, context: &SpecContext) -> Result<Self, KeyError> {
        let spec = match split_at_commas(text).split_first() {
            Some((target, settings)) => {
                Self::at(target, context).and_then(|spec| spec.with(&context.resolve_all(settings)))
            }
            None => Err(KeyError::new("it is empty")),
        };
        spec.map_err(|error| error.within(format_args!("port {}", quoted(text))))
    }

    pub fn from_stored(stored: &StoredPort, context: &SpecContext) -> Result<Self, KeyError> {
        let settings: Vec<_> = stored.settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let spec = Self::at(&stored.path.to_string_lossy(), context).and_then(|spec| spec.with(&settings));
        spec.map_err(|error| error.within(format_args!("port {:?}", stored.path)))
    }

    /// A port with no keys. Afterwards, `finish` it.
    pub fn at(target: &str, context: &SpecContext) -> Result<Self, KeyError> {
        let (kind, target) = AttachmentKind::of(target)?;
        let file_name = Path::new(target).file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let is_file = !file_name.is_empty() && !target.ends_with('/');
        ensure!(is_file, "it must start with a socket's path, such as a.sock, or be a host port");
        let name = file_name.strip_suffix(".sock").or(kind.vsock().and(file_name.strip_suffix(".vsock")));
        let mut spec = Self::without_keys(name.unwrap_or(file_name), kind, context);
        if spec.attachment.kind.has_path() {
            spec.attachment.path = context.absolute(Path::new(target)).map_err(KeyError::new)?;
        }
        if let AttachmentKind::Netns(Netns { path: Some(path), .. }) = &mut spec.attachment.kind {
            *path = context.absolute(path).map_err(KeyError::new)?;
        }
        Ok(spec)
    }

    /// The port of `vuswitch exec`, with no keys.
    pub fn of_exec(context: &SpecContext) -> Self {
        Self::at("netns:", context).expect("that is a target")
    }

    /// A port of [`AttachmentKind::InProcess`] with no keys.
    pub fn in_process(name: &str) -> Self {
        Self::without_keys(name, AttachmentKind::InProcess, &SpecContext::default())
    }

    fn without_keys(name: &str, kind: AttachmentKind, context: &SpecContext) -> Self {
        Self {
            name: name.to_owned(),
            owner: None,
            defaults: if kind.takes_defaults() { context.defaults.clone() } else { DefaultKeys::default() },
            without_defaults: None,
            attachment: Attachment::new(kind, context.default_strategy),
            settings: Default::default(),
            policy: Default::default(),
            feature_keys: Default::default(),
            given: Default::default(),
            custom_strategies: context.custom_strategies.clone(),
        }
    }

    /// A copy with these `key=value` settings.
    pub fn with(&self, settings: &[String]) -> Result<Self, KeyError> {
        const FORM: &str = "is not of the form key=value; join lists with +, and double a comma in a path";
        let mut spec = self.own().clone();
        let mut seen = Vec::new();
        for setting in settings {
            let Some((key, value)) = setting.split_once('=') else {
                return Err(KeyError::new(format_args!("{} {FORM}", quoted(setting))));
            };
            let key = normal_key(key);
            ensure!(!seen.contains(&key), "{key} is given twice; keep one");
            spec.set(&key, value).map_err(|error| error.within(quoted(setting)))?;
            seen.push(key);
        }
        spec.finish()
    }

    /// Gives a port whose own keys are set its defaults, and checks that all agree with each other.
    pub fn finish(self) -> Result<Self, KeyError> {
        let spec = self.take_defaults()?;
        spec.check()?;
        Ok(spec)
    }

    /// A copy that follows other defaults.
    pub fn under(&self, defaults: &DefaultKeys) -> Result<Self, KeyError> {
        let mut spec = self.own().clone();
        if spec.attachment.kind.takes_defaults() {
            spec.defaults = defaults.clone();
        }
        spec.finish()
    }

    fn check(&self) -> Result<(), KeyError> {
        values::name(&self.name).map_err(|error| error.within("give the port a name="))?;
        for key in all_keys().filter(|key| key.is_restriction).map(|key| key.name) {
            let is_empty = self.given.0.get(key).is_some_and(|value| values::items(value).next().is_none());
            let is_harmless = key == TRUNK.info.name && self.policy.vlan.is_some();
            ensure!(!is_empty || is_harmless, "{key} is empty; give it a value, or write none to lift the restriction");
        }
        self.attachment.check()?;
        self.policy.check(&self.name)?;
        self.check_no_default_is_passed_by()?;
        ensure!(
            self.is_plugged() || self.attachment.kind.has_socket() && self.attachment.setter != SetterHome::External,
            "link=unplugged hangs up on a VMM, and none is connected to this port itself; use link=down"
        );
        Ok(())
    }
}

impl DefaultKeys {
    /// Sets one key. Afterwards, `check` the whole.
    pub fn set(&mut self, key: &str, value: &str, context: &SpecContext) -> Result<(), KeyError> {
        self.set_as_for(PortSpec::without_keys("port", AttachmentKind::VhostUser, context), key, value)
    }

    /// Checks that the keys agree with each other.
    pub fn check(&self, context: &SpecContext) -> Result<(), KeyError> {
        PortSpec::without_keys("port", AttachmentKind::VhostUser, context).under(self).map(drop)
    }

    pub fn parse<'a>(
        keys: impl IntoIterator<Item = (&'a str, &'a str)>,
        context: &SpecContext,
    ) -> Result<Self, KeyError> {
        let mut defaults = Self::default();
        for (key, value) in keys {
            defaults.set(&normal_key(key), value, context).map_err(|error| error.within(quoted(key)))?;
        }
        defaults.check(context)?;
        Ok(defaults)
    }
}

/// Takes `a=1,b=2` apart. A comma that no key follows belongs to its value.
pub fn split_settings(words: &[String]) -> Vec<String> {
    let mut settings: Vec<String> = Vec::new();
    for (index, part) in words.iter().flat_map(|word| word.split(',').enumerate()) {
        let starts_setting = part.split_once('=').is_some_and(|(key, _)| find_key(&normal_key(key)).is_some());
        match settings.last_mut().filter(|_| index > 0 && !starts_setting) {
            Some(last) => last.extend([",", part]),
            None => settings.push(part.to_owned()),
        }
    }
    settings
}

/// As in QEMU, two commas stand for one.
fn split_at_commas(text: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        if character == ',' && characters.next_if_eq(&',').is_none() {
            fields.push(std::mem::take(&mut field));
        } else {
            field.push(character);
        }
    }
    if !field.is_empty() {
        fields.push(field);
    }
    fields
}
