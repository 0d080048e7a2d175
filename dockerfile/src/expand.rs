//! Expands Docker's quotes, escapes and `$` forms.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::Peekable;
use std::str::Chars;

use super::Problem;
use super::value::Value;
use crate::pattern;

const MAX_NESTING: usize = 32;
/// An operator must come before any shorter one that is its prefix.
const OPERATORS: [&str; 12] = [":-", ":+", ":?", "-", "+", "?", "##", "#", "%%", "%", "//", "/"];

#[derive(Default)]
pub struct Scope {
    /// The ARGs that have a value.
    pub args: BTreeMap<String, Value>,
    pub args_without_value: BTreeSet<String>,
    /// The variables that ENV has set to a value that is known without the base image.
    pub env: BTreeMap<String, String>,
    /// Before FROM, a variable that the Dockerfile has not set is unset. After it, the image may have set it.
    pub has_image: bool,
}

impl Scope {
    /// Expands text that may still refer to the image's variables, which the node fills in later.
    pub fn value(&self, text: &str, escape: char) -> Result<Value, Problem> {
        Reader { scope: self, text: text.chars().peekable(), escape, quotes: true, local: false, depth: 0 }.until(None)
    }

    /// Expands text whose whole value must be known now, without the image's variables.
    pub fn known(&self, text: &str, escape: char) -> Result<String, Problem> {
        let text = text.chars().peekable();
        Reader { scope: self, text, escape, quotes: true, local: true, depth: 0 }.until(None)?.known()
    }

    pub fn heredoc(&self, body: &str) -> Result<String, Problem> {
        let text = body.chars().peekable();
        Reader { scope: self, text, escape: '\\', quotes: false, local: true, depth: 0 }.until(None)?.known()
    }
}

struct Reader<'a> {
    scope: &'a Scope,
    text: Peekable<Chars<'a>>,
    escape: char,
    quotes: bool,
    /// An ARG without a value counts as unset, though the image might have a variable of the same name.
    local: bool,
    depth: usize,
}

impl Reader<'_> {
    fn until(&mut self, end: Option<char>) -> Result<Value, Problem> {
        let mut value = Value::default();
        loop {
            match self.text.next() {
                next if next == end => return Ok(value),
                None => return Err(Problem::Unclosed(end.unwrap_or_default())),
                Some('$') => value.append(self.dollar()?),
                Some(quote @ ('\'' | '"')) if self.quotes => self.quoted(quote, &mut value)?,
                Some(c) if c == self.escape => self.text.next().into_iter().for_each(|c| value.push(c)),
                Some(c) => value.push(c),
            }
        }
    }

    fn quoted(&mut self, quote: char, value: &mut Value) -> Result<(), Problem> {
        let escape = self.escape;
        loop {
            match self.text.next().ok_or(Problem::Unclosed(quote))? {
                c if c == quote => return Ok(()),
                c if quote == '\'' => value.push(c),
                '$' => value.append(self.dollar()?),
                c if c == escape => value.push(self.text.next_if(|c| ['"', '$', escape].contains(c)).unwrap_or(c)),
                c => value.push(c),
            }
        }
    }

    fn dollar(&mut self) -> Result<Value, Problem> {
        let braced = self.text.next_if_eq(&'{').is_some();
        let name: String = std::iter::from_fn(|| self.text.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
        if name.is_empty() {
            return if braced { Err(Problem::Expected("a variable's name after ${")) } else { Ok("$".into()) };
        }
        if !braced || self.text.next_if_eq(&'}').is_some() {
            return self.substitute(&name, "", Value::default(), Value::default());
        }
        let ahead: String = self.text.clone().take(2).collect();
        let operator = OPERATORS.into_iter().find(|operator| ahead.starts_with(operator));
        let operator = operator.ok_or(Problem::Expected("} or one of :- :+ :? - + ? # % / after a variable's name"))?;
        self.text.nth(operator.len() - 1);
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(Problem::Expected("variables that are nested at most 32 deep"));
        }
        let replaced = if operator.starts_with('/') { self.until(Some('/'))? } else { Value::default() };
        let operand = self.until(Some('}'))?;
        self.depth -= 1;
        self.substitute(&name, operator, replaced, operand)
    }

    fn substitute(&self, name: &str, operator: &'static str, old: Value, operand: Value) -> Result<Value, Problem> {
        let Scope { args, args_without_value, env, has_image } = self.scope;
        let value = args.get(name).cloned().or_else(|| env.get(name).map(|text| text.as_str().into()));
        let node_can = matches!(operator, "" | ":-" | ":+");
        let unset = !has_image
            || name.starts_with(|c: char| c.is_ascii_digit())
            || (args_without_value.contains(name) && (self.local || !node_can));
        match &value {
            Some(value) if operator.is_empty() => return Ok(value.clone()),
            None if !unset && node_can => {
                return Ok(Value::variable(name, (!operator.is_empty()).then_some((operator, operand))));
            }
            None if !unset => return Err(Problem::UnknownHere(name.to_owned())),
            _ => {}
        }
        let text = value.as_ref().map(Value::known).transpose()?.unwrap_or_default();
        let missing = value.is_none() || (operator.starts_with(':') && text.is_empty());
        Ok(match operator.trim_start_matches(':') {
            "-" if missing => operand,
            "+" if !missing => operand,
            "+" => Value::default(),
            "?" if missing => return Err(Problem::Unset { name: name.to_owned(), message: operand.known()? }),
            "" | "-" | "?" => text.as_str().into(),
            "/" | "//" => replace(&text, &old.known()?, &operand.known()?, operator == "//")?.as_str().into(),
            _ => trim(&text, operator, &operand.known()?)?.into(),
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
