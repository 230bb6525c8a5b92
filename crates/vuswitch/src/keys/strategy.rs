//! The names of the strategies.

use std::sync::LazyLock;

use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::custom::Custom;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StrategyName {
    #[default]
    Copy,
    Remap,
    S2h,
    /// The one that this program added to the command.
    Custom(&'static Custom),
}

impl StrategyName {
    fn name_and_help(self) -> (&'static str, &'static str) {
        match self {
            Self::Copy => ("copy", "One copy, guest to guest"),
            Self::Remap => ("remap", "Swap pages through kvm-helper, and copy where that cannot be done"),
            Self::S2h => ("s2h", "A setter beside each guest; the switch maps no guest memory"),
            Self::Custom(custom) => (custom.name, "This program's own"),
        }
    }
}

impl ValueEnum for StrategyName {
    fn value_variants<'a>() -> &'a [Self] {
        // A program's own comes first, so that it keeps its name if a later release uses that too.
        static ALL: LazyLock<Vec<StrategyName>> = LazyLock::new(|| {
            let built_in = [StrategyName::Copy, StrategyName::Remap, StrategyName::S2h];
            Custom::get().map(StrategyName::Custom).into_iter().chain(built_in).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = self.name_and_help();
        Some(PossibleValue::new(name).help(help))
    }
}

impl std::fmt::Display for StrategyName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.name_and_help().0)
    }
}
