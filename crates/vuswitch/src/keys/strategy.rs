//! The names of the strategies.

use vuswitch_keys::{KeyError, values};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StrategyName {
    #[default]
    Copy,
    Remap,
    S2h,
    /// One that this program added to its switch.
    Custom(&'static str),
}

impl StrategyName {
    /// A program's own come first, so that they keep their names if a later release uses those too.
    pub fn all(custom: &[&'static str]) -> impl Iterator<Item = Self> {
        custom.iter().copied().map(Self::Custom).chain([Self::Copy, Self::Remap, Self::S2h])
    }

    pub fn parse(text: &str, custom: &[&'static str]) -> Result<Self, KeyError> {
        let choices: Vec<_> = Self::all(custom).map(|strategy| (strategy.name(), strategy)).collect();
        values::choice(text, &choices)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::Remap => "remap",
            Self::S2h => "s2h",
            Self::Custom(name) => name,
        }
    }
}

impl std::fmt::Display for StrategyName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.name())
    }
}
