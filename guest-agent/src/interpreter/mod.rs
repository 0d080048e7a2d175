//! E2B's code interpreter protocol, backed by the image's own ipykernel, Node, bash and other Jupyter kernels.
//!
//! Only the route that runs code wants the access token, because the SDKs send none on the others.

mod context;
mod jupyter;
mod kernel;
mod kernelspec;
mod language;
mod lines;
mod origin;
mod piped;
mod process;
mod progress;
mod routes;
mod seeds;
mod sockets;
mod variables;
mod zmtp;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::context::{Context, MAX_QUEUED_CELLS, Start};
use self::jupyter::Cell;
use self::kernel::StartError;
use self::kernelspec::BadKernelspec;
use self::language::{JAVASCRIPT, Language, PYTHON, Runner};
use self::lines::Line;
use self::origin::Origin;
pub use self::routes::router;
use crate::accounts::AccountError;
use crate::error::{OsError, blocking};
use crate::execution::ExecContext;
use crate::sandbox::{InvalidVariable, Sandbox, lock};

const WARM_UP: &str = include_str!("../../python/warm_up.py");
const MAX_CONTEXTS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum InterpreterError {
    #[error("running code needs the sandbox's X-Access-Token")]
    BadToken,
    #[error("malformed request: {0}")]
    Malformed(String),
    #[error("give either a context or a language, not both")]
    ContextAndLanguage,
    #[error("this sandbox cannot run the language {name:?}; install {remedy} in its template, or use one of: {known}")]
    Language { name: String, remedy: String, known: String },
    #[error(transparent)]
    Kernelspec(#[from] BadKernelspec),
    #[error("env_vars cannot set {name:?} in a running {language} kernel; give it to the sandbox, or set it in code")]
    Unsettable { name: String, language: String },
    #[error(transparent)]
    Variable(#[from] InvalidVariable),
    #[error("the working directory {0} does not exist or is not a directory")]
    BadCwd(PathBuf),
    #[error("only a bash context takes a user; leave it out, and the context runs as root")]
    UserWithoutBash,
    #[error(transparent)]
    Account(#[from] AccountError),
    #[error("no context has the id {0:?}")]
    NoContext(String),
    #[error("the limit of {MAX_CONTEXTS} contexts is reached; remove one")]
    TooManyContexts,
    #[error("{MAX_QUEUED_CELLS} cells are already waiting in this context; wait for them, or restart it")]
    QueueFull,
    #[error(transparent)]
    Start(#[from] StartError),
    #[error("the Python kernel failed while warming up: {0}")]
    WarmUp(String),
    #[error(transparent)]
    Os(#[from] OsError),
}

pub struct Interpreter {
    sandbox: Arc<Sandbox>,
    /// The contexts, oldest first.
    contexts: Mutex<Vec<(Context, OwnedSemaphorePermit)>>,
    /// This also counts the contexts that are still starting.
    permits: Arc<Semaphore>,
    /// Each language's default context. An id is locked while that starts, so that concurrent first cells share one.
    default_ids: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<String>>>>,
}

impl Interpreter {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        let permits = Arc::new(Semaphore::new(MAX_CONTEXTS));
        Self { sandbox, contexts: Mutex::default(), permits, default_ids: Mutex::default() }
    }

    pub async fn warm_up(&self) -> Result<(), InterpreterError> {
        // A JSON string is also a Python one. The empty dictionary keeps the script's names from the user.
        let code = format!("exec({}, {{}})", serde_json::Value::from(WARM_UP));
        let mut lines = self.default_context(PYTHON, Start::Now).await?.execute(Cell { code, ..Cell::default() })?;
        // Clients expect to find this one listed.
        match self.default_context(JAVASCRIPT, Start::OnFirstCell).await {
            Ok(_) | Err(InterpreterError::Language { .. } | InterpreterError::Kernelspec(_)) => {}
            Err(error) => return Err(error),
        }
        while let Some(line) = lines.recv().await {
            match line {
                Line::EndOfExecution => return Ok(()),
                Line::Error { name, value, traceback } => {
                    return Err(InterpreterError::WarmUp(format!("{name}: {value}\n{traceback}")));
                }
                _ => {}
            }
        }
        Err(InterpreterError::WarmUp("its context was restarted or removed".into()))
    }

    async fn language(&self, name: &str) -> Result<Language, InterpreterError> {
        let (name, settings) = (name.to_owned(), self.sandbox.settings());
        blocking(move || Language::find(name, &ExecContext::as_root(settings)?.environment())).await
    }

    async fn default_context(&self, language: &str, start: Start) -> Result<Context, InterpreterError> {
        // Only languages that exist get an entry.
        if !lock(&self.default_ids).contains_key(language) {
            self.language(language).await?;
        }
        let id = lock(&self.default_ids).entry(language.into()).or_default().clone();
        let mut id = id.lock().await;
        if let Ok(context) = self.find(&id) {
            return Ok(context);
        }
        let context = self.create(language, None, None, start).await?;
        id.clone_from(&context.id);
        Ok(context)
    }

    async fn create(
        &self,
        language: &str,
        cwd: Option<String>,
        user: Option<String>,
        start: Start,
    ) -> Result<Context, InterpreterError> {
        let (language, settings) = (self.language(language).await?, self.sandbox.settings());
        let permit = self.permits.clone().try_acquire_owned().map_err(|_| InterpreterError::TooManyContexts)?;
        let origin = match (user, &language.runner) {
            (None, _) => blocking(move || Origin::of_root(cwd)).await?,
            (Some(user), Runner::Bash) => blocking(move || Origin::of_command(settings, user, cwd)).await?,
            (Some(_), _) => return Err(InterpreterError::UserWithoutBash),
        };
        let context = Context::new(self.sandbox.clone(), language, origin, start).await?;
        lock(&self.contexts).push((context.clone(), permit));
        Ok(context)
    }

    fn list(&self) -> Vec<Context> {
        lock(&self.contexts).iter().map(|(context, _)| context.clone()).collect()
    }

    fn find(&self, id: &str) -> Result<Context, InterpreterError> {
        let contexts = lock(&self.contexts);
        let found = contexts.iter().find(|(context, _)| context.id == id);
        found.map(|(context, _)| context.clone()).ok_or_else(|| InterpreterError::NoContext(id.into()))
    }

    async fn remove(&self, id: &str) -> Result<(), InterpreterError> {
        let context = self.find(id)?;
        lock(&self.contexts).retain(|(context, _)| context.id != id);
        context.stop().await;
        Ok(())
    }
}
