//! Follows the instructions in order, and keeps track of their variables.

use std::collections::{BTreeMap, BTreeSet};

use aenv_oci::Reference;

use super::expand::Scope;
use super::lines::{self, Instruction};
use super::value::Value;
use super::{Action, Base, Dockerfile, Problem, TEMPLATE_SCHEME, copy, run, unsupported};

const PLATFORM_ARGS: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
/// As in Docker, these build arguments reach RUN without an ARG instruction, in upper or lower case.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub struct Stage<'a> {
    escape: char,
    build_args: &'a BTreeMap<String, String>,
    unused: BTreeSet<&'a str>,
    /// The ARGs from before FROM. An ARG of the same name after FROM inherits the value.
    global_args: BTreeMap<String, Value>,
    scope: Scope,
    shell: Vec<String>,
    base: Option<Base>,
    steps: Vec<(usize, Action)>,
    ignored: BTreeSet<String>,
}

impl<'a> Stage<'a> {
    pub fn new(escape: char, build_args: &'a BTreeMap<String, String>) -> Self {
        let platform = |side| PLATFORM_ARGS.map(|(name, value)| (format!("{side}{name}"), value.into()));
        Self {
            escape,
            build_args,
            unused: build_args.keys().map(String::as_str).collect(),
            global_args: BTreeMap::new(),
            scope: Scope { args: ["BUILD", "TARGET"].into_iter().flat_map(platform).collect(), ..Scope::default() },
            shell: ["/bin/sh", "-c"].map(str::to_owned).into(),
            base: None,
            steps: Vec::new(),
            ignored: BTreeSet::new(),
        }
    }

