//! The patterns that the SDKs take as a COPY's source: `*`, `?`, `[a-z]`, `{a,b}`, and `**` for any number of folders.

use std::io;
use std::path::Path;

use crate::archive::{inside, invalid};

const MAX_ALTERNATIVES: usize = 1024;

/// Alternatives, each a list of path components.
pub struct Pattern(Vec<Vec<Vec<char>>>);

impl Pattern {
    pub fn new(source: &str) -> io::Result<Self> {
        // Python's SDK treats braces literally, so the unexpanded text stays among the alternatives.
        let mut texts = vec![source.to_owned()];
        let mut next = 0;
        while let Some(text) = texts.get(next) {
            texts.extend(expand_first_braces(text));
            if texts.len() > MAX_ALTERNATIVES {
                return Err(invalid(format!("its braces give more than {MAX_ALTERNATIVES} alternatives")));
            }
            next += 1;
        }
        texts.iter().map(|text| Ok(components(&inside(text.as_ref())?))).collect::<io::Result<_>>().map(Self)
    }

    /// How many leading components of `path` name the outermost match.
    pub fn matched_depth(&self, path: &Path) -> Option<usize> {
        let names = components(path);
        let matches = |pattern: &Vec<Vec<char>>, depth| {
            wildcard(
                pattern,
                &names[..depth],
                |part| part[..] == ['*', '*'],
                |rest, name| {
                    (rest[0] == *name || wildcard(&rest[0], name, |c| *c == '*', match_character)).then_some(1)
                },
            )
        };
        (0..=names.len()).find(|depth| self.0.iter().any(|pattern| matches(pattern, *depth)))
    }
}

fn components(path: &Path) -> Vec<Vec<char>> {
    path.iter().map(|name| name.to_string_lossy().chars().collect()).collect()
}

fn expand_first_braces(text: &str) -> Vec<String> {
    let innermost = text.match_indices('}').find_map(|(close, _)| {
        let open = text[..close].rfind('{')?;
        let choices = &text[open + 1..close];
        (choices.contains(',') && !choices.contains('}')).then_some((&text[..open], choices, &text[close + 1..]))
    });
    let Some((before, choices, after)) = innermost else { return Vec::new() };
    choices.split(',').map(|choice| format!("{before}{choice}{after}")).collect()
}

/// `match_one` says how much of the pattern it used on one item. Only the last star is ever retried, which suffices.
fn wildcard<T>(
    pattern: &[T],
    items: &[T],
    is_star: impl Fn(&T) -> bool,
    match_one: impl Fn(&[T], &T) -> Option<usize>,
) -> bool {
    let (mut at, mut item, mut retry) = (0, 0, None);
    while item < items.len() {
        if pattern.get(at).is_some_and(&is_star) {
            at += 1;
            retry = Some((at, item + 1));
        } else if let Some(used) = pattern.get(at).and_then(|_| match_one(&pattern[at..], &items[item])) {
            (at, item) = (at + used, item + 1);
        } else if let Some(resumed) = retry {
            (at, item) = resumed;
            retry = Some((at, item + 1));
        } else {
            return false;
        }
    }
    pattern[at..].iter().all(is_star)
}

fn match_character(pattern: &[char], character: &char) -> Option<usize> {
    match pattern {
        ['?', ..] => Some(1),
        ['\\', escaped, ..] => (escaped == character).then_some(2),
        ['[', rest @ ..] => {
            let negated = matches!(rest, ['!' | '^', ..]);
            let class = &rest[usize::from(negated)..];
            // A bracket that comes first is a member.
            let Some(last) = class.iter().skip(1).position(|c| *c == ']') else {
                return (*character == '[').then_some(1);
            };
            (in_class(&class[..=last], *character) != negated).then_some(usize::from(negated) + last + 3)
        }
        _ => (pattern.first() == Some(character)).then_some(1),
    }
}

fn in_class(class: &[char], character: char) -> bool {
    match class {
        [low, '-', high, rest @ ..] => (*low..=*high).contains(&character) || in_class(rest, character),
        [member, rest @ ..] => *member == character || in_class(rest, character),
        [] => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_outermost_match_counts() {
        for (source, path, depth) in [
            (".", "a/b", Some(0)),
            ("./src/", "src/a/b", Some(1)),
            ("src", "src2/a", None),
            ("*.py", ".a.py", Some(1)),
            ("*.py", "d/a.py", None),
            ("**/*.py", "d/e/a.py", Some(3)),
            ("src/**", "src/a", Some(1)),
            ("?[!a-c][]x]", "éd]", Some(1)),
            ("[a-c]", "d", None),
            ("app/[id]", "app/[id]/page", Some(2)),
            ("{a,b/{c,d}}.txt", "b/d.txt", Some(2)),
        ] {
            assert_eq!(Pattern::new(source).unwrap().matched_depth(Path::new(path)), depth, "{source} on {path}");
        }
    }
}
