//! The command line.

use std::path::PathBuf;

use clap::{Parser, Subcommand, value_parser};
use jiff::SignedDuration;

/// Start and manage sandboxes on an aenv node.
#[derive(Parser)]
#[command(name = "aenv", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Sign in to a node. The API key is read from standard input, checked and saved.
    Auth {
        #[arg(long, default_value = "http://127.0.0.1:8000")]
        url: String,
    },
    /// Print the variables that E2B's SDKs need. Use it as: eval "$(aenv env)"
    Env,
    /// Start a sandbox and open a shell in it. The sandbox ends with the shell.
    Start {
        #[arg(default_value = "base")]
        template: String,
        /// Open no shell: print the sandbox's id and leave it running.
        #[arg(short, long)]
        detach: bool,
        /// How long it lives with no shell attached: seconds, or like 90s, 10m, 2h.
        #[arg(short, long, default_value = "5m", value_parser = seconds)]
        timeout: u64,
    },
    /// Run a command in a sandbox and exit with its status. With no command, open a shell.
    Exec {
        /// Run as this user instead of the template's.
        #[arg(short, long)]
        user: Option<String>,
        /// Run in this folder.
        #[arg(short = 'w', long)]
        cwd: Option<String>,
        /// Set a variable. May be repeated.
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = assignment)]
        env: Vec<(String, String)>,
        /// Pass standard input on to the command.
        #[arg(short = 'i', long)]
        stdin: bool,
        id: String,
        /// A program and its arguments, passed as they are. For shell syntax use: sh -c '...'
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// List the sandboxes, newest first.
    Ls {
        #[arg(long)]
        json: bool,
        /// Print only their ids.
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Set how much longer a sandbox lives.
    Timeout {
        id: String,
        /// Seconds, or like 90s, 10m, 2h.
        #[arg(value_parser = seconds)]
        duration: u64,
    },
    /// Kill sandboxes.
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Check this host and the node, and say how to fix what is missing.
    Doctor {
        #[arg(long)]
        json: bool,
        /// Where to look for firecracker and jailer.
        #[arg(long, env = "AENV_FIRECRACKER_DIR", default_value = aenv_host::FIRECRACKER_DIR)]
        firecracker_dir: PathBuf,
    },
    /// Time creating a sandbox until its first command's result.
    Bench {
        #[arg(default_value = "base")]
        template: String,
        /// How many sandboxes to time.
        #[arg(short = 'n', long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=100_000))]
        count: u32,
        /// How many at once.
        #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
        concurrency: u32,
        #[arg(long)]
        json: bool,
    },
}

fn seconds(text: &str) -> Result<u64, String> {
    let with_unit =
        || u64::try_from(text.parse::<SignedDuration>().ok().filter(|time| time.subsec_nanos() == 0)?.as_secs()).ok();
    text.parse()
        .ok()
        .or_else(with_unit)
        .ok_or_else(|| "expected whole seconds, or a time like 90s, 10m or 2h".to_owned())
}

fn assignment(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
        _ => Err("expected NAME=VALUE".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_whole_seconds() {
        assert_eq!(["45", "90s", "10m", "1h30m"].map(seconds), [Ok(45), Ok(90), Ok(600), Ok(5400)]);
        assert!(["-5", "-5s", "1.5", "500ms", "soon", ""].map(seconds).iter().all(Result::is_err));
    }
}
