//! Keeps a running kernel's variables in step with the sandbox's and the cell's. Python's launcher does so itself.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::sandbox::Variables;

/// `None` removes a variable.
pub type Changes = BTreeMap<String, Option<String>>;

/// The variables that a kernel has been given.
#[derive(Default)]
pub struct KnownVariables {
    environment: Variables,
    once: BTreeSet<String>,
}

impl KnownVariables {
    pub fn after(environment: Variables, once: &Variables) -> Self {
        Self { environment, once: once.keys().cloned().collect() }
    }

    /// Undoes the last cell's variables and sets this one's. Of the rest, only what the host has changed is touched, so
    /// what cells have set survives a fork.
    pub fn changes(&self, environment: &Variables, once: &Variables) -> Changes {
        let changed = (self.environment.keys().chain(environment.keys()))
            .filter(|name| self.environment.get(*name) != environment.get(*name));
        (changed.chain(&self.once).chain(once.keys()))
            .map(|name| (name.clone(), once.get(name).or(environment.get(name)).cloned()))
            .collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Shell,
    Python,
    R,
    /// A JVM cannot change its environment, so variables are system properties, as on E2B.
    Java,
}

impl Dialect {
    pub fn of(language: &str) -> Option<Self> {
        match language {
            "bash" => Some(Self::Shell),
            "python" => Some(Self::Python),
            "r" => Some(Self::R),
            "java" => Some(Self::Java),
            _ => None,
        }
    }

    pub fn can_set(self, name: &str) -> bool {
        const READ_ONLY: [&str; 6] = ["BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID"];
        let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        self != Self::Shell
            || is_word && !name.starts_with(|first: char| first.is_ascii_digit()) && !READ_ONLY.contains(&name)
    }

    pub fn code(self, changes: &Changes) -> String {
        // A JSON string is also one of Python, R and Java.
        let quote = |text: &str| Value::from(text).to_string();
        let line = |(name, value): (&String, &Option<String>)| match (self, value) {
            (Self::Shell, Some(value)) => format!("builtin export {name}={}\n", shell_quote(value)),
            (Self::Shell, None) => format!("builtin unset -v {name}\n"),
            (Self::Python, Some(value)) => format!("__import__('os').environ[{}] = {}\n", quote(name), quote(value)),
            (Self::Python, None) => format!("__import__('os').environ.pop({}, None);\n", quote(name)),
            (Self::R, Some(value)) => format!("Sys.setenv({} = {})\n", quote(name), quote(value)),
            (Self::R, None) => format!("Sys.unsetenv({})\n", quote(name)),
            (Self::Java, Some(value)) => format!("System.setProperty({}, {});\n", quote(name), quote(value)),
            (Self::Java, None) => format!("System.clearProperty({});\n", quote(name)),
        };
        changes.iter().filter(|(name, _)| self.can_set(name)).map(line).collect()
    }
}

fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
