//! The values of port keys. Case does not matter.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use vuswitch_core::Rate;
use vuswitch_vhost_port::FeatureOffer;

const LONGEST_NAME: usize = 128;

pub fn name(text: &str) -> Result<String> {
    let is_plain = !text.chars().any(char::is_control) && (1..=LONGEST_NAME).contains(&text.len());
    ensure!(is_plain, "a name has 1 to {LONGEST_NAME} bytes and no control characters");
    Ok(text.to_owned())
}

/// Yes or no, in the key's own words or any of the usual ones.
pub fn switch(text: &str, [yes, no]: [&str; 2]) -> Result<bool> {
    let pairs = [[yes, no], ["on", "off"], ["yes", "no"], ["true", "false"], ["1", "0"]];
    let words = pairs.map(|[yes, no]| [(yes, true), (no, false)]);
    choice(text, words.as_flattened()).map_err(|_| anyhow!("use {yes} or {no}"))
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, value)| value);
    found.ok_or_else(|| one_of(choices.iter().map(|(name, _)| name)))
}

pub fn variant<T: ValueEnum>(text: &str) -> Result<T> {
    let names =
        T::value_variants().iter().filter_map(|variant| Some(variant.to_possible_value()?.get_name().to_owned()));
    T::from_str(text, true).map_err(|_| one_of(names))
}

fn one_of(names: impl Iterator<Item = impl ToString>) -> anyhow::Error {
    anyhow!("use one of {}", names.map(|name| name.to_string()).collect::<Vec<_>>().join(", "))
}

pub fn number_or_auto(text: &str, range: RangeInclusive<u16>) -> Result<Option<u16>> {
    match text.parse() {
        Ok(number) if range.contains(&number) => Ok(Some(number)),
        _ if text.eq_ignore_ascii_case("auto") => Ok(None),
        _ => Err(anyhow!("use a number from {} to {}, or auto", range.start(), range.end())),
    }
}

pub fn group(text: &str) -> Result<u32> {
    let by_name = nix::unistd::Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw());
    by_name
        .or(text.parse().ok().filter(|&id| id != u32::MAX))
        .context("there is no such group; use a group's name or number")
}

pub fn offer(text: &str) -> Result<FeatureOffer> {
    let names = super::policy::items(text).map(super::normal_key);
    names.filter(|name| name != "none").try_fold(FeatureOffer::default(), |offer, name| {
        offer.without(&name).ok_or_else(|| anyhow!("{}, joined by +", one_of(FeatureOffer::optional_features())))
    })
}

pub fn rate(text: &str) -> Result<Option<Rate>> {
    if ["", "off", "none", "unlimited"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Ok(None);
    }
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let prefixes = [("k", 1e3), ("m", 1e6), ("g", 1e9), ("", 1.0)];
    let rate = prefixes.into_iter().find_map(|(prefix, factor)| {
        let amount =
            Some((number.parse::<f64>().ok()? * factor).round()).filter(|amount| (1.0..=1e15).contains(amount))?;
        // "bps" is left out: it means bits to most people, and bytes to `tc`.
        match unit.strip_prefix(prefix)? {
            "bit" | "bit/s" | "bits" => Some(Rate::BitsPerSecond(amount as u64)),
            "pps" => Some(Rate::FramesPerSecond(amount as u64)),
            _ => None,
        }
    });
    rate.map(Some)
        .context("use a number above 0 with bit, kbit, mbit, gbit, pps, kpps or mpps, such as 100mbit, or off")
}
