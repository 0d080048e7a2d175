//! Reads the settings file. The key `cpu_count` corresponds to the variable `AENV_CPU_COUNT`, and replaces the default
//! of its flag.
//!
//! Both services read the same file. Each checks the values of its own keys, and checks that every key belongs to one
//! of the two.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::io;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Command, Parser};
use toml::{Spanned, Value};

pub const DEFAULT_PATH: &str = "/etc/aenv/aenv.toml";
/// The exit status `EX_CONFIG`, after which systemd does not restart the service.
pub const EXIT_STATUS: u8 = 78;
/// The settings file as it is installed. It lists each key in a comment that gives the default.
const SAMPLE: &str = include_str!("../aenv.toml");
const SIMILAR: f64 = 0.75;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    #[error("{path}, line {line}: {problem}")]
    Line { path: PathBuf, line: usize, problem: String },
}

/// Parses the command line, taking defaults from the settings file. The file may be missing unless the user named it.
pub fn parse<Arguments: Parser>(named: Option<&Path>) -> Result<Arguments, Error> {
    let path = named.unwrap_or(Path::new(DEFAULT_PATH));
    let text = match std::fs::read_to_string(path) {
        Err(error) if named.is_none() && error.kind() == io::ErrorKind::NotFound => String::new(),
        outcome => outcome.map_err(|error| Error::Read(path.to_owned(), error))?,
    };
    let command = with_defaults(Arguments::command(), &text);
    let command = command.map_err(|(line, problem)| Error::Line { path: path.to_owned(), line, problem })?;
    Ok(Arguments::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit()))
}

/// Returns the keys of `command` that the installed file omits, or whose default there differs from the program's.
pub fn sample_mismatches(command: &Command) -> Vec<String> {
    let is_described = |key: &str, flag: &Arg| {
        let value = known().find(|(name, _)| *name == key).and_then(|(_, value)| value.parse::<Value>().ok());
        let words = value.and_then(|value| arguments_for(flag, &value).ok());
        words.is_some_and(|words| flag.get_default_values().iter().all(|default| *default == *words.concat()))
    };
    flags(command).into_iter().filter(|(key, flag)| !is_described(key, flag)).map(|(key, _)| key).collect()
}

fn known() -> impl Iterator<Item = (&'static str, &'static str)> {
    SAMPLE.lines().filter_map(|line| line.strip_prefix('#')?.split_once(" = ")).filter(|(key, _)| !key.contains(' '))
}

fn key_of(flag: &Arg) -> Option<String> {
    Some(flag.get_env()?.to_str()?.strip_prefix("AENV_")?.to_lowercase()).filter(|key| key != "config")
}

fn flags(command: &Command) -> BTreeMap<String, &Arg> {
    let all = command.get_subcommands().chain([command]).flat_map(Command::get_arguments);
    all.filter_map(|flag| Some((key_of(flag)?, flag))).collect()
}

/// Makes the file's values the defaults of `command`. An error includes its line number.
fn with_defaults(command: Command, text: &str) -> Result<Command, (usize, String)> {
    let line_at = |offset| 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    let entries: BTreeMap<Spanned<String>, Value> = toml::from_str(text)
        .map_err(|error| (line_at(error.span().map_or(0, |span| span.start)), error.message().to_owned()))?;
    let (own, mut defaults, mut entries) = (flags(&command), BTreeMap::new(), Vec::from_iter(entries));
    entries.sort_by_key(|(key, _)| key.span().start);
    for (key, value) in entries {
        let (line, key) = (line_at(key.span().start), key.into_inner());
        let Some((_, example)) = known().find(|(name, _)| *name == key) else {
            return Err((line, unknown(&key, &value)));
        };
        if let Some(flag) = own.get(&key) {
            let words = arguments_for(flag, &value)
                .map_err(|problem| (line, format!("{problem}. For example: {key} = {example}")))?;
            defaults.insert(key, words);
        }
    }
    let set = |flag: Arg| match key_of(&flag).and_then(|key| defaults.get(&key)) {
        Some(words) => flag.default_values(words),
        None => flag,
    };
    Ok(command.mut_args(set).mut_subcommands(|command| command.mut_args(set)))
}

fn unknown(key: &str, value: &Value) -> String {
    let spelt = key.to_lowercase().replace('-', "_");
    match nearest(spelt.trim_start_matches("aenv_"), known().map(|(name, _)| name)) {
        _ if value.is_table() => format!("the file has no tables; remove {key:?}, and keep the keys below it"),
        Some(name) => format!("there is no key {key:?}; did you mean {name:?}?"),
        None => format!("there is no key {key:?}; `--help` lists them all, as AENV_<KEY>"),
    }
}

fn nearest<'a>(word: &str, among: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let score = |name: &str| strsim::jaro_winkler(word, name).max(if name.contains(word) { SIMILAR } else { 0.0 });
    among.filter(|name| score(name) >= SIMILAR).max_by(|a, b| score(a).total_cmp(&score(b)))
}

