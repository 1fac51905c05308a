//! Makes text from files and models safe to print.

use std::borrow::Cow;

/// Escapes the characters that could control a terminal. Newlines and tabs stay.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(controls_terminal) {
        return Cow::Borrowed(text);
    }

    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if controls_terminal(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    Cow::Owned(escaped)
}

fn controls_terminal(character: char) -> bool {
    // Unicode's bidirectional controls change the order in which text is displayed.
    let is_bidi_control = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    is_bidi_control || (character.is_control() && character != '\n' && character != '\t')
}
