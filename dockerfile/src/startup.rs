//! Reads ENTRYPOINT and HEALTHCHECK. As in Docker, neither takes variables.

use std::time::Duration;

use aenv_oci::{Config, HealthCheck};
use jiff::SignedDuration;

use super::lines::{self, Instruction};
use super::{Problem, unsupported};

/// Reads the exec form or the shell form of a command.
pub fn program(text: &str, config: &Config) -> Vec<String> {
    match lines::json(text) {
        Some(words) if words == [""] => Vec::new(),
        Some(words) => words,
        None if text.is_empty() => Vec::new(),
        None => config.in_shell(text.to_owned()),
    }
}

pub fn health_check(instruction: &Instruction, config: &Config) -> Result<Option<HealthCheck>, Problem> {
    let (mut times, mut retries) = ([Duration::ZERO; 4], 0);
    for (name, value) in &instruction.flags {
        let value = value.trim_matches(['"', '\'']);
        match ["interval", "timeout", "start-period", "start-interval"].iter().position(|known| known == name) {
            Some(at) => times[at] = duration(value).ok_or(Problem::Expected("a time like 30s or 1m30s"))?,
            None if name == "retries" => {
                retries = value.parse().map_err(|_| Problem::Expected("a count of retries"))?
            }
            None => return Err(unsupported(format!("HEALTHCHECK --{name}"), "remove it")),
        }
    }
    let (kind, command) = instruction.rest.split_once(char::is_whitespace).unwrap_or((&instruction.rest, ""));
    match (kind.to_ascii_uppercase().as_str(), program(command.trim_start(), config)) {
        ("NONE", program) if program.is_empty() => Ok(None),
        ("CMD", program) if !program.is_empty() => {
            Ok(Some(HealthCheck::new(program, [times[0], times[1], times[2]], retries)))
        }
        _ => Err(Problem::Expected("NONE, or CMD and a command")),
    }
}

fn duration(text: &str) -> Option<Duration> {
    if text == "0" { Some(Duration::ZERO) } else { text.parse::<SignedDuration>().ok()?.try_into().ok() }
}
