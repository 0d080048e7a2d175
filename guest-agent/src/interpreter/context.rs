//! A context: one task that owns a kernel, runs cells on it in turn, and replaces it when it dies.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::MissedTickBehavior;

use super::InterpreterError;
use super::jupyter::Cell;
use super::kernel::{Kernel, StartError};
use super::language::Language;
use super::lines::Line;
use super::origin::Origin;
use super::process::KernelExit;
use crate::sandbox::{Sandbox, Settings};
use crate::system::random_id;

pub const MAX_QUEUED_CELLS: usize = 256;
/// The agent repeats an interrupt at this interval, because code may swallow one or be briefly unable to receive it.
const INTERRUPT_INTERVAL: Duration = Duration::from_secs(5);
const STATE_LOST: &str =
    "aenv: the kernel died after the previous cell, so this cell runs in a new one with no state\n";

#[derive(Clone)]
pub struct Context {
    pub id: String,
    pub language: Arc<Language>,
    pub origin: Origin,
    jobs: mpsc::Sender<Job>,
    commands: mpsc::Sender<Command>,
}

#[derive(Clone, Copy)]
pub enum Start {
    Now,
    OnFirstCell,
}

struct Job {
    cell: Cell,
    client: mpsc::Sender<Line>,
}

/// A command takes precedence over queued cells, and ends the cell that is running.
enum Command {
    Restart(oneshot::Sender<Result<(), StartError>>),
    Stop(oneshot::Sender<()>),
}

impl Context {
    pub async fn new(
        sandbox: Arc<Sandbox>,
        language: Language,
        origin: Origin,
        start: Start,
    ) -> Result<Self, InterpreterError> {
        let (id, language) = (random_id()?, Arc::new(language));
        let kernel = match start {
            Start::Now => Some(Kernel::start(&sandbox, &language, &origin).await?),
            Start::OnFirstCell => None,
        };
        let ((jobs, job_queue), (commands, command_queue)) = (mpsc::channel(MAX_QUEUED_CELLS), mpsc::channel(1));
        let actor =
            ContextActor { sandbox, language: language.clone(), origin: origin.clone(), kernel, died_unseen: false };
        tokio::spawn(actor.run(job_queue, command_queue));
        Ok(Self { id, language, origin, jobs, commands })
    }

    /// Dropping the receiver interrupts the cell, or withdraws it if it is still queued.
    pub fn execute(&self, cell: Cell) -> Result<mpsc::Receiver<Line>, InterpreterError> {
        self.language.check(&cell.variables)?;
        let (client, lines) = mpsc::channel(1);
        match self.jobs.try_send(Job { cell, client }) {
            Ok(()) => Ok(lines),
            Err(mpsc::error::TrySendError::Full(_)) => Err(InterpreterError::QueueFull),
            Err(mpsc::error::TrySendError::Closed(_)) => Err(InterpreterError::NoContext(self.id.clone())),
        }
    }

    pub async fn restart(&self) -> Result<(), InterpreterError> {
        let (done, restarted) = oneshot::channel();
        let _ = self.commands.send(Command::Restart(done)).await;
        Ok(restarted.await.map_err(|_| InterpreterError::NoContext(self.id.clone()))??)
    }

    pub async fn stop(&self) {
        let (done, stopped) = oneshot::channel();
        let _ = self.commands.send(Command::Stop(done)).await;
        let _ = stopped.await;
    }
}

struct ContextActor {
    sandbox: Arc<Sandbox>,
    language: Arc<Language>,
    origin: Origin,
    kernel: Option<Kernel>,
    /// The kernel died between cells, and no client has been told yet.
    died_unseen: bool,
}

impl ContextActor {
    async fn run(mut self, mut jobs: mpsc::Receiver<Job>, mut commands: mpsc::Receiver<Command>) {
        loop {
            let command = tokio::select! {
                biased;
                command = commands.recv() => command,
                () = self.work(&mut jobs) => None,
            };
            if let Some(kernel) = self.kernel.take() {
                kernel.kill().await;
            }
            self.died_unseen = false;
            match command {
                Some(Command::Restart(done)) => {
                    let started = Kernel::start(&self.sandbox, &self.language, &self.origin).await;
                    let _ = done.send(started.map(|kernel| self.kernel = Some(kernel)));
                }
                Some(Command::Stop(done)) => return done.send(()).unwrap_or_default(),
                None => return,
            }
        }
    }

    async fn work(&mut self, jobs: &mut mpsc::Receiver<Job>) {
        loop {
            let job = tokio::select! {
                job = jobs.recv() => job,
                () = self.discard_output() => continue,
            };
            let Some(job) = job else { return };
            if job.client.is_closed() {
                continue;
            }
            if let Err(fault) = self.serve(&job).await {
                let _ = job.client.send(fault).await;
            }
            let _ = job.client.send(Line::EndOfExecution).await;
        }
    }

    /// Threads and subprocesses may print between cells, when nobody is listening. Returns when the kernel dies.
    async fn discard_output(&mut self) {
        let Some(kernel) = &mut self.kernel else { return pending().await };
        while kernel.next().await.is_ok() {}
        (self.kernel, self.died_unseen) = (None, true);
    }

    async fn serve(&mut self, job: &Job) -> Result<(), Line> {
        if self.kernel.take_if(|kernel| kernel.has_exited()).is_some() {
            self.died_unseen = true;
        }
        let kernel = match &mut self.kernel {
            Some(kernel) => kernel,
            vacant => {
                let started = Kernel::start(&self.sandbox, &self.language, &self.origin).await;
                vacant.insert(started.map_err(|error| Line::fault("KernelStartError", error))?)
            }
        };
        // The client may have left while the kernel started.
        if job.client.is_closed() {
            return Ok(());
        }
        if self.died_unseen {
            self.died_unseen = job.client.send(Line::stream(true, STATE_LOST.into())).await.is_err();
        }
        let kernel_exit = match run_cell(kernel, job, &self.sandbox.settings()).await {
            Ok(fault) => return fault.map_or(Ok(()), Err),
            Err(kernel_exit) => kernel_exit,
        };
        (self.kernel, self.died_unseen) = (None, job.client.is_closed());
        let value = format!("{kernel_exit} while running this cell; the next cell gets a new kernel with no state");
        Err(Line::Error { name: "KernelDied".into(), value, traceback: kernel_exit.log })
    }
}

/// Returns once the kernel is idle again, whether or not the client is still there, with any error not yet sent.
async fn run_cell(kernel: &mut Kernel, job: &Job, settings: &Settings) -> Result<Option<Line>, KernelExit> {
    let mut progress = match kernel.submit(&job.cell, settings).await? {
        Ok(progress) => progress,
        Err(fault) => return Ok(Some(fault)),
    };
    let mut interrupts = tokio::time::interval(INTERRUPT_INTERVAL);
    interrupts.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut ignored = 0;
    while !progress.idle {
        let abandoned = async {
            job.client.closed().await;
            interrupts.tick().await
        };
        let message = tokio::select! {
            biased;
            // An idle kernel ignores the signal, so it is sent only once the cell has begun.
            _ = abandoned, if progress.began => {
                kernel.interrupt(ignored).await;
                ignored += 1;
                continue;
            }
            message = kernel.next() => message?,
        };
        if let Some(line) = progress.advance(message) {
            let _ = job.client.send(line).await;
        }
    }
    kernel.conclude(progress).await
}
