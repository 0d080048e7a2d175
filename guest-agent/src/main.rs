//! The program that a guest's kernel starts. The contract with the host is [`aenv_proto::guest`].
//!
//! | Invocation | Role |
//! |---|---|
//! | as PID 1 | Sets the guest up, waits in standby if asked to, starts one of the next two, and reaps orphans |
//! | `serve` | A sandbox's control port, tunnel, envd protocol and code interpreter |
//! | `build` | A builder's control port, which turns OCI layers into a file system |
//! | `workload-init` | The first process of the PID namespace in which a sandbox's programs run |

mod accounts;
mod acks;
mod additions;
mod archive;
mod builder;
mod channel;
mod connections;
mod control;
mod cors;
mod disk;
mod envd;
mod error;
mod execution;
mod exhaustion;
mod fields;
mod hang_up;
mod init;
mod interpreter;
mod paths;
mod sandbox;
mod server;
mod shell;
mod steps;
mod system;
mod systemd;
mod trim;
mod trust;
mod tunnel;
mod uplink;
mod volumes;
mod warm_up;
mod workload;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::{CONTROL_PORT, ENVD_PORT, INTERPRETER_PORT, TUNNEL_PORT};
use tokio::task::JoinSet;

use crate::connections::Connections;
use crate::error::{Context, OsError};
use crate::interpreter::Interpreter;
use crate::sandbox::Sandbox;
use crate::server::{Peers, Port};
use crate::systemd::Systemd;

/// Threads that warm-up started are part of the snapshot. Retiring them would wake an idle guest and slow the next
/// request.
const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(365 * 24 * 3600);

fn main() -> ExitCode {
    let outcome = match std::env::args().nth(1).as_deref() {
        Some("serve") if init::is_agent() => uplink::inherit().and_then(|()| run(serve())),
        Some("build") if init::is_builder() => uplink::inherit().and_then(|()| run(builder::serve())),
        Some(workload::INIT_ROLE) if init::is_workload_init() => workload::run_init(),
        // This check comes first, because the kernel passes unknown words of its command line to init as arguments.
        _ if init::is_first_process() => init::run(),
        _ => {
            eprintln!(
                "aenv-guest-agent runs inside aenv guests: as /init of the initramfs, as `serve`, \
                 or as `build` in a builder guest"
            );
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("aenv-guest-agent: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run<T>(role: impl Future<Output = Result<T, OsError>>) -> Result<T, OsError> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(THREAD_KEEP_ALIVE)
        .build()
        .context("start the runtime")?
        .block_on(role)
}

/// Makes the allocator keep freed buffers for reuse. By default it would return each to the kernel, and the next
/// transfer would fault it in again.
fn keep_freed_buffers() {
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 6 << 20)] {
        // SAFETY: this takes two numbers, and the runtime has started no other thread yet.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

async fn serve() -> Result<(), OsError> {
    keep_freed_buffers();
    let (mut first_process, handover) = workload::create()?;
    exhaustion::watch()?;
    let systemd = Arc::new(Systemd::new(handover));
    let sandbox = Arc::new(Sandbox::default());
    let interpreter = Arc::new(Interpreter::new(sandbox.clone()));
    let connections = Arc::new(Connections::default());
    let bind = |port, peers| Port::bind(port, peers, connections.clone());

    let (envd, code) = (envd::router(sandbox.clone()), interpreter::router(interpreter.clone()));
    let mut listeners = JoinSet::new();
    for (port, router) in [(ENVD_PORT, envd), (INTERPRETER_PORT, code)] {
        listeners.spawn(Port::bind_for_workload(port, connections.clone())?.serve_http(router.clone()));
        listeners.spawn(bind(port, Peers::Any)?.serve_http(router));
    }
    let tunnel = bind(TUNNEL_PORT, Peers::Host)?;
    // This port is bound last, because the host takes an answer on it to mean that all ports are listening.
    let control = bind(CONTROL_PORT, Peers::Host)?;

    listeners.spawn(tunnel::serve(tunnel));
    listeners.spawn(control.serve_http(control::router(sandbox, interpreter, systemd)));
    // A guest without one of its listeners would leave callers waiting, so that ends the sandbox too.
    let (cause, status) = tokio::select! {
        _ = first_process.wait() => ("a process of the guest has shut it down or rebooted it", 0),
        _ = listeners.join_next() => ("one of its listeners has panicked", 1),
    };
    eprintln!("aenv-guest-agent: {cause}");
    // Returning would wait for the runtime's other threads.
    std::process::exit(status)
}
