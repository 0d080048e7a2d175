//! What both services of a node share: the settings file, logs, supervised tasks and systemd's protocol.

pub mod config;
pub mod imports;
pub mod logs;
pub mod systemd;
pub mod tasks;
pub mod threads;

use std::path::PathBuf;

use tracing::level_filters::LevelFilter;

#[derive(clap::Args, Debug, Clone)]
pub struct Common {
    /// The settings file. Variables override it, and flags both [default: /etc/aenv/aenv.toml, if it is there]
    #[arg(long, env = "AENV_CONFIG", global = true)]
    pub config: Option<PathBuf>,
    /// error, warn, info or debug.
    #[arg(long, env = "AENV_LOG_LEVEL", default_value = "info", global = true)]
    pub log_level: LevelFilter,
    #[arg(long, env = "AENV_LOG_FORMAT", value_enum, default_value_t = logs::Format::Auto, global = true)]
    pub log_format: logs::Format,
}
