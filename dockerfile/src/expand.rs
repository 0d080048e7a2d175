//! A stage's variables, and the expansion of Docker's quotes, escapes and `$` forms.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;
use std::str::Chars;

use super::{Problem, lines, pattern};

/// Stands for the value of a variable that the image may have, while that image is not known. No real text has it.
pub const UNKNOWN: &str = "\0";
const MAX_NESTING: usize = 32;
/// Variables that repeat each other would otherwise grow without bounds.
const MAX_VALUE_BYTES: usize = 512 << 10;
const MAX_MATCHED_BYTES: usize = 1 << 10;
const MAX_SCOPE_BYTES: usize = 1 << 20;
/// An operator must come before any shorter one that is its prefix.
const OPERATORS: [&str; 12] = [":-", ":+", ":?", "-", "+", "?", "##", "#", "%%", "%", "//", "/"];

#[derive(Clone, Default)]
pub struct Scope {
    pub escape: char,
    /// The ARGs that have a value. One hides a variable of the same name, until an ENV sets that again.
    pub args: BTreeMap<String, String>,
    pub args_without_value: BTreeSet<String>,
    pub env: BTreeMap<String, String>,
    /// Whether `env` lacks the variables of the base image.
    pub lacks_image: bool,
}

impl Scope {
    pub fn of_args(escape: char, args: BTreeMap<String, String>) -> Self {
        Self { escape, args, ..Self::default() }
    }

    pub fn expand(&self, text: &str) -> Result<String, Problem> {
        Reader { scope: self, text: text.chars().peekable(), escape: self.escape, quotes: true, depth: 0 }.until(None)
    }

    pub fn expand_heredoc(&self, body: &str) -> Result<String, Problem> {
        Reader { scope: self, text: body.chars().peekable(), escape: '\\', quotes: false, depth: 0 }.until(None)
    }

    /// Follows an ARG. One without a value takes that of the ARG of the same name from before the first FROM.
    pub fn declare(
        &mut self,
        text: &str,
        given: &BTreeMap<String, String>,
        globals: &BTreeMap<String, String>,
    ) -> Result<(), Problem> {
        for word in lines::words(text, self.escape) {
            let (name, default) = word.split_once('=').map_or((word, None), |(name, default)| (name, Some(default)));
            let name = self.name(name)?;
            let value = match (given.get(&name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(self.expand(default)?),
                (None, None) => globals.get(&name).cloned(),
            };
            match value {
                Some(value) => drop(self.args.insert(name, value)),
                None => drop(self.args_without_value.insert(name)),
            }
            self.check_size()?;
        }
        Ok(())
    }

    /// Follows an ENV, and returns what it sets.
    pub fn set(&mut self, text: &str) -> Result<Vec<(String, String)>, Problem> {
        let words = lines::words(text, self.escape);
        let pairs = match words[0].contains('=') {
            true => words.iter().map(|word| word.split_once('=')).collect(),
            false => text.split_once(char::is_whitespace).map(|(name, value)| vec![(name, value.trim_start())]),
        };
        let pairs = pairs.ok_or(Problem::Expected("NAME=VALUE ..., with quotes around a value that has spaces"))?;
        // Every value sees the variables as they were before this instruction.
        let (before, mut set) = (self.clone(), Vec::new());
        for (name, value) in pairs {
            let (name, value) = (before.name(name)?, before.expand(value)?);
            self.args.remove(&name);
            self.env.insert(name.clone(), value.clone());
            self.check_size()?;
            set.push((name, value));
        }
        Ok(set)
    }

    fn check_size(&self) -> Result<(), Problem> {
        let bytes: usize = self.args.iter().chain(&self.env).map(|(name, value)| name.len() + value.len()).sum();
        if bytes > MAX_SCOPE_BYTES { Err(Problem::Expected("variables of at most 1 MiB in all")) } else { Ok(()) }
    }

    fn name(&self, word: &str) -> Result<String, Problem> {
        let name = self.expand(word)?;
        if name.is_empty() { Err(Problem::Expected("a name before =")) } else { Ok(name) }
    }

    fn get(&self, name: &str) -> Option<&str> {
        let is_open = self.lacks_image && !self.args_without_value.contains(name);
        let is_open = is_open && !name.starts_with(|c: char| c.is_ascii_digit());
        self.args.get(name).or(self.env.get(name)).map(String::as_str).or(is_open.then_some(UNKNOWN))
    }
}

struct Reader<'a> {
    scope: &'a Scope,
    text: Peekable<Chars<'a>>,
    escape: char,
    quotes: bool,
    depth: usize,
}

