//! What a step of a build does.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use aenv_dockerfile::DEFAULT_PATH;
use aenv_dockerfile::context::Files;
use aenv_oci::Fetched;
use aenv_proto::guest::{Command, CopyFiles, CopySource, ImageSettings};
use serde::Serialize;

use super::Disk;
use super::expand::expand;
use super::mounts::Mount;
use crate::model::{Error, Result};

/// Linux starts no program with a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;
const SHOWN_CHARS: usize = 400;

/// Its serialized form is part of the key under which the step's result is cached.
#[derive(Clone, Serialize)]
pub enum Action {
    Copy(CopyStep),
    Run(RunStep),
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

#[derive(Clone, Serialize)]
pub struct RunStep {
    pub command: Command,
    pub user: Option<String>,
    /// Variables that only this command gets.
    pub variables: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    pub is_offline: bool,
}

#[derive(Clone, Serialize)]
pub struct CopyStep {
    #[serde(skip)]
    pub origin: Origin,
    /// Stands for the origin in the cache. It may leave out the files' times, so that a fresh checkout finds its steps.
    pub content: String,
    pub files: CopyFiles,
}

/// Where the files of a copy are.
#[derive(Clone)]
pub enum Origin {
    /// A tar that was uploaded under this hash, and has not been looked for yet.
    Upload(String),
    Tar(Fetched),
    Selected(Files),
    Disk(Disk),
}

impl RunStep {
    pub fn of_script(text: String, user: Option<String>) -> Self {
        let (variables, mounts) = Default::default();
        Self { command: Command::Script(text), user, variables, mounts, is_offline: false }
    }

    pub fn text(&self) -> String {
        match &self.command {
            Command::Script(text) => text.clone(),
            Command::Program(words) => words.join(" "),
        }
    }
}

impl CopyStep {
    pub fn source(&self) -> String {
        match &self.files.source {
            CopySource::Tar(pattern) => pattern.clone(),
            CopySource::Drive(patterns) => patterns.join(" "),
        }
    }
}

/// Cuts a step's text to what a log or an error shows of it.
pub fn shortened(text: &str) -> String {
    format!("{text:.SHOWN_CHARS$}{}", if text.chars().count() > SHOWN_CHARS { "..." } else { "" })
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&shortened(&match self {
            Self::Copy(copy @ CopyStep { files, .. }) => {
                format!("{} {} {}", if files.keep_owners { "ADD" } else { "COPY" }, copy.source(), files.destination)
            }
            Self::Run(run) => format!("RUN {}", run.text()),
            // Values may be secrets.
            Self::Env(pairs) => pairs.iter().fold("ENV".to_owned(), |text, (name, _)| text + " " + name),
            Self::Workdir(path) => format!("WORKDIR {path}"),
            Self::User(user) => format!("USER {user}"),
        }))
    }
}

impl Action {
    /// Changes the settings, and returns what is left to do to the disk.
    pub(super) fn apply(self, settings: &mut ImageSettings) -> Result<Option<Self>> {
        let mut variables = settings.env.clone();
        variables.entry("PATH".to_owned()).or_insert_with(|| DEFAULT_PATH.to_owned());
        let expand = |text: &String| expand(text, &variables);
        match self {
            Self::Env(pairs) => {
                for (name, value) in pairs.into_iter().map(|(name, value)| (name, expand(&value))) {
                    let too_long = name.len() + value.len() > MAX_VARIABLE_BYTES;
                    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') || too_long {
                        let rule = "named without `=`, free of NUL and shorter than 128 KiB";
                        return Err(Error::Invalid { what: "a variable", rule });
                    }
                    settings.env.insert(name, value);
                }
            }
            Self::User(user) => settings.user = Some(expand(&user)),
            Self::Workdir(ref path) => {
                let path = Path::new("/").join(settings.workdir.as_deref().unwrap_or_default()).join(expand(path));
                settings.workdir = Some(path.components().collect::<PathBuf>().to_string_lossy().into_owned());
                return Ok(Some(self));
            }
            Self::Run(_) => return Ok(Some(self)),
            Self::Copy(mut copy) => {
                let CopyFiles { destination, owner, .. } = &mut copy.files;
                (*destination, *owner) = (expand(destination), owner.as_ref().map(expand));
                return Ok(Some(Self::Copy(copy)));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_build_on_those_before_them() {
        let mut settings = ImageSettings::default();
        let env =
            |pairs: &[(&str, &str)]| Action::Env(pairs.iter().map(|(a, b)| (a.to_string(), b.to_string())).collect());
        let workdir = |path: &str| Action::Workdir(path.to_owned());
        for action in [env(&[("A", "app"), ("B", "$A"), ("PATH", "/x:$PATH")]), workdir("/$A/"), workdir("./src")] {
            action.apply(&mut settings).unwrap();
        }
        assert_eq!(settings.workdir.as_deref(), Some("/app/src"));
        assert_eq!((settings.env["B"].as_str(), &settings.env["PATH"]), ("", &format!("/x:{DEFAULT_PATH}")));
        assert!(env(&[("A=B", "")]).apply(&mut settings).is_err());
    }
}
