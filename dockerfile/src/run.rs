//! Reads RUN, with its mounts.

use std::collections::BTreeMap;
use std::path::Path;

use super::copy::{is_true, mode, source};
use super::expand::UNKNOWN;
use super::lines::{self, Instruction};
use super::stage::Reader;
use super::{Mount, MountKind, Ownership, Problem, Run, unsupported};

/// Each bind or cache mount is a drive of the step's guest.
const MAX_DISK_MOUNTS: usize = 8;
const MAX_MOUNTS: usize = 64;
/// Docker puts a here-document that is a program in this folder.
const SCRIPTS: &str = "/dev/pipes";

impl Reader<'_> {
    pub fn run(&self, Instruction { flags, rest, heredocs, .. }: &Instruction) -> Result<Run, Problem> {
        let mut run = Run { variables: self.run_variables(), ..Run::default() };
        for (name, value) in flags {
            match (name.as_str(), value.as_str()) {
                ("mount", _) => run.mounts.push(self.mount(value)?),
                ("network", "none") => run.is_offline = true,
                // A guest's root has all privileges, and its network is that of a host.
                ("network", "default" | "host") | ("security", "sandbox" | "insecure") => {}
                _ => return Err(unsupported(format!("RUN --{name}={value}"), "remove it")),
            }
        }
        let is_disk = |mount: &&Mount| matches!(mount.kind, MountKind::Bind { .. } | MountKind::Cache { .. });
        if run.mounts.iter().filter(is_disk).count() > MAX_DISK_MOUNTS || run.mounts.len() > MAX_MOUNTS {
            return Err(Problem::Expected("at most 64 mounts, of which at most 8 are of type bind or cache"));
        }
        let in_shell = |text| self.state.config.in_shell(text);
        run.program = match (lines::json(rest), &heredocs[..]) {
            (Some(words), _) => words,
            (None, [only]) if only.marker == *rest && only.body.starts_with("#!") => {
                let target = format!("{SCRIPTS}/script");
                run.mounts.push(Mount { target: target.clone(), kind: MountKind::Script(only.body.clone()) });
                vec![target]
            }
            (None, [only]) if only.marker == *rest => in_shell(only.body.clone()),
            (None, _) => in_shell(heredocs.iter().fold(rest.clone(), |text, one| text + "\n" + &one.body + &one.name)),
        };
        if run.program.is_empty() || run.program.iter().any(|word| word.contains('\0')) {
            return Err(Problem::Expected("a program and its arguments, without NUL characters"));
        }
        Ok(run)
    }

    fn mount(&self, written: &str) -> Result<Mount, Problem> {
        let mut options = Options::parse(&self.state.scope.expand(written)?);
        // This one option is taken as it is written.
        let as_written = Options::parse(written).take(&["from"]);
        let from = options.take(&["from"]).map(|expanded| as_written.unwrap_or(expanded));
        let from = from.map(|name| self.file.source_of(&name, self.stage)).transpose()?;
        let kind = options.take(&["type"]).unwrap_or_else(|| "bind".to_owned());
        let (path, mut target) = (options.take(&["source", "src"]), options.take(&["target", "dst", "destination"]));
        let is_writable = options.is_writable()?;
        let kind = match kind.to_ascii_lowercase().as_str() {
            "bind" => {
                let source = source(path.unwrap_or_else(|| ".".to_owned()))?;
                MountKind::Bind { from, source, is_writable: is_writable == Some(true) }
            }
            "cache" => {
                // Each step has a copy of its own, which satisfies all three ways to share.
                options.take(&["sharing"]);
                MountKind::Cache {
                    id: options.take(&["id"]).or(target.as_deref().map(normal_form)).unwrap_or_default(),
                    seed: from.map(|from| (from, path.unwrap_or_default())),
                    is_writable: is_writable != Some(false),
                    ownership: options.ownership(0o755)?,
                }
            }
            "tmpfs" => MountKind::Tmpfs { bytes: options.take(&["size"]).map(|size| bytes(&size)).transpose()? },
            "secret" => {
                let name = target.as_deref().and_then(|target| target.rsplit('/').next()).map(str::to_owned);
                let id = options.take(&["id"]).or(path).or(name).ok_or(Problem::Expected("a secret's id or target"))?;
                let variable = options.take(&["env"]);
                target.get_or_insert_with(|| match variable {
                    Some(_) => String::new(),
                    None => format!("/run/secrets/{}", id.rsplit('/').next().unwrap_or_default()),
                });
                let is_required = options.take(&["required"]).map_or(Ok(false), |value| is_true(&value))?;
                MountKind::Secret { id, variable, is_required, ownership: options.ownership(0o400)? }
            }
            _ => return Err(unsupported(format!("a mount of type {kind}"), "only bind, cache, secret and tmpfs are")),
        };
        if let Some(name) = options.0.keys().next() {
            return Err(unsupported(format!("the option {name} on this mount"), "remove it"));
        }
        let is_secret = matches!(kind, MountKind::Secret { .. });
        let target = target.filter(|target| (is_secret || !target.is_empty()) && normal_form(target) != "/");
        Ok(Mount { target: target.ok_or(Problem::Expected("a mount's target, other than /"))?, kind })
    }
}

/// The options of a mount that have not been used yet.
struct Options(BTreeMap<String, String>);

impl Options {
    fn parse(text: &str) -> Self {
        let pairs = text.split(',').filter(|one| !one.is_empty()).map(|one| one.split_once('=').unwrap_or((one, "")));
        Self(pairs.map(|(name, value)| (name.to_ascii_lowercase(), value.to_owned())).collect())
    }

    fn take(&mut self, spellings: &[&str]) -> Option<String> {
        spellings.iter().filter_map(|name| self.0.remove(*name)).last()
    }

    fn is_writable(&mut self) -> Result<Option<bool>, Problem> {
        let mut switch = |spellings| self.take(spellings).map(|value| is_true(&value)).transpose();
        let (writable, read_only) = (switch(&["rw", "readwrite"])?, switch(&["ro", "readonly"])?);
        Ok(writable.or(read_only.map(|read_only| !read_only)))
    }

    fn ownership(&mut self, default_mode: u32) -> Result<Ownership, Problem> {
        let mut id = |name| self.take(&[name]).map_or(Ok(0), |id| id.replace(UNKNOWN, "0").parse());
        let (uid, gid) = id("uid").ok().zip(id("gid").ok()).ok_or(Problem::Expected("a number as uid and as gid"))?;
        Ok(Ownership { uid, gid, mode: self.take(&["mode"]).map_or(Ok(default_mode), |text| mode(&text))? })
    }
}

fn normal_form(path: &str) -> String {
    Path::new(path).components().as_path().to_string_lossy().into_owned()
}

fn bytes(size: &str) -> Result<u64, Problem> {
    let size = size.replace(UNKNOWN, "1").to_ascii_lowercase();
    let (number, unit) = size.split_at(size.find(|c: char| !c.is_ascii_digit()).unwrap_or(size.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit.trim_end_matches(['i', 'b']));
    let bytes = || number.parse::<u64>().ok()?.checked_mul(1 << (10 * power?));
    bytes().ok_or(Problem::Expected("a size like 64m"))
}
