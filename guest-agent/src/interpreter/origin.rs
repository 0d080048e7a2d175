//! As whom, and in which folder, a context's kernels start. Its functions read the disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::InterpreterError;
use crate::execution::ExecContext;
use crate::sandbox::Settings;

const DEFAULT_CWD: &str = "/home/user";

#[derive(Clone)]
pub struct Origin {
    pub cwd: PathBuf,
    /// With a user, the kernel starts as a command of that user does. Otherwise it runs as root, as on E2B.
    pub user: Option<String>,
}

impl Origin {
    pub fn of_root(cwd: Option<String>) -> Result<Self, InterpreterError> {
        let cwd = match cwd.map(|cwd| Path::new(DEFAULT_CWD).join(cwd)) {
            Some(cwd) if cwd.is_dir() => cwd,
            Some(missing) => return Err(InterpreterError::BadCwd(missing)),
            // An image's own `user` may live elsewhere.
            None => if Path::new(DEFAULT_CWD).is_dir() { DEFAULT_CWD } else { "/" }.into(),
        };
        Ok(Self { cwd, user: None })
    }

    pub fn of_command(settings: Arc<Settings>, user: String, cwd: Option<String>) -> Result<Self, InterpreterError> {
        let user = if user.is_empty() { settings.default_user().to_owned() } else { user };
        let context = ExecContext::new::<InterpreterError>(settings, Some(&user))?;
        let cwd = context.working_directory(&cwd.unwrap_or_default()).map_err(InterpreterError::BadCwd)?;
        Ok(Self { cwd, user: Some(user) })
    }

    pub fn context(&self, settings: Arc<Settings>) -> Result<ExecContext, InterpreterError> {
        ExecContext::new(settings, Some(self.user.as_deref().unwrap_or("0")))
    }
}
