//! Text in which the base image's variables are still to be filled in. Only the node knows those.

use super::Problem;

#[derive(Clone, Default)]
pub struct Value(Vec<Part>);

#[derive(Clone)]
enum Part {
    Text(String),
    /// A variable's name, with its `:-` or `:+` operator and the operand if it has one.
    Variable(String, Option<(&'static str, Value)>),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self(vec![Part::Text(text.to_owned())])
    }
}

impl Value {
    pub fn variable(name: &str, operation: Option<(&'static str, Value)>) -> Self {
        Self(vec![Part::Variable(name.to_owned(), operation)])
    }

    pub fn push(&mut self, c: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(c),
            _ => self.0.push(Part::Text(c.into())),
        }
    }

    pub fn append(&mut self, other: Value) {
        for part in other.0 {
            match part {
                Part::Text(text) => text.chars().for_each(|c| self.push(c)),
                variable => self.0.push(variable),
            }
        }
    }

    pub fn mentions(&self, wanted: &str) -> bool {
        self.0.iter().any(|part| match part {
            Part::Text(_) => false,
            Part::Variable(name, operation) => {
                name == wanted || operation.as_ref().is_some_and(|(_, operand)| operand.mentions(wanted))
            }
        })
    }

    pub fn known(&self) -> Result<String, Problem> {
        let text = self.0.iter().map(|part| match part {
            Part::Text(text) => Ok(text.as_str()),
            Part::Variable(name, _) => Err(Problem::UnknownHere(name.clone())),
        });
        text.collect()
    }

    /// Formats the value in the node's notation, whose only escape is `\$`.
    pub fn for_node(&self) -> Result<String, Problem> {
        let mut written = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => written += &text.replace('$', "\\$"),
                Part::Variable(name, _) if written.ends_with('\\') => return Err(Problem::UnknownHere(name.clone())),
                Part::Variable(name, None) => written += &format!("${{{name}}}"),
                Part::Variable(name, Some((operator, operand))) => {
                    if operand.0.iter().any(|part| matches!(part, Part::Text(text) if text.contains(['{', '}']))) {
                        return Err(Problem::UnknownHere(name.clone()));
                    }
                    written += &format!("${{{name}{operator}{}}}", operand.for_node()?);
                }
            }
        }
        Ok(written)
    }

    /// Formats the value as the right side of a shell assignment.
    pub fn for_shell(&self) -> String {
        let written = self.0.iter().map(|part| match part {
            Part::Text(text) => quote(text),
            Part::Variable(name, None) => format!("\"${name}\""),
            Part::Variable(name, Some((operator, operand))) => format!("${{{name}{operator}{}}}", operand.for_shell()),
        });
        written.collect()
    }
}

pub fn quote(text: &str) -> String {
    shlex::try_quote(text).expect("text with a NUL has been refused").into_owned()
}
