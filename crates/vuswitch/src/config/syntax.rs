//! The TOML parser's errors: how many of them are worth finding, and what they mean to a person.

use toml::de::{DeTable, Error};

/// How much is read from a syntax error on. The parser keeps every error that it meets, at 400 bytes for each byte.
const WINDOW: usize = 64 << 10;
/// How far a hint looks to each side.
const REACH: usize = 200;

/// Ever longer starts of `text`, and then all of it. Damage that shows in one spares the cost of parsing the rest.
pub fn growing_starts(text: &str) -> [&str; 3] {
    [cut_before(text, text.len() / 32), cut_before(text, text.len() / 8), text]
}

/// The start of `text` in which the parser meets a bounded number of errors. That is all of a sound or short file.
pub fn part_worth_reading(text: &str) -> &str {
    // The parser checks the whole structure before any value, so it may pass over bad values to its first error.
    let mut part = text;
    for _ in 0..2 {
        let Err(error) = DeTable::parse(part) else { break };
        let at = offset(&error);
        let sound = &part[..part[..part.floor_char_boundary(at)].rfind('\n').unwrap_or(0)];
        let earlier = DeTable::parse(sound).err().map(|error| offset(&error));
        part = cut_before(part, earlier.unwrap_or(at) + WINDOW);
    }
    part
}

/// Ends before a table where it can, so that the cut makes no mistake of its own.
fn cut_before(text: &str, limit: usize) -> &str {
    if limit >= text.len() {
        return text;
    }
    let part = &text[..text.floor_char_boundary(limit)];
    let end = ["\n[", "\n"].into_iter().find_map(|start| part.rfind(start).filter(|&end| end + WINDOW / 2 > limit));
    &part[..end.unwrap_or(part.len())]
}

pub fn offset(error: &Error) -> usize {
    error.span().map_or(0, |span| span.start)
}

pub fn explain(text: &str, error: &Error) -> String {
    let (before, after) = text.split_at(text.floor_char_boundary(offset(error)));
    let before = before[before.ceil_char_boundary(before.len().saturating_sub(REACH))..].rsplit('\n').next();
    let after = after[..after.floor_char_boundary(REACH)].split(['\n', '#']).next();
    let before = before.unwrap_or_default();
    let after = after.unwrap_or_default();
    let message = error.message().replace('\n', "; ");
    if let Some(character) = look_alike(before).or_else(|| look_alike(after)) {
        return format!("{message}; type a plain space or quote in place of U+{:04X}", u32::from(character));
    }
    match bare_value(before, after) {
        Some(value) => format!("{value} is not a number, so it needs quotes; write \"{value}\""),
        None => message,
    }
}

/// Text from a web page or a word processor has spaces and quotes that only look like TOML's.
fn look_alike(text: &str) -> Option<char> {
    text.chars().filter(|it| !it.is_ascii()).find(|it| it.is_whitespace() || "‘’“”\u{200b}".contains(*it))
}

/// The word around an error, if it stands where a value does. TOML takes `20-29` for a date and `100mbit` for a number.
fn bare_value(before: &str, after: &str) -> Option<String> {
    let is_in_word = |it: char| it.is_ascii_alphanumeric() || "+-_.:/".contains(it);
    let ahead = before.trim_end_matches(is_in_word);
    let behind = after.trim_start_matches(is_in_word);
    let word = [&before[ahead.len()..], &after[..after.len() - behind.len()]].concat();
    let ahead = ahead.trim();
    let behind = behind.trim();
    let is_whole_value = ahead.ends_with('=') && ahead.matches('=').count() == 1 && behind.is_empty();
    let is_item = (ahead.is_empty() && behind.starts_with(',') || ahead.contains('=') && ahead.ends_with(['[', ',']))
        && (behind.is_empty() || behind.starts_with([',', ']']));
    let is_text = word.parse::<f64>().is_err() && !["", "true", "false"].contains(&word.as_str());
    (is_text && (is_whole_value || is_item)).then_some(word)
}
