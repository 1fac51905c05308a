//! Parsers for the values of flags that several commands have.

use arc_settings::Strategy;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

/// A whole number from `min` to `max`, both included.
pub(super) fn within(min: usize, max: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min as u64..=max as u64)
}

pub(super) fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

pub(super) fn strategy_name() -> impl TypedValueParser<Value = Strategy> {
    PossibleValuesParser::new(Strategy::ALL.map(Strategy::name))
        .try_map(|name| serde_json::from_value::<Strategy>(name.into()))
}
