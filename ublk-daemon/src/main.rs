//! `uvm-ublk-daemon`: the half of a node that needs root. It owns every layer stack, serves disks and memory images,
//! makes network slots and starts VMMs in jails. It knows nothing of E2B and speaks to no network.
//!
//! Each module imports only those below it in this table, which a test checks.
//!
//! | Module | Job | Knows nothing of |
//! |---|---|---|
//! | `rpc`, `jobs` | The sockets and gRPC services; the entry point of helper processes | Layer formats |
//! | `vm` | Starting, capturing, adopting and destroying VMs, and their records | gRPC |
//! | `frontend` | Serving disks and memory images through ublk and FUSE | Jails |
//! | `storage` | Blobs, the chunk cache, drives and memory images | Front ends |
//! | `isolation` | Jails, cgroups, network slots and consoles | Layers |
//! | `platform` | The choice of VMM and front end, and the fingerprints | VMs |
//! | `helper`, `settings`, `error`, `ids` | Plumbing for all of the above | |

mod error;
mod frontend;
mod helper;
mod ids;
mod isolation;
mod jobs;
mod platform;
mod rpc;
mod settings;
mod storage;
mod vm;

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aenv_service::{Common, config, logs, systemd, tasks};
use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit};
use tokio::sync::oneshot;

use crate::error::{Context, Error, Result};
use crate::settings::{Folders, Settings};
use crate::vm::VmContext;
use crate::vm::VmManager;

/// A start that waits for a chunk keeps its thread, and must not keep others from starting or being destroyed.
const MAX_BLOCKED_CALLS: usize = 8192;
/// This is the kernel's default ceiling. A login often has 4,096, which is too few for a thousand disks.
const OPEN_FILES: u64 = 1 << 20;
/// Adopting a VM may need chunks from the server, which systemd starts only once this is ready.
const READY_WITHIN: Duration = Duration::from_secs(30);

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Serve aenv-server. Guests outlive this process, and the next one adopts them.
    Serve(Settings),
    /// With no daemon running: kill all guests and remove every mount, device and cgroup. Stored layers stay.
    Teardown(Folders),
    #[command(hide = true)]
    Helper,
}

fn main() -> ExitCode {
    let mut arguments = Arguments::parse();
    if !matches!(arguments.command, Command::Helper) {
        match config::parse(arguments.common.config.as_deref()) {
            Ok(with_file) => arguments = with_file,
            Err(error) => {
                eprintln!("uvm-ublk-daemon: {error}");
                return config::EXIT_STATUS.into();
            }
        }
    }
    let outcome = match arguments.command {
        Command::Helper => helper::fork_server::serve(jobs::run),
        Command::Serve(settings) => prepare(&arguments.common).and_then(|()| serve(settings)),
        Command::Teardown(folders) => prepare(&arguments.common).and_then(|()| vm::teardown(&folders)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("uvm-ublk-daemon: {error}");
            ExitCode::FAILURE
        }
    }
}

fn prepare(common: &Common) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    logs::start(common, Vec::new()).context(|| "reach the journal")?;
    // Each VM holds about ten descriptors, and a few for each further drive.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let set = |maximum| rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // Root in a container may not go beyond the hard limit.
    set(maximum.max(Some(OPEN_FILES))).or_else(|_| set(maximum)).context(|| "raise the limit on open files")
}

fn serve(settings: Settings) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(MAX_BLOCKED_CALLS).enable_all().build();
    let runtime = runtime.context(|| "start the runtime")?;
    let _entered = runtime.enter();
    let (opened, (listening, is_listening)) = (Arc::new(OnceLock::<Arc<VmManager>>::new()), oneshot::channel());
    let watched = opened.clone();
    // If this task ends, systemd misses the watchdog signal and restarts the daemon.
    tasks::spawn_background("watchdog", async move {
        if !matches!(tokio::time::timeout(READY_WITHIN, is_listening).await, Ok(Err(_))) {
            // Every call needs a thread of that pool, and the table of VMs.
            let probe = |manager: Option<Arc<VmManager>>| {
                tokio::task::spawn_blocking(move || manager.map(|manager| manager.ids()))
            };
            systemd::supervise(|| probe(watched.get().cloned())).await;
        }
    });
    let start_supply =
        |context: &VmContext, server_uid| rpc::supply::start(context.store.clone(), &context.folders, server_uid);
    let manager = Arc::new(VmManager::open(settings, start_supply)?);
    let _ = opened.set(manager.clone());
    vm::maintenance::start(manager.clone())?;
    runtime.block_on(rpc::run(manager.clone(), listening))?;
    // The host may be about to shut down.
    manager.context.store.store_all();
    manager.finish_requests();
    // Dropping the manager would take the guests' devices down with it.
    std::process::exit(0)
}

#[test]
fn the_settings_file_has_every_key_with_its_default() {
    assert_eq!(config::sample_mismatches(&<Arguments as clap::CommandFactory>::command()), [""; 0]);
}

#[test]
fn modules_import_in_one_direction() {
    let order: &[&[&str]] = &[
        &["rpc", "jobs"],
        &["vm"],
        &["frontend"],
        &["storage"],
        &["isolation"],
        &["platform"],
        &["helper", "settings"],
        &["error"],
        &["ids"],
    ];
    assert_eq!(aenv_service::imports::violations(concat!(env!("CARGO_MANIFEST_DIR"), "/src"), order), [""; 0]);
}
