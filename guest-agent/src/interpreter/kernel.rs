//! One running kernel of any kind, and the cells that are sent to it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::jupyter::{Cell, Content, Message};
use super::language::{Language, Runner};
use super::lines::Line;
use super::origin::Origin;
use super::process::{EXIT_GRACE, Folder, KernelExit, Launch, Process};
use super::progress::Progress;
use super::seeds::Seeds;
use super::variables::{Dialect, KnownVariables};
use super::{InterpreterError, piped, sockets};
use crate::error::blocking;
use crate::sandbox::{Sandbox, Settings, Variables};

/// A start takes a second natively and can take minutes under nested emulation.
const START_LIMIT: Duration = Duration::from_secs(600);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Node cannot be interrupted in a loop that follows an `await`, nor bash once a cell has trapped the signal.
const MAX_IGNORED_INTERRUPTS: u32 = 2;

#[derive(Debug, thiserror::Error)]
#[error("the {language} kernel did not start.{remedy} Cause: {cause}")]
pub struct StartError {
    language: String,
    remedy: &'static str,
    cause: String,
}

enum Link {
    Jupyter(sockets::Link),
    Piped(piped::Link),
}

enum Spawned {
    Jupyter(sockets::Starting, mpsc::Sender<Message>),
    Piped(piped::Link),
}

pub struct Kernel {
    language: Arc<Language>,
    process: Process,
    link: Link,
    published: mpsc::Receiver<Message>,
    /// A message that the agent has made itself, which is delivered first.
    announced: Option<Message>,
    known_variables: KnownVariables,
    seeds: Seeds,
    requests: u64,
    counted_cells: u64,
}

impl Kernel {
    pub async fn start(sandbox: &Sandbox, language: &Arc<Language>, origin: &Origin) -> Result<Self, StartError> {
        let started = timeout(START_LIMIT, Self::launch(sandbox, language.clone(), origin)).await;
        started.unwrap_or_else(|_| Err(format!("no answer in {START_LIMIT:?}"))).map_err(|cause| {
            let remedy = match language.runner {
                Runner::Python => " Use the `code-interpreter-v1` template, or an image whose `python3` has ipykernel.",
                Runner::Node => " It needs Node 20 or later.",
                _ => "",
            };
            StartError { language: language.name.clone(), remedy, cause }
        })
    }

    async fn launch(sandbox: &Sandbox, language: Arc<Language>, origin: &Origin) -> Result<Self, String> {
        // The channel is small, so output for a slow client waits in the Jupyter kernel, whose memory the OOM killer
        // can reclaim.
        let (sender, published) = mpsc::channel(1);
        let (settings, chosen, origin) = (sandbox.settings(), language.clone(), origin.clone());
        let branch = settings.branch;
        let spawned = blocking(move || spawn(settings, &chosen, &origin, sender)).await;
        let (mut process, spawned, environment) = spawned.map_err(|error| error.to_string())?;
        let died = |kernel_exit: KernelExit| format!("{kernel_exit}\n{}", kernel_exit.log);
        let link = match spawned {
            Spawned::Piped(link) => Link::Piped(link),
            Spawned::Jupyter(starting, sender) => match starting.connect(&mut process, sender).await {
                Ok(link) => Link::Jupyter(link),
                Err(_) => return Err(died(process.end().await)),
            },
        };
        // A JVM has no variable as a property until the agent sets it.
        let is_java = language.dialect() == Some(Dialect::Java);
        let known_variables =
            if is_java { KnownVariables::default() } else { KnownVariables::after(environment, &Variables::new()) };
        let seeds = Seeds::new(branch);
        let mut kernel = Self {
            language,
            process,
            link,
            published,
            announced: None,
            known_variables,
            seeds,
            requests: 0,
            counted_cells: 0,
        };
        kernel.await_readiness(&sandbox.settings()).await.map_err(died)?;
        Ok(kernel)
    }

