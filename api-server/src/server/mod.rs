//! Starts a node or a gateway, and wires its parts together.

mod settings;

use std::fs::DirBuilder;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::{Secret, members};
use aenv_egress::InvalidService;
use aenv_orchestrator::Node;
use aenv_service::tasks::{spawn_background, spawn_essential};
use aenv_service::{config, logs, systemd};
use clap::Parser;
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};

use self::settings::settings;
use crate::arguments::{Arguments, Mode};
use crate::auth::{self, KeyError, Keys};
use crate::control::validate::Rules;
use crate::dispatch::Dispatcher;
use crate::gateway::Gateway;
use crate::grpc;
use crate::local::{Evacuate, Local};
use crate::member::Member;
use crate::proxy::{self, Proxy};
use crate::rest;
use crate::server_info::ServerInfo;
use crate::telemetry::{Meters, Traces};
use crate::transport::listener::{self, Handler, Listener, Plain};
use crate::transport::tls::{Tls, TlsError};

/// How long `--drain` waits for a shared store. What is left goes there after the next start.
const UPLOAD_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error("it faces the network, so it does not run as root; start it as the account given to the daemon")]
    Root,
    #[error("cannot listen on {0}: {1}; stop what uses that port, or pass --listen")]
    Listen(SocketAddr, io::Error),
    #[error("cannot use {0}: {1}")]
    State(PathBuf, io::Error),
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error("tls_cert and tls_key go together; set both, or neither")]
    HalfOfTls,
    #[error("a gateway needs cluster_secret_file, with the same secret as its nodes have")]
    NoSecret,
    #[error("the nodes of a cluster share a store; set `store`")]
    NoStore,
    #[error(transparent)]
    Cluster(#[from] aenv_cluster::Error),
    #[error("cannot send traces: {0}")]
    Traces(#[from] opentelemetry_otlp::ExporterBuildError),
    #[error("{0} sandboxes are not safe on disk; the log has each cause")]
    Undrained(usize),
    #[error(transparent)]
    Keys(#[from] KeyError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("--open: {0}")]
    Service(#[from] InvalidService),
    #[error(transparent)]
    Node(#[from] aenv_orchestrator::Error),
    #[error(transparent)]
    System(#[from] io::Error),
}

pub fn main() -> ExitCode {
    let Err(error) = start() else { return ExitCode::SUCCESS };
    eprintln!("aenv-server: {error}");
    match error {
        StartError::Config(_)
        | StartError::HalfOfTls
        | StartError::NoSecret
        | StartError::NoStore
        | StartError::Service(_) => config::EXIT_STATUS.into(),
        _ => ExitCode::FAILURE,
    }
}

fn start() -> Result<(), StartError> {
    let arguments: Arguments = config::parse(Arguments::parse().common.config.as_deref())?;
    let (meters, traces) = (Meters::new(), arguments.otlp_endpoint.as_deref().map(Traces::to).transpose()?);
    logs::start(&arguments.common, traces.iter().map(Traces::observer).chain([meters.observer()]).collect())?;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(run(arguments, meters));
    traces.iter().for_each(Traces::finish);
    // Sandboxes go on running, and the next server adopts them. Nothing in flight needs waiting for.
    std::mem::forget(runtime);
    outcome
}

async fn run(arguments: Arguments, meters: Meters) -> Result<(), StartError> {
    if rustix::process::geteuid().is_root() {
        return Err(StartError::Root);
    }
    // Each open stream takes two descriptors.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).map_err(io::Error::from)?;

    if arguments.drain {
        return drain(&arguments).await;
    }
    let (listen, state_dir) = (arguments.listen, &arguments.state_dir);
    let socket = listener::bind(listen).map_err(|error| StartError::Listen(listen, error))?;
    let address = socket.local_addr()?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(state_dir);
    made.map_err(|error| StartError::State(state_dir.clone(), error))?;
    let teams_file = arguments.teams_file.clone().unwrap_or_else(|| state_dir.join(auth::TEAMS_FILE));
    let key_file = arguments.key_file.clone().unwrap_or_else(|| state_dir.join(auth::OPERATOR_FILE));
    let keys = Arc::new(Keys::open(key_file, teams_file)?);
    // Without a domain in our answers, SDKs would send sandbox traffic and tokens to E2B's cloud.
    let domain = arguments.domain.clone().unwrap_or_else(|| format!("sbx.localhost:{}", address.port()));
    let Tls { config, authority } = match (&arguments.tls_cert, &arguments.tls_key) {
        (Some(certificate), Some(key)) => Tls::from_files(certificate, key)?,
        (None, None) => Tls::generated(state_dir, proxy::without_port(&domain), address.ip())?,
        _ => return Err(StartError::HalfOfTls),
    };
    let secret = arguments.cluster_secret_file.as_deref().map(Secret::read).transpose()?;
    let handler = match &arguments.mode {
        None => node(&arguments, secret, ServerInfo { keys, domain, authority }, meters).await?,
        Some(Mode::Gateway { nodes, node_labels }) => {
            let secret = secret.ok_or(StartError::NoSecret)?;
            let members = if nodes.is_empty() { members::of_pods(node_labels).await? } else { members::listed(nodes) };
            keys.clone().follow(drop);
            spawn_background("notify systemd", systemd::supervise(async || {}));
            Gateway::start(
                secret,
                members,
                ServerInfo { keys, domain, authority },
                meters,
                arguments.image_metadata_key.clone(),
            )
        }
    };
    tracing::info!("listening on {address}");
    let plain = if arguments.require_tls { Plain::Loopback } else { Plain::Anybody };
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        never = Listener { tls: config.into(), plain, handler }.serve(socket) => match never {},
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}

async fn node(
    arguments: &Arguments,
    secret: Option<Secret>,
    info: ServerInfo,
    meters: Meters,
) -> Result<Arc<dyn Handler>, StartError> {
    let address = arguments.cluster_listen;
    let bind = |secret| listener::bind(address).map(|socket| (secret, socket));
    let cluster = secret.map(bind).transpose().map_err(|error| StartError::Listen(address, error))?;
    let node = Node::open(settings(arguments)?).await?;
    let (limited, watched) = (node.clone(), node.clone());
    info.keys.clone().follow(move |quotas| limited.admission.set_quotas(quotas));
    meters.follow(&node);

    let platform = node.monitor.platform();
    tracing::info!("guests run on {} {}, because {}", platform.vmm, platform.vmm_version, platform.vmm_reason);
    if platform.emulated {
        tracing::warn!("the guests' CPU is emulated: that is slow, and no security boundary");
    }
    let member = cluster.map(|(secret, socket)| (Member::new(&node, &secret, &info.domain, arguments), secret, socket));
    let (proxy, keys) = (Proxy::new(node.clone(), info.keys.clone(), &info.domain), info.keys.clone());
    let rules = Rules {
        min_paused_retention: arguments.min_paused_retention,
        image_metadata_key: arguments.image_metadata_key.clone(),
    };
    let evacuate = member.as_ref().map(|(member, ..)| member.clone() as Arc<dyn Evacuate>);
    let plane = Arc::new(Local::new(node.clone(), info, rules, meters.clone(), evacuate));
    let grpc = grpc::router(grpc::Backend::Node(node), keys.clone(), meters.clone(), plane.clone());
    let dispatcher = Arc::new(Dispatcher { proxy, grpc, api: rest::router(plane, keys, meters) });
    if let Some((member, secret, socket)) = member {
        let handler = member.port(dispatcher.clone());
        let listener = Listener { tls: secret.acceptor, plain: Plain::Nobody, handler };
        spawn_essential("serve the cluster's port", async move { match listener.serve(socket).await {} });
    }
    spawn_background("notify systemd", async move { systemd::supervise(|| watched.monitor.check_catalog()).await });
    Ok(dispatcher)
}

async fn drain(arguments: &Arguments) -> Result<(), StartError> {
    let node = Node::open(settings(arguments)?).await?;
    let drained = node.sandboxes.drain(false).await;
    tracing::info!("sandboxes paused: {}", drained.paused.len());
    for (id, error) in &drained.failed {
        tracing::error!(sandbox_id = id.as_str(), "sandbox {id} is not safe on disk: {}", error.for_log());
    }
    if !drained.failed.is_empty() {
        return Err(StartError::Undrained(drained.failed.len()));
    }
    if arguments.store.is_some()
        && !tokio::time::timeout(UPLOAD_LIMIT, node.sandboxes.drain(true))
            .await
            .is_ok_and(|sent| sent.failed.is_empty())
    {
        tracing::warn!("not all paused sandboxes are in the store; the rest follow after the next start");
    }
    if let Err(error) = node.cluster.renew_lease().await {
        tracing::warn!("the other nodes take up its paused sandboxes only when its lease has ended: {error}");
    }
    Ok(())
}