    pub fn take(&mut self, instruction: &Instruction) -> Result<(), Problem> {
        let Instruction { line, keyword, flags, rest, .. } = instruction;
        let mut actions = Vec::new();
        match keyword.as_str() {
            "CMD" | "ENTRYPOINT" | "EXPOSE" | "HEALTHCHECK" | "LABEL" | "MAINTAINER" | "ONBUILD" | "STOPSIGNAL"
            | "VOLUME" => drop(self.ignored.insert(keyword.clone())),
            "ARG" | "ENV" | "SHELL" | "USER" | "WORKDIR" if !flags.is_empty() => {
                return Err(unsupported(format!("{keyword} --{}", flags[0].0), "remove it"));
            }
            "FROM" | "RUN" | "ARG" | "ENV" if rest.is_empty() => return Err(Problem::Expected("an argument")),
            "FROM" => self.from(instruction)?,
            "ARG" => self.arg(rest)?,
            "ENV" => actions.push(self.env(rest)?),
            "RUN" => {
                let command = run::command(instruction, &self.scope, &self.shell)?;
                actions.push(Action::Run { command, written: rest.clone() });
            }
            "COPY" | "ADD" => actions = copy::actions(instruction, &self.scope, self.escape)?,
            "WORKDIR" => actions.push(Action::Workdir(self.argument(rest)?)),
            "USER" => actions.push(Action::User(self.argument(rest)?)),
            "SHELL" => {
                let shell = lines::json(rest).filter(|words| !words.is_empty());
                self.shell = shell.ok_or(Problem::Expected(r#"a JSON array, like ["/bin/bash", "-c"]"#))?;
            }
            _ => return Err(Problem::UnknownInstruction(keyword.chars().take(40).collect())),
        }
        if self.base.is_none() && keyword != "ARG" {
            return Err(Problem::Expected("FROM; only ARG may come before it"));
        }
        self.steps.extend(actions.into_iter().map(|action| (*line, action)));
        Ok(())
    }

    /// Returns `None` if the Dockerfile had no FROM.
    pub fn finish(self) -> Option<Dockerfile> {
        let mut notes = Vec::new();
        if !self.ignored.is_empty() {
            let starts = self.ignored.contains("CMD") || self.ignored.contains("ENTRYPOINT");
            let remedy = if starts { "; --start-cmd starts a program in every sandbox" } else { "" };
            notes.push(format!("no effect on a sandbox: {}{remedy}", Vec::from_iter(self.ignored).join(", ")));
        }
        if !self.unused.is_empty() {
            notes.push(format!("no ARG takes --build-arg {}", Vec::from_iter(self.unused).join(", ")));
        }
        Some(Dockerfile { base: self.base?, steps: self.steps, notes })
    }

    fn argument(&self, text: &str) -> Result<String, Problem> {
        let argument = self.scope.value(text, self.escape)?.for_node()?;
        if argument.is_empty() { Err(Problem::Expected("an argument that is not empty")) } else { Ok(argument) }
    }

    fn from(&mut self, from: &Instruction) -> Result<(), Problem> {
        if self.base.is_some() {
            let remedy = "build the image with Docker, and `aenv pull` it";
            return Err(unsupported("a second FROM (a multi-stage build)", remedy));
        }
        for (name, value) in &from.flags {
            let value = self.scope.known(value, self.escape)?;
            if name != "platform" || !matches!(&*value, "linux/amd64" | "linux/x86_64" | "amd64" | "linux") {
                return Err(unsupported(format!("FROM --{name}={value}"), "only --platform=linux/amd64 is"));
            }
        }
        let image = match lines::words(&from.rest, self.escape)[..] {
            [image] => image,
            [image, word, _] if word.eq_ignore_ascii_case("as") => image,
            _ => return Err(Problem::Expected("FROM IMAGE, or FROM IMAGE AS NAME")),
        };
        let image = self.scope.known(image, self.escape)?;
        self.base = Some(match image.strip_prefix(TEMPLATE_SCHEME) {
            Some("") => return Err(Problem::Expected("a template's name")),
            Some(template) => Base::Template(template.to_owned()),
            None if image.is_empty() => return Err(Problem::Expected("an image; give its ARG a value")),
            None if image == "scratch" => return Err(unsupported("FROM scratch", "start from an image like busybox")),
            None => image.parse::<Reference>().map(|_| Base::Image(image))?,
        });
        self.global_args = std::mem::replace(&mut self.scope, Scope { has_image: true, ..Scope::default() }).args;
        for (name, value) in self.build_args {
            if PROXY_ARGS.iter().any(|proxy| proxy.eq_ignore_ascii_case(name)) {
                self.unused.remove(name.as_str());
                self.scope.args.insert(name.clone(), value.as_str().into());
            }
        }
        Ok(())
    }

    fn arg(&mut self, text: &str) -> Result<(), Problem> {
        for word in lines::words(text, self.escape) {
            let (name, default) = word.split_once('=').map_or((word, None), |(name, default)| (name, Some(default)));
            let name = self.name(name)?;
            self.unused.remove(name.as_str());
            let value = match (self.build_args.get(&name), default) {
                (Some(given), _) => Some(given.as_str().into()),
                (None, Some(default)) => Some(self.scope.value(default, self.escape)?),
                (None, None) => self.global_args.get(&name).cloned(),
            };
            match value {
                Some(value) => drop(self.scope.args.insert(name, value)),
                None => drop(self.scope.args_without_value.insert(name)),
            }
        }
        Ok(())
    }

    fn env(&mut self, text: &str) -> Result<Action, Problem> {
        let words = lines::words(text, self.escape);
        let pairs = match words[0].contains('=') {
            true => words.iter().map(|word| word.split_once('=')).collect(),
            false => text.split_once(char::is_whitespace).map(|(name, value)| vec![(name, value.trim_start())]),
        };
        let pairs = pairs.ok_or(Problem::Expected("NAME=VALUE ..., with quotes around a value that has spaces"))?;
        // Every value sees the variables as they were before this instruction.
        let read = |(name, value)| Ok((self.name(name)?, self.scope.value(value, self.escape)?));
        let pairs = pairs.into_iter().map(read).collect::<Result<Vec<_>, Problem>>()?;
        let mut written = Vec::new();
        for (name, value) in pairs {
            self.scope.args.remove(&name);
            self.scope.args_without_value.remove(&name);
            if let Some((arg, _)) = self.scope.args.iter().find(|(_, value)| value.mentions(&name)) {
                return Err(Problem::ChangesArg { name, arg: arg.clone() });
            }
            match value.known() {
                Ok(text) => self.scope.env.insert(name.clone(), text),
                Err(_) => self.scope.env.remove(&name),
            };
            written.push((name, value.for_node()?));
        }
        Ok(Action::Env(written))
    }

    fn name(&self, word: &str) -> Result<String, Problem> {
        let name = self.scope.known(word, self.escape)?;
        if name.is_empty() { Err(Problem::Expected("a name before =")) } else { Ok(name) }
    }
}