impl Reader<'_> {
    fn until(&mut self, end: Option<char>) -> Result<String, Problem> {
        let mut value = String::new();
        loop {
            match self.text.next() {
                next if next == end => return Ok(value),
                None => return Err(Problem::Unclosed(end.unwrap_or_default())),
                Some('$') => self.append_variable(&mut value)?,
                Some(quote @ ('\'' | '"')) if self.quotes => self.quoted(quote, &mut value)?,
                Some(c) if c == self.escape => value.extend(self.text.next()),
                Some(c) => value.push(c),
            }
        }
    }

    fn quoted(&mut self, quote: char, value: &mut String) -> Result<(), Problem> {
        let escape = self.escape;
        loop {
            match self.text.next().ok_or(Problem::Unclosed(quote))? {
                c if c == quote => return Ok(()),
                c if quote == '\'' => value.push(c),
                '$' => self.append_variable(value)?,
                c if c == escape => value.push(self.text.next_if(|c| ['"', '$', escape].contains(c)).unwrap_or(c)),
                c => value.push(c),
            }
        }
    }

    fn append_variable(&mut self, value: &mut String) -> Result<(), Problem> {
        value.push_str(&self.dollar()?);
        if value.len() > MAX_VALUE_BYTES { Err(Problem::Expected("a value of at most 512 KiB")) } else { Ok(()) }
    }

    fn dollar(&mut self) -> Result<String, Problem> {
        let braced = self.text.next_if_eq(&'{').is_some();
        let name: String = std::iter::from_fn(|| self.text.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
        if name.is_empty() {
            return if braced { Err(Problem::Expected("a variable's name after ${")) } else { Ok("$".into()) };
        }
        if !braced || self.text.next_if_eq(&'}').is_some() {
            return Ok(self.scope.get(&name).unwrap_or_default().to_owned());
        }
        let ahead: String = self.text.clone().take(2).collect();
        let operator = OPERATORS.into_iter().find(|operator| ahead.starts_with(operator));
        let operator = operator.ok_or(Problem::Expected("} or one of :- :+ :? - + ? # % / after a variable's name"))?;
        self.text.nth(operator.len() - 1);
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(Problem::Expected("variables that are nested at most 32 deep"));
        }
        let replaced = if operator.starts_with('/') { self.until(Some('/'))? } else { String::new() };
        let operand = self.until(Some('}'))?;
        self.depth -= 1;
        self.substitute(&name, operator, &replaced, operand)
    }

    fn substitute(&self, name: &str, operator: &str, old: &str, operand: String) -> Result<String, Problem> {
        let value = self.scope.get(name);
        let text = value.unwrap_or_default();
        let missing = value.is_none() || (operator.starts_with(':') && text.is_empty());
        Ok(match operator.trim_start_matches(':') {
            _ if text.contains(UNKNOWN) => UNKNOWN.to_owned(),
            "-" if missing => operand,
            "+" if !missing => operand,
            "+" => String::new(),
            "?" if missing => return Err(Problem::Unset { name: name.to_owned(), message: operand }),
            "-" | "?" => text.to_owned(),
            _ if old.contains(UNKNOWN) || operand.contains(UNKNOWN) => UNKNOWN.to_owned(),
            // Matching takes time with the cube of the length.
            _ if text.len().max(old.len()).max(operand.len()) > MAX_MATCHED_BYTES => {
                return Err(Problem::Expected("a value and a pattern of at most 1 KiB for #, % or /"));
            }
            "/" | "//" => replace(text, old, &operand, operator == "//")?,
            _ => trim(text, operator, &operand)?.to_owned(),
        })
    }
}

fn cuts(text: &str) -> impl DoubleEndedIterator<Item = usize> {
    text.char_indices().map(|(at, _)| at).chain([text.len()])
}

fn trim<'a>(text: &'a str, operator: &str, unwanted: &str) -> Result<&'a str, Problem> {
    let unwanted = pattern::of_text(unwanted)?;
    let splits = cuts(text).map(|at| text.split_at(at));
    let splits = splits.map(|(start, end)| if operator.starts_with('#') { (start, end) } else { (end, start) });
    let rests = splits.filter(|(cut, _)| unwanted.matches(cut)).map(|(_, rest)| rest);
    let longest_cut = operator.len() == 2;
    let rest = if longest_cut { rests.min_by_key(|rest| rest.len()) } else { rests.max_by_key(|rest| rest.len()) };
    Ok(rest.unwrap_or(text))
}

fn replace(mut text: &str, old: &str, new: &str, all: bool) -> Result<String, Problem> {
    let (old, mut result) = (pattern::of_text(old)?, String::new());
    while let Some(first) = text.chars().next() {
        match cuts(text).rfind(|&end| end > 0 && old.matches(&text[..end])) {
            Some(end) if !all => return Ok(result + new + &text[end..]),
            Some(end) => (result, text) = (result + new, &text[end..]),
            None => {
                result.push(first);
                text = &text[first.len_utf8()..];
            }
        }
    }
    Ok(result)
}
