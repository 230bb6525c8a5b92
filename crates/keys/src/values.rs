//! The values that several keys take. Case does not matter.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use vuswitch_core::{MacAddr, Rate};

use crate::ensure;
use crate::error::{KeyError, quoted};

const LONGEST_NAME: usize = 128;

/// The value of a key that has no default, unless it clears that key.
pub fn unless_none(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty() && !text.eq_ignore_ascii_case("none"))
}

/// The value of such a key.
pub fn optional<T>(text: &str, parse: fn(&str) -> Result<T, KeyError>) -> Result<Option<T>, KeyError> {
    unless_none(text).map(parse).transpose()
}

/// The items of a list, however people join them.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(['+', ',']).map(str::trim).filter(|item| !item.is_empty())
}

pub fn name(text: &str) -> Result<String, KeyError> {
    let is_plain = !text.chars().any(char::is_control) && (1..=LONGEST_NAME).contains(&text.len());
    ensure!(is_plain, "a name has 1 to {LONGEST_NAME} bytes and no control characters");
    Ok(text.to_owned())
}

/// On or off, in any of the usual words.
pub fn switch(text: &str) -> Result<bool, KeyError> {
    let pairs = [["on", "off"], ["yes", "no"], ["true", "false"], ["1", "0"]];
    let words = pairs.map(|[yes, no]| [(yes, true), (no, false)]);
    choice(text, words.as_flattened()).map_err(|_| KeyError::new("use on or off"))
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, KeyError> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, value)| value);
    found.ok_or_else(|| one_of(choices.iter().map(|&(name, _)| name)))
}

/// The complaint about a value that is none of these.
pub fn one_of<'a>(names: impl Iterator<Item = &'a str>) -> KeyError {
    KeyError::new(format_args!("use one of {}", names.collect::<Vec<_>>().join(", ")))
}

pub fn number<T: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<T>) -> Result<T, KeyError> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| KeyError::new(format_args!("use a number from {} to {}", range.start(), range.end())))
}

pub fn number_or_auto(text: &str, range: RangeInclusive<u16>) -> Result<Option<u16>, KeyError> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    number(text, range).map(Some).map_err(|error| KeyError::new(format_args!("{error}, or auto")))
}

pub fn rate(text: &str) -> Result<Option<Rate>, KeyError> {
    const FORM: &str = "use a number above 0 with bit, kbit, mbit, gbit, pps, kpps or mpps, such as 100mbit, or off";
    if is_off(text) || text.eq_ignore_ascii_case("unlimited") {
        return Ok(None);
    }
    let (number, unit) = number_and_unit(text).ok_or_else(|| KeyError::new(FORM))?;
    let prefixes = [("k", 1e3), ("m", 1e6), ("g", 1e9), ("", 1.0)];
    let rate = prefixes.into_iter().find_map(|(prefix, factor)| {
        let amount = Some((number * factor).round()).filter(|amount| (1.0..=1e15).contains(amount))?;
        // "bps" is left out: it means bits to most people, and bytes to `tc`.
        match unit.strip_prefix(prefix)? {
            "bit" | "bit/s" | "bits" => Some(Rate::BitsPerSecond(amount as u64)),
            "pps" => Some(Rate::FramesPerSecond(amount as u64)),
            _ => None,
        }
    });
    rate.map(Some).ok_or_else(|| KeyError::new(FORM))
}

/// A time such as `20ms` or `0.5s`. `off` is none.
pub fn duration(text: &str, longest: Duration) -> Result<Duration, KeyError> {
    let parse = || {
        let (number, unit) = number_and_unit(text)?;
        let nanos = match &*unit {
            "us" | "µs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "" if number == 0.0 => 0.0,
            _ => return None,
        };
        Some(Duration::from_nanos((number * nanos).round() as u64)).filter(|&time| time <= longest)
    };
    let time = if is_off(text) { Some(Duration::ZERO) } else { parse() };
    time.ok_or_else(|| {
        KeyError::new(format_args!("use a time of up to {longest:?} with us, ms or s, such as 20ms, or off"))
    })
}

/// A number of bytes such as `16M` or `4GiB`. As in QEMU, each unit is 1,024 of the last.
pub fn size(text: &str) -> Result<u64, KeyError> {
    let parse = || {
        let (number, unit) = number_and_unit(text)?;
        let prefix = unit.trim_end_matches('b').trim_end_matches('i');
        let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix)?;
        Some((number * (1u64 << (10 * power)) as f64) as u64)
    };
    parse().ok_or_else(|| KeyError::new("use a size with K, M or G, such as 16M"))
}

/// A percentage, as a number from 0 to 1. `off` is 0. The sign is needed, because `0.1` could mean either.
pub fn percentage(text: &str) -> Result<f64, KeyError> {
    match number_and_unit(text) {
        _ if is_off(text) => Ok(0.0),
        Some((number, unit)) if unit == "%" && number <= 100.0 || unit.is_empty() && number == 0.0 => {
            Ok(number / 100.0)
        }
        _ => Err(KeyError::new("use a percentage from 0% to 100% with its sign, such as 0.5%, or off")),
    }
}

pub fn is_off(text: &str) -> bool {
    unless_none(text).is_none_or(|text| text.eq_ignore_ascii_case("off"))
}

/// The number is not negative, and the unit is in lower case.
fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// A source address: `02:ab:00:00:00:01`, `02-AB-00-00-00-01`, `2:ab:0:0:0:1`, `02ab.0000.0001` or `02ab00000001`.
pub fn mac_address(text: &str) -> Result<MacAddr, KeyError> {
    let groups: Vec<_> = text.splitn(13, [':', '-', '.']).collect();
    let width = 12 / groups.len().min(12);
    let fits = |group: &&str| group.len() == width || (width == 2 && group.len() == 1);
    let digits: String = groups.iter().map(|group| format!("{group:0>width$}")).collect();
    let is_whole = groups.iter().all(fits) && digits.len() == 12 && digits.chars().all(|it| it.is_ascii_hexdigit());
    let number = u64::from_str_radix(&digits, 16).unwrap_or_default();
    ensure!(is_whole, "{} is not a MAC address; write it like 02:ab:00:00:00:01", quoted(text));
    let [_, _, bytes @ ..] = number.to_be_bytes();
    ensure!(bytes[0] & 1 == 0 && number != 0, "{text} is a multicast or zero address, which no frame may come from");
    Ok(MacAddr(bytes))
}