/// Converts a value to the arguments that would follow its flag on a command line, and validates them in the same way.
/// An empty string means no value.
fn arguments_for(flag: &Arg, value: &Value) -> Result<Vec<String>, String> {
    let word = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(truth) => Ok(truth.to_string()),
        _ => Err(format!("this key takes no {}", value.type_str())),
    };
    let words = match value {
        Value::String(text) if text.is_empty() && flag.get_default_values().is_empty() => Vec::new(),
        Value::Array(values) if matches!(flag.get_action(), ArgAction::Append) => {
            values.iter().map(word).collect::<Result<_, _>>()?
        }
        _ => vec![word(value)?],
    };
    words.iter().try_for_each(|word| check(flag, word)).map(|()| words)
}

fn check(flag: &Arg, word: &str) -> Result<(), String> {
    let alone =
        Arg::new("value").value_parser(flag.get_value_parser().clone()).value_delimiter(flag.get_value_delimiter());
    let Err(error) = Command::new("").arg(alone).try_get_matches_from(["", "--", word]) else { return Ok(()) };
    let choices = Vec::from_iter(flag.get_value_parser().possible_values().into_iter().flatten());
    let choices = Vec::from_iter(choices.iter().map(|choice| choice.get_name()));
    Err(match (nearest(word, choices.iter().copied()), error.source()) {
        (Some(choice), _) => format!("{word:?} does not fit; it is likely meant to be {choice:?}"),
        _ if !choices.is_empty() => format!("{word:?} is none of {}", choices.join(", ")),
        (None, Some(cause)) => format!("{word:?} does not fit: {cause}"),
        (None, None) => format!("{word:?} does not fit"),
    })
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, FromArgMatches};

    use super::*;

    #[derive(Parser, Debug, PartialEq)]
    struct Settings {
        #[arg(long, env = "AENV_CPU_COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=32))]
        cpu_count: u32,
        #[arg(long, env = "AENV_REQUIRE_TLS")]
        require_tls: bool,
        #[arg(long, env = "AENV_INSECURE_REGISTRIES", value_delimiter = ',')]
        registry: Vec<String>,
        #[arg(long, env = "AENV_VMM", default_value = "auto", value_parser = ["auto", "firecracker"])]
        vmm: String,
        #[arg(long, env = "AENV_DISK_IOPS")]
        disk_iops: Option<u32>,
    }

    fn read(text: &str, flags: &[&str]) -> Result<Settings, (usize, String)> {
        let matches = with_defaults(Settings::command(), text)?.get_matches_from([&[""], flags].concat());
        Ok(Settings::from_arg_matches(&matches).unwrap())
    }

    #[test]
    fn the_file_gives_defaults_and_the_other_services_keys_pass() {
        let text =
            "\u{feff}cpu_count = 4\r\nrequire_tls = true\r\ninsecure_registries = ['a', 'b']\r\ncache_mb = 1\r\n";
        let Settings { cpu_count, require_tls, registry, .. } = read(text, &[]).unwrap();
        assert_eq!((cpu_count, require_tls, registry.concat()), (4, true, "ab".to_owned()));
        assert_eq!(read(text, &["--cpu-count=2"]).unwrap().cpu_count, 2);
    }

    #[test]
    fn the_installed_file_changes_nothing_with_or_without_its_comment_signs() {
        let all = String::from_iter(known().map(|(key, value)| format!("{key} = {value}\n")));
        assert_eq!([read(SAMPLE, &[]), read(&all, &[])], [read("", &[]), read("", &[])]);
    }

    #[test]
    fn the_manual_has_every_key() {
        let manual = include_str!("../../docs/reference/settings.md");
        assert_eq!(Vec::from_iter(known().filter(|(key, _)| !manual.contains(&format!("`{key}`")))), []);
    }

    #[test]
    fn a_mistake_is_told_with_its_line_and_the_likely_intent() {
        for (line, hint) in [
            ("cpu-count = 2", r#"did you mean "cpu_count""#),
            ("AENV_MEMORY_MB = 2", r#"did you mean "memory_mb""#),
            ("memory = 2", r#"did you mean "memory_mb""#),
            ("[server]", "no tables"),
            ("cpu_count = 99", "99 is not in 1..=32"),
            ("cpu_count = -1", "For example: cpu_count = 1"),
            ("cpu_count = [1]", "takes no array"),
            ("vmm = 'firecraker'", r#"meant to be "firecracker""#),
            ("vmm = auto", "quoted"),
            ("require_tls = 'yes'", "none of true, false"),
            ("pool_size = 2", "duplicate"),
        ] {
            let (number, problem) = read(&format!("\u{feff}# é\r\npool_size = 1\r\n{line}\r\n"), &[]).unwrap_err();
            assert!(number == 3 && problem.contains(hint), "{line}: {number}: {problem}");
        }
    }
}
