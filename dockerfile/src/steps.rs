//! What the instructions of a stage come to, with all variables filled in.

use std::collections::BTreeMap;

use aenv_oci::{Digest, Reference};
use url::Url;

/// A file system that a stage starts from, copies from or mounts.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Base {
    Scratch,
    Image(Reference),
    Template(String),
    /// An earlier stage, by its number.
    Stage(usize),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Step {
    pub line: usize,
    /// The instruction as the user wrote it, without the bodies of its here-documents.
    pub written: String,
    pub action: Action,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Run(Run),
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
    Copy(Copy),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Run {
    /// The program, and then its arguments.
    pub program: Vec<String>,
    /// The ARGs, which only this command gets.
    pub variables: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    pub is_offline: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Mount {
    /// It may be relative to the working directory. It is empty for a secret that is only a variable.
    pub target: String,
    pub kind: MountKind,
}

#[derive(Debug, Clone, PartialEq)]
pub enum MountKind {
    /// A path of another file system, or else of the context. Changes to it are dropped.
    Bind {
        from: Option<Base>,
        source: String,
        is_writable: bool,
    },
    /// A folder that later steps and builds find again. It begins empty, or as that path of another file system.
    Cache {
        id: String,
        seed: Option<(Base, String)>,
        is_writable: bool,
        ownership: Ownership,
    },
    Tmpfs {
        bytes: Option<u64>,
    },
    Secret {
        id: String,
        variable: Option<String>,
        is_required: bool,
        ownership: Ownership,
    },
    /// A here-document that is run as a program.
    Script(String),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Copy {
    /// The file system that has the sources, if that is not the context.
    pub from: Option<Base>,
    pub sources: Vec<Source>,
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    /// A path or a pattern. With `unpack`, the archives that it matches are unpacked.
    Path {
        pattern: String,
        unpack: bool,
    },
    Heredoc {
        name: String,
        text: String,
    },
    Url {
        url: Url,
        checksum: Option<Digest>,
        unpack: bool,
    },
}

impl Action {
    pub fn mounts(&self) -> &[Mount] {
        if let Self::Run(run) = self { &run.mounts } else { &[] }
    }

    /// Returns the file systems that it reads, besides its stage's own and the context.
    pub fn other_disks(&self) -> impl Iterator<Item = &Base> {
        let mounted = self.mounts().iter().filter_map(|mount| match &mount.kind {
            MountKind::Bind { from, .. } => from.as_ref(),
            MountKind::Cache { seed, .. } => seed.as_ref().map(|(from, _)| from),
            _ => None,
        });
        mounted.chain(if let Self::Copy(copy) = self { copy.from.as_ref() } else { None })
    }

    /// Returns the paths and patterns that it reads in the context.
    pub fn context_sources(&self) -> impl Iterator<Item = &str> {
        let mounted = self.mounts().iter().filter_map(|mount| match &mount.kind {
            MountKind::Bind { from: None, source, .. } => Some(source.as_str()),
            _ => None,
        });
        let sources = if let Self::Copy(Copy { from: None, sources, .. }) = self { &sources[..] } else { &[] };
        mounted.chain(sources.iter().filter_map(|source| match source {
            Source::Path { pattern, .. } => Some(pattern.as_str()),
            _ => None,
        }))
    }
}