    /// A publisher discards messages until it has processed the subscription, and older kernels do not report when that
    /// is. The agent therefore sends requests until a message comes back.
    async fn await_readiness(&mut self, settings: &Settings) -> Result<(), KernelExit> {
        while let Link::Jupyter(_) = self.link {
            self.request("kernel_info_request", json!({}), json!({})).await?;
            if timeout(PROBE_INTERVAL, self.next()).await.is_ok() {
                break;
            }
        }
        let probe = if let Runner::Python = self.language.runner { "pass" } else { "" };
        let mut progress = match self.language.runner {
            Runner::Installed(_) => self.request("kernel_info_request", json!({}), json!({})).await?,
            _ => match self.submit(&Cell { code: probe.into(), ..Cell::default() }, settings).await? {
                Ok(progress) => progress,
                // The error is ignored here, because the first cell will hit the same fault and can report it to a
                // client.
                Err(_) => return Ok(()),
            },
        };
        while !progress.idle {
            if let Some(Line::Stderr { text, .. }) = progress.advance(self.next().await?) {
                self.process.note(&text);
            }
        }
        Ok(())
    }

    /// The inner error is why the cell was not sent.
    pub async fn submit(&mut self, cell: &Cell, settings: &Settings) -> Result<Result<Progress, Line>, KernelExit> {
        let environment = settings.environment(&self.process.user);
        let reseeding = self.language.dialect().map(|dialect| self.seeds.before(&cell.code, dialect, settings.branch));
        let reseeding = reseeding.unwrap_or_default();
        if let Link::Piped(link) = &mut self.link {
            self.requests += 1;
            let (id, changes) =
                (self.requests.to_string(), self.known_variables.changes(&environment, &cell.variables));
            let sent = match link.prepare(&self.process.folder, &id, &cell.code, &changes, &reseeding) {
                Ok(request) => link.send(&request).await,
                Err(error) => return Ok(Err(Line::fault("ExecutionAborted", error))),
            };
            self.check(sent).await?;
            self.known_variables = KnownVariables::after(environment, &cell.variables);
            self.counted_cells += u64::from(cell.counted);
            let content = Content::Began { execution_count: self.counted_cells };
            self.announced = Some(Message { parent: id.clone(), content });
            return Ok(Ok(Progress::new(id)));
        }
        let metadata = if let Runner::Python = self.language.runner {
            // The launcher reads this to catch up with the sandbox before it runs the code.
            json!({"aenv": {"generation": settings.generation, "environment": environment, "once": cell.variables}})
        } else if let Some(fault) = self.set_variables(environment, &cell.variables, &reseeding).await? {
            return Ok(Err(fault));
        } else {
            json!({})
        };
        self.request("execute_request", metadata, cell.content()).await.map(Ok)
    }

    /// Sets an installed kernel's variables in a cell of its own language, which takes no execution count and ends with
    /// `reseeding`.
    async fn set_variables(
        &mut self,
        environment: Variables,
        once: &Variables,
        reseeding: &str,
    ) -> Result<Option<Line>, KernelExit> {
        let changes = self.known_variables.changes(&environment, once);
        if let Some(code) = self.language.dialect().map(|dialect| dialect.code(&changes) + reseeding)
            && !code.is_empty()
        {
            let mut content = Cell { code, ..Cell::default() }.content();
            content["silent"] = true.into();
            let mut progress = self.request("execute_request", json!({}), content).await?;
            let mut raised = None;
            while !progress.idle {
                raised =
                    progress.advance(self.next().await?).filter(|line| matches!(line, Line::Error { .. })).or(raised);
            }
            if let Some(Line::Error { name, value, .. }) = self.conclude(progress).await?.or(raised) {
                let value =
                    format!("the cell was not run, as its variables or its seed could not be set: {name}: {value}");
                return Ok(Some(Line::fault("ExecutionAborted", value)));
            }
        }
        self.known_variables = KnownVariables::after(environment, once);
        Ok(None)
    }

