//! Keeping a name from steering the terminal. An interface, a file or a process can have any.

/// `text` with each control character written as Rust would, such as `\n` or `\u{1b}`.
pub fn text(text: &str) -> String {
    escape(text, |letter| letter.escape_default().to_string())
}

/// The same JSON on one line, with escapes for the control characters that JSON allows in a string.
pub fn json(json: &str) -> String {
    escape(json, |letter| format!("\\u{:04x}", u32::from(letter)))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        // These break a line, or reorder what follows them.
        let moves_text = matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if letter.is_control() || moves_text {
            escaped += &spell(letter);
        } else {
            escaped.push(letter);
        }
    }
    escaped
}
