//! The declaration of a key.

use crate::error::KeyError;
use crate::kind::PortKind;
use crate::values::unless_none;

/// A key that sets a part of a `T`.
pub struct Key<T> {
    pub info: KeyInfo,
    /// It gets the value without the spaces around it.
    parse: fn(&mut T, &str) -> Result<(), KeyError>,
    /// Writes the value for reports and saved ports, which otherwise have it as it was typed.
    format: Option<fn(&T) -> String>,
}

/// All that is known of a key apart from what it sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyInfo {
    /// In its [normal form](normal_key).
    pub name: &'static str,
    /// Examples of its values, such as `on|off`.
    pub values: &'static str,
    /// Whole sentences, with which its row in the manual starts.
    pub help: &'static str,
    /// The kinds of port that take it, or `None` for all that have frames and for `further_kinds`.
    pub kinds: Option<&'static [PortKind]>,
    pub further_kinds: &'static [PortKind],
    /// Whether it can change under a connected guest.
    pub is_live: bool,
    /// Whether it limits what a port may do. An empty value is then refused: it may be a variable that was never set.
    pub is_restriction: bool,
    /// Whether it says where a port belongs, and so returns the loose end of a wire to the bridge.
    pub is_placing: bool,
    /// Whether its value is a path, which then starts where a socket's would.
    pub names_a_file: bool,
}

impl KeyInfo {
    pub fn suits(&self, kind: PortKind) -> bool {
        self.kinds.map_or(kind.has_frames || self.further_kinds.contains(&kind), |kinds| kinds.contains(&kind))
    }
}

impl<T> Key<T> {
    /// A key of every kind of port that has frames, which can change under a connected guest.
    pub const fn new(
        name: &'static str,
        values: &'static str,
        help: &'static str,
        parse: fn(&mut T, &str) -> Result<(), KeyError>,
    ) -> Self {
        let info = KeyInfo {
            name,
            values,
            help,
            kinds: None,
            further_kinds: &[],
            is_live: true,
            is_restriction: false,
            is_placing: false,
            names_a_file: false,
        };
        Self { info, parse, format: None }
    }

    pub const fn only_for(mut self, kinds: &'static [PortKind]) -> Self {
        self.info.kinds = Some(kinds);
        self
    }

    pub const fn also_for(mut self, kinds: &'static [PortKind]) -> Self {
        self.info.further_kinds = kinds;
        self
    }

    pub const fn not_live(mut self) -> Self {
        self.info.is_live = false;
        self
    }

    pub const fn restriction(mut self) -> Self {
        self.info.is_restriction = true;
        self
    }

    pub const fn placing(mut self) -> Self {
        self.info.is_placing = true;
        self.restriction()
    }

    pub const fn naming_a_file(mut self) -> Self {
        self.info.names_a_file = true;
        self
    }

    pub const fn formatted_by(mut self, format: fn(&T) -> String) -> Self {
        self.format = Some(format);
        self
    }

    /// Returns the value as it is to be reported and saved.
    pub fn set(&self, target: &mut T, text: &str) -> Result<String, KeyError> {
        (self.parse)(target, text)?;
        Ok(match (self.format, unless_none(text)) {
            (Some(format), Some(_)) => format(target),
            _ => text.to_owned(),
        })
    }
}

/// A key as people type it, in the form in which it is known.
pub fn normal_key(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace('_', "-")
}
