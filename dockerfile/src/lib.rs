//! Reads a Dockerfile into stages and steps, and selects the files of its context.
//!
//! An instruction may use the variables of its base image, which only a node knows. So a Dockerfile is read twice.
//! [`Dockerfile::parse`] checks it without any image, and finds what it needs. The node then calls
//! [`Dockerfile::steps`] for each stage, once it has that stage's base.

pub mod context;
mod copy;
mod expand;
mod lines;
pub mod pattern;
mod run;
mod stage;
mod startup;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use aenv_oci::Reference;

use crate::expand::{Scope, UNKNOWN};
use crate::lines::Instruction;
use crate::pattern::BadPattern;
pub use crate::stage::{DEFAULT_PATH, State};
pub use crate::steps::{Action, Base, Copy, Mount, MountKind, Ownership, Run, Source, Step};

/// In FROM, this prefix marks a template of the node. Any other name is a stage or an image.
pub const TEMPLATE_SCHEME: &str = "template://";
pub const MAX_BYTES: usize = 512 << 10;
const MAX_STAGES: usize = 128;
const MAX_INSTRUCTIONS: usize = 10_000;
const PLATFORM_ARGS: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];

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
    #[error("${name} is not set{}{message}", if message.is_empty() { "" } else { ": " })]
    Unset { name: String, message: String },
    #[error("the stage {0} does not come before this one; move it up")]
    LaterStage(String),
    #[error("no stage is named {0:?}; give the target a name with FROM IMAGE AS NAME")]
    NoTarget(String),
    #[error(transparent)]
    Pattern(#[from] BadPattern),
    #[error(transparent)]
    Image(#[from] aenv_oci::Error),
}

#[derive(Clone)]
pub struct Dockerfile {
    escape: char,
    build_args: BTreeMap<String, String>,
    /// The ARGs from before the first FROM.
    globals: Scope,
    sections: Vec<Section>,
    /// The stages that the target needs, in an order in which they can be built. The last one is the target.
    pub stages: Vec<Stage>,
    /// Notes for the user about the parts of the Dockerfile that have no effect.
    pub notes: Vec<String>,
}

/// A FROM, with the instructions up to the next one.
#[derive(Clone)]
struct Section {
    from: Instruction,
    /// The name after AS, in lower case.
    name: Option<String>,
    instructions: Vec<Instruction>,
}

#[derive(Clone)]
pub struct Stage {
    /// Its place among all stages of the file, from 0.
    pub number: usize,
    pub line: usize,
    /// Its FROM, as the user wrote it.
    pub written: String,
    pub base: Base,
    /// Its steps as far as they are known without the image. A source that depends on the image is the whole context.
    pub outline: Vec<Step>,
}

impl Dockerfile {
    /// Without a `target`, the last stage is built. As in Docker, a stage that the target does not need may be faulty.
    pub fn parse(text: &str, build_args: &BTreeMap<String, String>, target: Option<&str>) -> Result<Self, Refusal> {
        let at = |line, problem| Refusal { line, problem };
        if let Some(index) = text.lines().position(|line| line.contains(UNKNOWN)) {
            return Err(at(index + 1, Problem::Expected("UTF-8 text, which has no NUL bytes")));
        }
        if text.len() > MAX_BYTES || build_args.values().any(|value| value.contains(UNKNOWN)) {
            return Err(at(1, Problem::Expected("at most 512 KiB, and build arguments without NUL bytes")));
        }
        let (escape, instructions) = lines::split(text.trim_start_matches('\u{feff}'))?;
        let platform = |side| PLATFORM_ARGS.map(|(name, value)| (format!("{side}{name}"), value.to_owned()));
        let globals = Scope::of_args(escape, ["BUILD", "TARGET"].into_iter().flat_map(platform).collect());
        let (build_args, (sections, stages, notes)) = (build_args.clone(), Default::default());
        let mut file = Self { escape, build_args, globals, sections, stages, notes };
        if let Some(extra) = instructions.get(MAX_INSTRUCTIONS) {
            return Err(at(extra.line, Problem::Expected("at most 10,000 instructions")));
        }
        file.notes = file.notes_on(&instructions);
        for instruction in instructions {
            let line = instruction.line;
            file.add(instruction).map_err(|problem| at(line, problem))?;
        }
        let last_line = text.lines().count().max(1);
        let last = file.sections.len().checked_sub(1).ok_or(at(last_line, Problem::Expected("a FROM instruction")))?;
        let named = |name: &str| file.named(name, last + 1).ok_or(at(last_line, Problem::NoTarget(name.to_owned())));
        file.stages = file.outline(target.map_or(Ok(last), named)?)?;
        Ok(file)
    }

    /// Returns a stage's steps. `state` is that of its base, and becomes that of the stage.
    pub fn steps(&self, stage: usize, state: &mut State) -> Result<Vec<Step>, Refusal> {
        stage::Reader { file: self, stage, state }.read()
    }

    pub fn outlined_steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flat_map(|stage| &stage.outline)
    }

    /// Returns the stages that the template's own disk is made of, from the target down to the one with an outside base.
    pub fn lineage(&self) -> impl Iterator<Item = &Stage> {
        let parent = |stage: &&Stage| self.stages.iter().find(|other| stage.base == Base::Stage(other.number));
        std::iter::successors(self.stages.last(), parent)
    }

    /// Returns every image that the build starts from, copies from or mounts.
    pub fn images(&self) -> impl Iterator<Item = &Reference> {
        let bases = self.stages.iter().flat_map(Stage::needs);
        bases.filter_map(|base| if let Base::Image(image) = base { Some(image) } else { None })
    }

    fn add(&mut self, instruction: Instruction) -> Result<(), Problem> {
        stage::check_form(&instruction)?;
        match (instruction.keyword.as_str(), self.sections.len()) {
            ("FROM", MAX_STAGES) => return Err(Problem::Expected("at most 128 stages")),
            ("FROM", _) => {
                let name = match lines::words(&instruction.rest, self.escape)[..] {
                    [_] => None,
                    [_, word, name] if word.eq_ignore_ascii_case("as") => Some(name.to_lowercase()),
                    _ => return Err(Problem::Expected("FROM IMAGE, or FROM IMAGE AS NAME")),
                };
                self.sections.push(Section { from: instruction, name, instructions: Vec::new() });
            }
            ("ARG", 0) => self.globals.declare(&instruction.rest, &self.build_args, &BTreeMap::new())?,
            (_, 0) => return Err(Problem::Expected("FROM; only ARG may come before it")),
            (_, count) => self.sections[count - 1].instructions.push(instruction),
        }
        Ok(())
    }

    fn outline(&self, target: usize) -> Result<Vec<Stage>, Refusal> {
        let mut read: Vec<Result<(Stage, State), Refusal>> = Vec::new();
        for (number, Section { from, .. }) in self.sections[..=target].iter().enumerate() {
            let outcome = self.base_of(number).map_err(|problem| Refusal { line: from.line, problem });
            read.push(outcome.and_then(|base| {
                let parent = if let Base::Stage(parent) = base { read[parent].as_ref().ok() } else { None };
                let mut state = parent.map_or_else(|| State::without_image(&base), |(_, state)| state.clone());
                let outline = self.steps(number, &mut state)?;
                Ok((Stage { number, line: from.line, written: from.written.clone(), base, outline }, state))
            }));
        }
        let (mut needed, mut stages) = (BTreeSet::from([target]), Vec::new());
        for (number, outcome) in read.into_iter().enumerate().rev() {
            if needed.contains(&number) {
                let (stage, _) = outcome?;
                needed
                    .extend(stage.needs().filter_map(|base| if let Base::Stage(at) = base { Some(at) } else { None }));
                stages.insert(0, stage);
            }
        }
        Ok(stages)
    }

    fn base_of(&self, stage: usize) -> Result<Base, Problem> {
        let from = &self.sections[stage].from;
        for (name, value) in &from.flags {
            let value = self.globals.expand(value)?;
            if name != "platform" || !matches!(&*value, "linux/amd64" | "linux/x86_64" | "amd64" | "linux" | "") {
                return Err(unsupported(format!("FROM --{name}={value}"), "only --platform=linux/amd64 is"));
            }
        }
        let name = self.globals.expand(lines::words(&from.rest, self.escape)[0])?;
        self.named(&name, stage).map_or_else(|| outside(&name), |earlier| Ok(Base::Stage(earlier)))
    }

    /// Finds what a `from` option of that stage names. As in Docker, it takes no variables.
    fn source_of(&self, name: &str, stage: usize) -> Result<Base, Problem> {
        let name = name.trim_matches(['"', '\'']);
        if name.contains('$') {
            return Err(unsupported("a variable in from=", "as in Docker, write FROM $NAME AS stage, and name that"));
        }
        match name.parse().ok().or(self.named(name, stage)).or(self.named(name, self.sections.len())) {
            Some(earlier) if earlier < stage => Ok(Base::Stage(earlier)),
            Some(_) => Err(Problem::LaterStage(name.to_owned())),
            None => outside(name),
        }
    }

    fn named(&self, name: &str, before: usize) -> Option<usize> {
        self.sections[..before].iter().rposition(|section| section.name == Some(name.to_lowercase()))
    }

    fn notes_on(&self, instructions: &[Instruction]) -> Vec<String> {
        let keywords = instructions.iter().map(|instruction| instruction.keyword.as_str());
        let ignored = BTreeSet::from_iter(keywords.filter(|keyword| stage::WITHOUT_EFFECT.contains(keyword)));
        let args = instructions.iter().filter(|instruction| instruction.keyword == "ARG");
        let words = args.flat_map(|arg| lines::words(&arg.rest, self.escape));
        let declared = BTreeSet::from_iter(words.filter_map(|word| word.split('=').next()));
        let given = self.build_args.keys().map(String::as_str);
        let unused = Vec::from_iter(given.filter(|name| !declared.contains(name) && !stage::is_proxy_arg(name)));

        let mut notes = Vec::new();
        if !ignored.is_empty() {
            let remedy = if ignored.contains("CMD") { "; --start-cmd starts a program in every sandbox" } else { "" };
            notes.push(format!("no effect on a sandbox: {}{remedy}", Vec::from_iter(ignored).join(", ")));
        }
        if !unused.is_empty() {
            notes.push(format!("no ARG takes --build-arg {}", unused.join(", ")));
        }
        notes
    }
}

impl Stage {
    fn needs(&self) -> impl Iterator<Item = &Base> {
        self.outline.iter().flat_map(|step| step.action.other_disks()).chain([&self.base])
    }
}

fn outside(name: &str) -> Result<Base, Problem> {
    match name.strip_prefix(TEMPLATE_SCHEME) {
        Some("") => Err(Problem::Expected("a template's name")),
        Some(template) => Ok(Base::Template(template.to_owned())),
        None if name.is_empty() => Err(Problem::Expected("an image; give its ARG a value")),
        None if name == "scratch" => Ok(Base::Scratch),
        None => Ok(Base::Image(name.parse()?)),
    }
}

fn unsupported(what: impl Into<String>, remedy: &'static str) -> Problem {
    Problem::Unsupported { what: what.into(), remedy }
}
