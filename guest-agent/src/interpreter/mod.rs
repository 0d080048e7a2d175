//! E2B's code interpreter protocol, for Python, backed by the image's own ipykernel.
//!
//! The port takes no access token, because the SDKs send none on most of its routes.

mod context;
mod jupyter;
mod kernel;
mod lines;
mod routes;
mod zmtp;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::context::{Context, MAX_QUEUED_CELLS};
use self::jupyter::Cell;
use self::kernel::StartError;
use self::lines::Line;
pub use self::routes::router;
use crate::error::{OsError, blocking};
use crate::sandbox::{InvalidVariable, Sandbox, lock};

const WARM_UP: &str = include_str!("../../python/warm_up.py");
const DEFAULT_CWD: &str = "/home/user";
const MAX_CONTEXTS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum InterpreterError {
    #[error("malformed request: {0}")]
    Malformed(String),
    #[error("give either a context or a language, not both")]
    ContextAndLanguage,
    #[error("the language {0:?} is not supported; this interpreter runs Python only. Run other languages as commands")]
    Language(String),
    #[error(transparent)]
    Variable(#[from] InvalidVariable),
    #[error("the working directory {0} does not exist or is not a directory")]
    BadCwd(PathBuf),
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
    /// Oldest first.
    contexts: Mutex<Vec<(Context, OwnedSemaphorePermit)>>,
    /// Counts contexts that are still starting, too.
    room: Arc<Semaphore>,
    /// Held while the default context starts, so that concurrent first cells share one.
    default_id: tokio::sync::Mutex<String>,
}

impl Interpreter {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        let room = Arc::new(Semaphore::new(MAX_CONTEXTS));
        Self { sandbox, contexts: Mutex::default(), room, default_id: Default::default() }
    }

    pub async fn warm_up(&self) -> Result<(), InterpreterError> {
        // A JSON string is also a Python one. The empty dictionary keeps the script's names from the user.
        let code = format!("exec({}, {{}})", serde_json::Value::from(WARM_UP));
        let mut lines = self.default_context().await?.execute(Cell { code, ..Cell::default() })?;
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

    async fn default_context(&self) -> Result<Context, InterpreterError> {
        let mut id = self.default_id.lock().await;
        if let Ok(context) = self.find(&id) {
            return Ok(context);
        }
        let context = self.create(None).await?;
        id.clone_from(&context.id);
        Ok(context)
    }

    async fn create(&self, cwd: Option<String>) -> Result<Context, InterpreterError> {
        let permit = self.room.clone().try_acquire_owned().map_err(|_| InterpreterError::TooManyContexts)?;
        let cwd = blocking(move || match cwd.map(|cwd| Path::new(DEFAULT_CWD).join(cwd)) {
            Some(cwd) if cwd.is_dir() => Ok(cwd),
            Some(missing) => Err(InterpreterError::BadCwd(missing)),
            // An image's own `user` may live elsewhere.
            None => Ok(if Path::new(DEFAULT_CWD).is_dir() { DEFAULT_CWD } else { "/" }.into()),
        });
        let context = Context::start(self.sandbox.clone(), cwd.await?).await?;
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
