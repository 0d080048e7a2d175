//! The command line.

use std::path::PathBuf;

use aenv_api_types::WaitFor;
use aenv_cli::bench::{Group, Sizes};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand, value_parser};
use jiff::SignedDuration;

use crate::images::arguments::{Account, Build, Pull, SandboxSource, StoreCommand, TemplateCommand};
use crate::node::NodeCommand;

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
    Env {
        /// Have them use TLS. If the node made its own CA, that is saved with the system's roots for them to trust.
        #[arg(long)]
        tls: bool,
    },
    /// Start a sandbox and open a shell in it. The sandbox ends with the shell.
    Start {
        #[command(flatten)]
        source: SandboxSource,
        /// Open no shell: print the sandbox's id and leave it running.
        #[arg(short, long)]
        detach: bool,
        /// How long it lives with no shell attached: seconds, or like 90s, 10m, 2h.
        #[arg(short, long, default_value = "5m", value_parser = seconds)]
        timeout: u64,
        /// At the timeout, pause it instead of killing it.
        #[arg(long, requires = "detach")]
        pause_on_timeout: bool,
        /// While it is paused, let any request to it resume it.
        #[arg(long, requires = "detach")]
        resume_on_traffic: bool,
    },
    /// Run a command in a sandbox and exit with its status. With no command, open a shell.
    ///
    /// A paused sandbox is resumed for the command, and paused again afterwards.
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
        /// Pass standard input on even if it is a terminal. A pipe or a file always is.
        #[arg(short = 'i', long)]
        stdin: bool,
        /// Leave standard input unread, as in a loop that reads it.
        #[arg(short = 'n', long, conflicts_with = "stdin", requires = "command")]
        no_stdin: bool,
        #[arg(value_parser = id)]
        id: String,
        /// A program and its arguments, passed as they are. For shell syntax use: sh -c '...'
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Open a shell in a sandbox, which does not time out meanwhile. A paused one is paused again afterwards.
    Connect {
        /// Log in as this user instead of the template's.
        #[arg(short, long)]
        user: Option<String>,
        #[arg(value_parser = id)]
        id: String,
    },
    /// Copy a file or a folder into a sandbox.
    Upload {
        /// The owner, in whose home relative paths start, instead of the template's user.
        #[arg(short, long)]
        user: Option<String>,
        #[arg(value_parser = id)]
        id: String,
        /// A file, a folder, or - for standard input.
        #[arg(value_hint = clap::ValueHint::AnyPath)]
        source: String,
        /// Its new path, or a folder to put it in.
        #[arg(default_value = ".", value_parser = NonEmptyStringValueParser::new())]
        destination: String,
    },
    /// Copy a file or a folder out of a sandbox. It appears only once it is whole.
    Download {
        /// The user in whose home relative paths start, instead of the template's.
        #[arg(short, long)]
        user: Option<String>,
        #[arg(value_parser = id)]
        id: String,
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        source: String,
        /// Its new path, a folder to put it in, or - for standard output, where a folder comes as a tar.
        #[arg(default_value = ".")]
        destination: PathBuf,
    },
    /// Print a sandbox's log, oldest first.
    Logs {
        #[arg(value_parser = id)]
        id: String,
        /// Go on printing until the sandbox ends.
        #[arg(short, long)]
        follow: bool,
        /// Print one JSON object a line.
        #[arg(long)]
        json: bool,
    },
    /// List the sandboxes, newest first.
    Ls {
        /// List instead those that ended by a fault, with the cause.
        #[arg(long)]
        failed: bool,
        #[arg(long)]
        json: bool,
        /// Print only their ids.
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Set how much longer a sandbox lives.
    Timeout {
        #[arg(value_parser = id)]
        id: String,
        /// Seconds, or like 90s, 10m, 2h.
        #[arg(value_parser = seconds)]
        duration: u64,
    },
    /// Kill sandboxes.
    #[command(visible_alias = "rm")]
    Delete {
        #[arg(required = true, value_parser = id)]
        ids: Vec<String>,
    },
    /// Pause sandboxes. They keep their state, and hold no CPU or memory.
    Pause {
        #[arg(required = true, value_parser = id)]
        ids: Vec<String>,
        /// Keep no memory or processes: a resume boots from the disk.
        #[arg(long)]
        disk_only: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Resume a paused sandbox.
    Resume {
        #[arg(value_parser = id)]
        id: String,
        /// How long it then lives: seconds, or like 90s, 10m, 2h. By default what it had left, and at least 5 minutes.
        #[arg(short, long, value_parser = seconds)]
        timeout: Option<u64>,
        /// Boot from its disk, and drop its memory and processes.
        #[arg(long)]
        reboot: bool,
    },
    /// At a gateway: resume a sandbox that has failed or whose node has died, from its last state in the store. What it
    /// did since is lost.
    Recover {
        #[arg(value_parser = id)]
        id: String,
        /// How long it then lives at least: seconds, or like 90s, 10m, 2h.
        #[arg(short, long, default_value = "5m", value_parser = seconds)]
        timeout: u64,
    },
    /// Start copies of a sandbox, and print their ids.
    Fork {
        #[arg(value_parser = id)]
        id: String,
        /// How many copies.
        #[arg(short = 'n', long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=256))]
        count: u32,
        /// How long they live: seconds, or like 90s, 10m, 2h.
        #[arg(short, long, default_value = "5m", value_parser = seconds)]
        timeout: u64,
    },
    /// Take, list and delete snapshots.
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Return a sandbox to a snapshot's state. It keeps its id and its timeout.
    Rollback {
        #[arg(value_parser = id)]
        id: String,
        /// A snapshot's id or name.
        #[arg(value_parser = id)]
        snapshot: String,
    },
    /// Draw what each sandbox and snapshot came from, with the bytes that each step added.
    Tree {
        /// Draw only this sandbox, snapshot or template, with its ancestors and descendants.
        #[arg(value_parser = id)]
        id: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// Make a template of an image, and print the template's name.
    Pull(Pull),
    /// Build a template from a Dockerfile, and print its name.
    Build(Build),
    /// Publish a template's or a snapshot's disk as an overlaybd image, and print the image's digest.
    Push {
        #[arg(value_name = "TEMPLATE|SNAPSHOT", value_parser = id)]
        source: String,
        image: String,
        #[command(flatten)]
        account: Account,
    },
    /// List, delete and warm templates.
    #[command(subcommand)]
    Template(TemplateCommand),
    /// Look at the object store, and collect its garbage.
    #[command(subcommand)]
    Store(StoreCommand),
    /// Drain the node, or reopen it.
    #[command(subcommand)]
    Node(NodeCommand),
    /// Show the node's load and its busiest sandboxes, until Ctrl-C.
    Top(crate::top::Options),
    /// On a node's host, as root: make the guests' kernel and the default images, and download Firecracker.
    Prepare(crate::prepare::Options),
    /// Check the catalog, the node's layers and the store, and say what is damaged. It changes nothing.
    Fsck {
        /// Verify every byte in the store, and not only that each object is there.
        #[arg(long)]
        read_store: bool,
        /// Behind a gateway, check only this node and not all.
        #[arg(long)]
        node: Option<String>,
        #[arg(long)]
        json: bool,
    },
    /// Check this host and the node, and say how to fix what is missing.
    Doctor {
        #[arg(long)]
        json: bool,
        /// Where to look for firecracker and jailer.
        #[arg(long, env = "AENV_FIRECRACKER_DIR", default_value = aenv_host::FIRECRACKER_DIR)]
        firecracker_dir: PathBuf,
    },
    /// Print a script that completes aenv's commands. Use it as: source <(aenv completions bash)
    Completions { shell: clap_complete::Shell },
    /// Time creates, snapshots, pauses, resumes, rollbacks and forks, as a client sees them.
    Bench {
        #[arg(default_value = "base")]
        template: String,
        /// Take only these groups of measures.
        #[arg(long, value_name = "GROUP,...", value_delimiter = ',')]
        only: Vec<Group>,
        /// How many creates to time.
        #[arg(short = 'n', long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=100_000))]
        count: u32,
        /// How many creates at once.
        #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
        concurrency: u32,
        #[command(flatten)]
        sizes: Sizes,
        #[arg(long)]
        json: bool,
        /// Print one page of Markdown, with the host, the peers' published figures and what holds this host back.
        #[arg(long, conflicts_with = "json")]
        report: bool,
    },
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Snapshot a sandbox, which goes on as it was, and print the snapshot's id.
    Create {
        #[arg(value_parser = id)]
        id: String,
        /// A name to use in place of the id. If another snapshot has it, it moves.
        #[arg(long)]
        name: Option<String>,
        /// Keep no memory or processes: what starts from it boots.
        #[arg(long)]
        disk_only: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// List the snapshots, newest first.
    Ls {
        /// Only those of this sandbox.
        #[arg(long, value_name = "ID", value_parser = id)]
        sandbox: Option<String>,
        #[arg(long)]
        json: bool,
        /// Print only their ids.
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Delete snapshots. What was started from them is not harmed.
    #[command(visible_alias = "delete")]
    Rm {
        /// Ids or names.
        #[arg(required = true, value_parser = id)]
        snapshots: Vec<String>,
    },
}

#[derive(Args)]
pub struct Wait {
    /// Return only once the state is on the node's disk or, with --wait=store, in the store.
    #[arg(long = "wait", value_name = "FOR", num_args = 0..=1, require_equals = true, default_missing_value = "disk")]
    pub until: Option<Durability>,
}

impl Wait {
    pub fn wait_for(&self) -> WaitFor {
        match self.until {
            None => WaitFor::Captured,
            Some(Durability::Disk) => WaitFor::Disk,
            Some(Durability::Store) => WaitFor::Store,
        }
    }
}

/// Where a state must be before the command returns.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Durability {
    Disk,
    Store,
}

pub fn seconds(text: &str) -> Result<u64, String> {
    let with_unit =
        || u64::try_from(text.parse::<SignedDuration>().ok().filter(|time| time.subsec_nanos() == 0)?.as_secs()).ok();
    text.parse()
        .ok()
        .or_else(with_unit)
        .ok_or_else(|| "expected whole seconds, or a time like 90s, 10m or 2h".to_owned())
}

/// Parses an id or a name. It rejects an empty string, `.` and `..`, because in a URL's path they would select another
/// route.
pub fn id(text: &str) -> Result<String, &'static str> {
    match text {
        "" => Err("expected an id or a name, but it is empty"),
        "." | ".." => Err("expected an id or a name"),
        _ => Ok(text.to_owned()),
    }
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
    fn the_command_line_is_consistent() {
        <Arguments as clap::CommandFactory>::command().debug_assert();
    }

    #[test]
    fn durations_are_whole_seconds() {
        assert_eq!(["45", "90s", "10m", "1h30m"].map(seconds), [Ok(45), Ok(90), Ok(600), Ok(5400)]);
        assert!(["-5", "-5s", "1.5", "500ms", "soon", ""].map(seconds).iter().all(Result::is_err));
    }
}
