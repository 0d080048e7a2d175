//! Which program runs a language in this image.

use std::os::unix::fs::PermissionsExt;

use super::InterpreterError;
use super::kernelspec::{self, Kernelspec};
use super::variables::Dialect;
use crate::sandbox::Variables;

pub const PYTHON: &str = "python";
pub const JAVASCRIPT: &str = "javascript";
const TYPESCRIPT: &str = "typescript";

/// The languages that the agent has a kernel for, and the programs that it needs.
const BUILT_IN: [(&str, Runner, &[&str]); 4] = [
    // Python lists no programs, because the agent detects a missing ipykernel by starting it.
    (PYTHON, Runner::Python, &[]),
    (JAVASCRIPT, Runner::Node, &["node"]),
    (TYPESCRIPT, Runner::Node, &["node", "esbuild"]),
    // The agent has a bash of its own.
    ("bash", Runner::Bash, &[]),
];

#[derive(Clone)]
pub enum Runner {
    Python,
    Node,
    Bash,
    /// A Jupyter kernel that the image has installed.
    Installed(Box<Kernelspec>),
}

#[derive(Clone)]
pub struct Language {
    pub name: String,
    pub runner: Runner,
}

pub fn canonical(name: Option<&str>) -> String {
    match name.unwrap_or_default().trim().to_lowercase().as_str() {
        "" => PYTHON,
        "js" => JAVASCRIPT,
        "ts" => TYPESCRIPT,
        other => other,
    }
    .into()
}

impl Language {
    /// Reads the disk. `name` is canonical, and `environment` is the one that the kernel will get.
    pub fn find(name: String, environment: &Variables) -> Result<Self, InterpreterError> {
        let usable = || BUILT_IN.into_iter().filter(|(.., needs)| needs.iter().all(|need| on_path(need, environment)));
        if let Some((_, runner, _)) = usable().find(|(known, ..)| *known == name) {
            return Ok(Self { name, runner });
        }
        let installed = kernelspec::installed(environment);
        let by_language = || installed.values().find(|spec| spec.as_ref().is_ok_and(|spec| spec.language == name));
        match installed.get(&name).or_else(by_language) {
            Some(Ok(spec)) => Ok(Self { name, runner: Runner::Installed(spec.clone().into()) }),
            Some(Err(error)) => Err(error.clone().into()),
            None => {
                let remedy = match BUILT_IN.into_iter().find(|(known, ..)| *known == name) {
                    Some((.., needs)) => needs.join(" and "),
                    None => "a Jupyter kernel for it".into(),
                };
                let known: Vec<_> = usable().map(|(name, ..)| name.to_owned()).chain(installed.into_keys()).collect();
                Err(InterpreterError::Language { name, remedy, known: known.join(", ") })
            }
        }
    }

    /// Returns the language in which to set variables, for a kernel that gets them as code.
    pub fn dialect(&self) -> Option<Dialect> {
        match &self.runner {
            Runner::Python | Runner::Node => None,
            Runner::Bash => Some(Dialect::Shell),
            Runner::Installed(spec) => Dialect::of(&spec.language),
        }
    }

    /// Refuses the variables of one cell if they would not reach it.
    pub fn check(&self, variables: &Variables) -> Result<(), InterpreterError> {
        let refused = variables.keys().find(|name| match self.dialect() {
            Some(dialect) => !dialect.can_set(name),
            None => matches!(self.runner, Runner::Installed(_)),
        });
        refused.map_or(Ok(()), |name| {
            Err(InterpreterError::Unsettable { name: name.clone(), language: self.name.clone() })
        })
    }
}

pub fn on_path(program: &str, environment: &Variables) -> bool {
    let mut folders = environment.get("PATH").into_iter().flat_map(std::env::split_paths);
    folders.any(|folder| {
        folder.join(program).metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    })
}
