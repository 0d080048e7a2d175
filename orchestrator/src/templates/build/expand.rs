//! Variables in a step's arguments, as in a Dockerfile. No command is ever run for it.

use std::collections::BTreeMap;

/// Replaces `$NAME`, `${NAME}`, `${NAME:-word}` and `${NAME:+word}`, and makes `\$` a dollar sign. All else stays.
pub fn expand(text: &str, variables: &BTreeMap<String, String>) -> String {
    expand_within(text, variables, MAX_NESTING)
}

/// Returns text that [`expand`] turns into this very text.
pub fn literal(text: &str) -> String {
    text.replace('$', "\\$")
}

const MAX_NESTING: usize = 16;

fn expand_within(mut text: &str, variables: &BTreeMap<String, String>, nesting: usize) -> String {
    let mut out = String::new();
    while let Some((before, after)) = text.split_once('$') {
        let escaped = before.strip_suffix('\\');
        let reference = (escaped.is_none() && nesting > 0).then(|| reference(after, variables, nesting - 1)).flatten();
        let (value, rest) = reference.unwrap_or(("$".to_owned(), after));
        out.extend([escaped.unwrap_or(before), &value]);
        text = rest;
    }
    out + text
}

/// The value of what follows a dollar sign, and the text after it.
fn reference<'a>(text: &'a str, variables: &BTreeMap<String, String>, nesting: usize) -> Option<(String, &'a str)> {
    let braced = text.strip_prefix('{');
    let text = braced.unwrap_or(text);
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()));
    name.chars().next().filter(|first| !first.is_ascii_digit())?;
    let value = variables.get(name).cloned().unwrap_or_default();
    if braced.is_none() {
        return Some((value, rest));
    }
    let mut depth = 1;
    let end = rest.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    })?;
    let value = match rest[..end].split_at_checked(2) {
        Some((":-", word)) if value.is_empty() => expand_within(word, variables, nesting),
        Some((":+", word)) if !value.is_empty() => expand_within(word, variables, nesting),
        Some((":-" | ":+", _)) => value,
        _ if end == 0 => value,
        _ => return None,
    };
    Some((value, &rest[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_variables_are_replaced() {
        let variables = [("A".to_owned(), "$B".to_owned()), ("B".to_owned(), "b".to_owned())].into();
        for (text, expected) in [
            ("/x:$B:${B}é$C.", "/x:b:bé."),
            ("$A", "$B"),
            ("${C:-${B}/{d}} ${B:-no} ${B:+:$B} ${C:+no}", "b/{d} b :b "),
            (r"\$B \n $$ $1 $(id) `id` 5$", r"$B \n $$ $1 $(id) `id` 5$"),
            ("${B ${} ${B%x}", "${B ${} ${B%x}"),
        ] {
            assert_eq!(expand(text, &variables), expected);
            assert_eq!(expand(&literal(text), &variables), text);
        }
        assert!(expand(&("${C:-".repeat(5000) + &"}".repeat(5000)), &variables).starts_with("${C:-"));
    }
}
