//! Users' text, escaped so that a shell and a terminal each take it as text.

use shlex::QuoteError;

/// Whether a terminal shows the character as itself, and lets it change nothing around it.
pub fn is_printable(character: char) -> bool {
    character.is_ascii_graphic() || character.escape_debug().len() == 1
}

/// Lines for a terminal or a log. What is not printable is escaped as in JSON, so a line of JSON stays one.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match is_printable(character) || character == '\n' {
            true => escaped.push(character),
            false => escaped.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}"))),
        }
    }
    escaped
}

/// One word for any POSIX shell. It must not end with a newline, which command substitution would drop.
pub fn shell_word(text: &str) -> Result<String, QuoteError> {
    if text.chars().all(is_printable) {
        return Ok(shlex::try_quote(text)?.into_owned());
    }
    // Quotes would send these characters to the terminal, and dash lacks $'...'.
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"/.,=_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    Ok(format!("\"$(printf '{}')\"", text.bytes().map(escape).collect::<String>()))
}
