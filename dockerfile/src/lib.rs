//! Turns a Dockerfile into the five kinds of step that a node builds.
//!
//! This crate only reads text. Finding and uploading the files that a step copies is left to its caller.

mod copy;
mod expand;
mod lines;
pub mod pattern;
mod run;
mod stage;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;

use crate::pattern::BadPattern;

/// In FROM, this prefix marks a template of the node. Any other name is an image.
pub const TEMPLATE_SCHEME: &str = "template://";

#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    pub base: Base,
    /// The steps, each with its line number. Values that the node expands are in the node's notation.
    pub steps: Vec<(usize, Action)>,
    /// Notes for the user about the parts of the Dockerfile that have no effect.
    pub notes: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Base {
    Image(String),
    Template(String),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Run {
        command: String,
        /// The command as the user wrote it, without its shell, its ARGs and the bodies of its here-documents.
        written: String,
    },
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
    Copy(Source, Target),
}

#[derive(Debug, PartialEq)]
pub enum Source {
    /// A path or a pattern in the context. ADD unpacks the archives among them.
    Context {
        pattern: String,
        unpack: bool,
    },
    Heredoc {
        name: String,
        text: String,
    },
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Target {
    pub path: String,
    /// The owner of the copied files. An empty string means root.
    pub owner: String,
    /// The mode in octal. An empty string keeps the source's mode.
    pub mode: String,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Refusal {
    pub line: usize,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("{0:?} is not an instruction; if it continues the line before, end that with a backslash")]
    UnknownInstruction(String),
    #[error("{what} is not supported; {remedy}")]
    Unsupported { what: String, remedy: &'static str },
    #[error("a closing {0} is missing")]
    Unclosed(char),
    #[error("no line that is just {0} ends this here-document")]
    OpenHeredoc(String),
    #[error(
        "${0} is needed before the image's variables are known; set it with ARG or ENV, or write \\${0} for the text"
    )]
    UnknownHere(String),
    #[error("${name} is not set{}{message}", if message.is_empty() { "" } else { ": " })]
    Unset { name: String, message: String },
    #[error("this changes ${name}, whose value in the image ARG {arg} needs; make {arg} an ENV")]
    ChangesArg { name: String, arg: String },
    #[error(transparent)]
    Pattern(#[from] BadPattern),
    #[error(transparent)]
    Image(#[from] aenv_oci::Error),
}

pub fn parse(text: &str, build_args: &BTreeMap<String, String>) -> Result<Dockerfile, Refusal> {
    if let Some(at) = text.lines().position(|line| line.contains('\0')) {
        return Err(Refusal { line: at + 1, problem: Problem::Expected("UTF-8 text, which has no NUL bytes") });
    }
    let (escape, instructions) = lines::split(text.trim_start_matches('\u{feff}'))?;
    let mut stage = stage::Stage::new(escape, build_args);
    for instruction in &instructions {
        stage.take(instruction).map_err(|problem| Refusal { line: instruction.line, problem })?;
    }
    stage
        .finish()
        .ok_or(Refusal { line: text.lines().count().max(1), problem: Problem::Expected("a FROM instruction") })
}

fn unsupported(what: impl Into<String>, remedy: &'static str) -> Problem {
    Problem::Unsupported { what: what.into(), remedy }
}
