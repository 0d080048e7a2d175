//! Follows the instructions of one stage in order, and keeps track of what they set.

use std::collections::BTreeMap;

use aenv_oci::Config;

use super::expand::Scope;
use super::lines::{self, Instruction};
use super::{Action, Base, Dockerfile, Problem, Refusal, Step, startup, unsupported};

pub const WITHOUT_EFFECT: [&str; 5] = ["CMD", "EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL"];
/// As in Docker, these build arguments reach RUN without an ARG instruction, in upper or lower case.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];
/// What `$PATH` means in an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What a stage has set, which a stage that is built on it inherits.
#[derive(Clone)]
pub struct State {
    /// The steps carry the variables, the user and the working directory, so those stay as the image has them.
    pub config: Config,
    pub(crate) scope: Scope,
    /// The instructions of ONBUILD.
    triggers: Vec<Instruction>,
}

impl State {
    pub fn of_image(config: Config) -> Self {
        let mut env = config.env.clone();
        env.entry("PATH".to_owned()).or_insert_with(|| DEFAULT_PATH.to_owned());
        Self { config, scope: Scope { env, ..Scope::default() }, triggers: Vec::new() }
    }

    pub(crate) fn without_image(base: &Base) -> Self {
        let mut state = Self::of_image(Config::default());
        if *base != Base::Scratch {
            state.scope = Scope { lacks_image: true, ..Scope::default() };
        }
        state
    }
}

pub fn is_proxy_arg(name: &str) -> bool {
    PROXY_ARGS.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}

/// Refuses what is wrong with an instruction whatever its variables are.
pub fn check_form(Instruction { keyword, flags, rest, is_trigger, .. }: &Instruction) -> Result<(), Problem> {
    match keyword.as_str() {
        "FROM" | "ONBUILD" if *is_trigger => Err(Problem::Expected("an instruction other than FROM after ONBUILD")),
        "ARG" | "ENV" | "ENTRYPOINT" | "SHELL" | "USER" | "VOLUME" | "WORKDIR" if !flags.is_empty() => {
            Err(unsupported(format!("{keyword} --{}", flags[0].0), "remove it"))
        }
        "FROM" | "RUN" | "ARG" | "ENV" if rest.is_empty() => Err(Problem::Expected("an argument")),
        "FROM" | "RUN" | "ARG" | "ENV" | "COPY" | "ADD" | "WORKDIR" | "USER" | "SHELL" | "VOLUME" => Ok(()),
        "ENTRYPOINT" | "HEALTHCHECK" => Ok(()),
        other if WITHOUT_EFFECT.contains(&other) => Ok(()),
        other => Err(Problem::UnknownInstruction(other.chars().take(40).collect())),
    }
}

pub struct Reader<'a> {
    pub file: &'a Dockerfile,
    pub stage: usize,
    pub state: &'a mut State,
}

impl Reader<'_> {
    pub fn read(mut self) -> Result<Vec<Step>, Refusal> {
        let (section, mut steps) = (&self.file.sections[self.stage], Vec::new());
        if !self.state.config.triggers.is_empty() {
            let remedy = "start from the image that it was built on, and write its ONBUILD instructions here";
            return Err(Refusal { line: section.from.line, problem: unsupported("an image with ONBUILD", remedy) });
        }
        self.state.scope.escape = self.file.escape;
        let inherited = std::mem::take(&mut self.state.triggers);
        let (triggers, own): (Vec<_>, Vec<_>) = section.instructions.iter().partition(|one| one.is_trigger);
        for instruction @ Instruction { line, written, .. } in inherited.iter().chain(own) {
            let action = self.take(instruction).map_err(|problem| Refusal { line: *line, problem })?;
            steps.extend(action.map(|action| Step { line: *line, written: written.clone(), action }));
        }
        self.state.triggers = triggers.into_iter().cloned().collect();
        Ok(steps)
    }

    fn take(&mut self, instruction: &Instruction) -> Result<Option<Action>, Problem> {
        let (State { config, scope, .. }, rest) = (&mut *self.state, &instruction.rest);
        match instruction.keyword.as_str() {
            "RUN" => return self.run(instruction).map(|run| Some(Action::Run(run))),
            "COPY" | "ADD" => return self.copy(instruction).map(|copy| Some(Action::Copy(copy))),
            "ENV" => return scope.set(rest).map(|pairs| Some(Action::Env(pairs))),
            "WORKDIR" => return self.argument(rest).map(|path| Some(Action::Workdir(path))),
            "USER" => return self.argument(rest).map(|user| Some(Action::User(user))),
            "ARG" => scope.declare(rest, &self.file.build_args, &self.file.globals.args)?,
            "SHELL" => {
                let shell = lines::json(rest).filter(|words| !words.is_empty());
                config.shell = shell.ok_or(Problem::Expected(r#"a JSON array, like ["/bin/bash", "-c"]"#))?;
            }
            "VOLUME" => {
                for path in lines::json_or_words(rest, scope.escape) {
                    config.volumes.insert(scope.expand(&path)?);
                }
            }
            "ENTRYPOINT" => config.entrypoint = startup::program(rest, config),
            "HEALTHCHECK" => config.health_check = startup::health_check(instruction, config)?,
            _ => {}
        }
        Ok(None)
    }

    /// Returns the ARGs that a command gets.
    pub fn run_variables(&self) -> BTreeMap<String, String> {
        let Scope { args, env, .. } = &self.state.scope;
        let proxies = self.file.build_args.iter().filter(|(name, _)| is_proxy_arg(name) && !env.contains_key(*name));
        proxies.chain(args).map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    pub fn argument(&self, text: &str) -> Result<String, Problem> {
        let argument = self.state.scope.expand(text)?;
        if argument.is_empty() { Err(Problem::Expected("an argument that is not empty")) } else { Ok(argument) }
    }
}