    async fn request(&mut self, kind: &str, metadata: Value, content: Value) -> Result<Progress, KernelExit> {
        self.requests += 1;
        let id = self.requests.to_string();
        let Link::Jupyter(link) = &mut self.link else { unreachable!("only Jupyter's kernels take its requests") };
        let sent = link.request(kind, &id, &metadata, &content).await;
        self.check(sent).await.map(|()| Progress::new(id))
    }

    async fn check(&mut self, sent: io::Result<()>) -> Result<(), KernelExit> {
        if sent.is_err() { Err(self.process.end().await) } else { Ok(()) }
    }

    /// Finishes a cell after which the kernel has gone idle. An installed kernel's reply comes by another socket, and
    /// may still be on its way.
    pub async fn conclude(&mut self, mut progress: Progress) -> Result<Option<Line>, KernelExit> {
        if let Runner::Installed(_) = self.language.runner {
            let replied = async {
                while !progress.concluded {
                    progress.advance(self.next().await?);
                }
                Ok(())
            };
            timeout(EXIT_GRACE, replied).await.unwrap_or(Ok(()))?;
        }
        Ok(progress.unreported_error())
    }

    /// Waits for the next message, and is safe to cancel. All that the kernel sent before it died is delivered first.
    pub async fn next(&mut self) -> Result<Message, KernelExit> {
        if let Some(message) = self.announced.take() {
            return Ok(message);
        }
        let message = tokio::select! {
            biased;
            message = self.published.recv() => message,
            // The socket alone would not show the exit, because the kernel's child processes hold it open.
            () = self.process.exit() => timeout(EXIT_GRACE, self.published.recv()).await.ok().flatten(),
        };
        match message {
            Some(message) => Ok(message),
            None => Err(self.process.end().await),
        }
    }

    pub fn has_exited(&mut self) -> bool {
        self.process.has_exited()
    }

    /// Interrupts the running cell. The signal goes to the whole process group, as a terminal's Ctrl-C does, because a
    /// kernel inside `os.system` ignores it.
    pub async fn interrupt(&mut self, ignored: u32) {
        self.requests += 1;
        let signal = match &mut self.link {
            Link::Piped(_) if ignored >= MAX_IGNORED_INTERRUPTS => Some(Signal::KILL),
            Link::Piped(link) => {
                link.was_signalled = true;
                Some(Signal::INT)
            }
            Link::Jupyter(link) => (!link.interrupt(&self.requests.to_string()).await).then_some(Signal::INT),
        };
        if let Some(signal) = signal {
            self.process.signal_group(signal);
        }
    }

    pub async fn kill(mut self) {
        self.process.signal_group(Signal::KILL);
        let _ = timeout(EXIT_GRACE, self.process.exit()).await;
    }
}

/// Also returns the environment that the kernel was given.
fn spawn(
    settings: Arc<Settings>,
    language: &Language,
    origin: &Origin,
    sender: mpsc::Sender<Message>,
) -> Result<(Process, Spawned, Variables), InterpreterError> {
    let context = origin.context(settings)?;
    let environment = context.environment();
    let (cwd, folder) = (origin.cwd.clone(), Folder::new(&context.user)?);
    let launch = Launch { context, environment: environment.clone(), cwd, folder };
    let piped = |(process, link)| (process, Spawned::Piped(link));
    let jupyter = |(process, starting), sender| (process, Spawned::Jupyter(starting, sender));
    let (process, spawned) = match &language.runner {
        Runner::Python => jupyter(sockets::spawn_python(launch)?, sender),
        Runner::Installed(spec) => jupyter(sockets::spawn_installed(launch, spec)?, sender),
        Runner::Node => piped(piped::spawn_node(launch, &language.name, sender)?),
        Runner::Bash => piped(piped::spawn_bash(launch, origin.user.is_some(), sender)?),
    };
    Ok((process, spawned, environment))
}
