//! Translates Docker's patterns into the notation of the `glob` crate.

use glob::{MatchOptions, Pattern};

pub const BY_COMPONENT: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: false };

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a valid pattern; write [[] for a bracket")]
pub struct BadPattern(String);

pub fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Compiles a pattern in which `**` means the same as `*`.
pub fn of_text(text: &str) -> Result<Pattern, BadPattern> {
    Pattern::new(&translate(text)).map_err(|_| BadPattern(text.to_owned()))
}

/// Compiles a pattern in which `**` matches any number of folders.
pub fn of_path(path: &str) -> Result<Pattern, BadPattern> {
    let component = |text: &str| match text {
        "**" => text.to_owned(),
        _ if text.starts_with("**") => format!("**/{}", translate(text)),
        _ => translate(text),
    };
    Pattern::new(&Vec::from_iter(path.split('/').map(component)).join("/")).map_err(|_| BadPattern(path.to_owned()))
}

fn translate(text: &str) -> String {
    let (mut chars, mut translated) = (text.chars().peekable(), String::new());
    while let Some(c) = chars.next() {
        match c {
            '\\' => translated += &Pattern::escape(&chars.next().unwrap_or(c).to_string()),
            '[' if chars.next_if_eq(&'^').is_some() => translated += "[!",
            '*' if chars.peek() == Some(&'*') => {}
            _ => translated.push(c),
        }
    }
    translated
}
