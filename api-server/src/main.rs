//! `aenv-server`: E2B's control API and the proxy to sandboxes, on one port. It runs without privileges.

mod api;
mod error;
mod key;
mod proxy;

use std::convert::Infallible;
use std::fs::DirBuilder;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use aenv_orchestrator::{Node, Settings, Shape};
use clap::{Parser, value_parser};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tower_service::Service;

use crate::key::ApiKey;
use crate::proxy::Proxy;

/// Longer than the SDKs keep an idle connection, so that they never use one that is being closed.
const IDLE_LIMIT: Duration = Duration::from_secs(640);
const BACKLOG: u32 = 4096;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    /// Traffic is plain HTTP, so leave loopback only on a network that you trust.
    #[arg(long, env = "AENV_LISTEN", default_value = "127.0.0.1:8000")]
    listen: SocketAddr,
    /// Sandbox ports are served as <port>-<id>.<domain> [default: sbx.localhost:<listening port>]
    #[arg(long, env = "AENV_DOMAIN")]
    domain: Option<String>,
    /// The catalog, the API key, uploads and downloads.
    #[arg(long, env = "AENV_SERVER_STATE_DIR", default_value = "/var/lib/aenv/server")]
    state_dir: PathBuf,
    /// Where uvm-ublk-daemon has its sockets.
    #[arg(long, env = "AENV_RUN_DIR", default_value = "/run/aenv")]
    run_dir: PathBuf,
    /// Each folder in it is an OCI image layout, and becomes the template of that name.
    #[arg(long, env = "AENV_IMAGES_DIR", default_value = "/var/cache/aenv/images")]
    images_dir: PathBuf,
    /// vCPUs of a sandbox or a template that asks for no number.
    #[arg(long, env = "AENV_CPU_COUNT", default_value_t = 1, value_parser = value_parser!(u32).range(1..=32))]
    cpu_count: u32,
    /// Its memory, in MiB.
    #[arg(long, env = "AENV_MEMORY_MB", default_value_t = 1024, value_parser = value_parser!(u32).range(256..=1 << 20))]
    memory_mb: u32,
    /// Its disk, in MiB. Only what is written takes space.
    #[arg(long, env = "AENV_DISK_MB", default_value_t = 10240, value_parser = value_parser!(u32).range(256..=1 << 20))]
    disk_mb: u32,
    /// Further creates and resumes get 429. Paused sandboxes do not count.
    #[arg(long, env = "AENV_MAX_SANDBOXES", default_value_t = 1024, value_parser = value_parser!(u16).range(1..))]
    max_sandboxes: u16,
    /// The shortest retention that a paused sandbox may be given, in seconds. The default is E2B's.
    #[arg(long, env = "AENV_MIN_PAUSED_RETENTION", default_value_t = 3600, value_parser = value_parser!(u32).range(1..))]
    min_paused_retention: u32,
    /// s3://BUCKET/PREFIX, with the usual AWS_* variables, or a folder that nodes share [default: <state-dir>/store]
    #[arg(long, env = "AENV_STORE")]
    store: Option<String>,
    /// A create that has this key in its metadata starts from the image that it names.
    #[arg(long, env = "AENV_IMAGE_METADATA_KEY", default_value = "aenv.image")]
    image_metadata_key: String,
    /// HOST[:PORT] of a registry that speaks plain HTTP. Those on loopback are taken to.
    #[arg(long, env = "AENV_INSECURE_REGISTRIES", value_delimiter = ',')]
    insecure_registry: Vec<String>,
    /// Docker's config.json, for requests that bring no registry credentials.
    #[arg(long, env = "AENV_DOCKER_CONFIG")]
    docker_config: Option<PathBuf>,
    /// How long a step of a build may take, in seconds.
    #[arg(long, env = "AENV_BUILD_STEP_TIMEOUT", default_value_t = 1800, value_parser = value_parser!(u32).range(1..))]
    build_step_timeout: u32,
}

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error("it faces the network, so it does not run as root; start it as the account given to the daemon")]
    Root,
    #[error("cannot listen on {0}: {1}; stop what uses that port, or pass --listen")]
    Listen(SocketAddr, io::Error),
    #[error("cannot use {0}: {1}")]
    State(PathBuf, io::Error),
    #[error(transparent)]
    Node(#[from] aenv_orchestrator::Error),
    #[error(transparent)]
    System(#[from] io::Error),
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).init();
    match run(arguments).await {
        // Sandboxes go on running, and the next server adopts them. Nothing in flight needs waiting for.
        Ok(()) => std::process::exit(0),
        Err(error) => {
            eprintln!("aenv-server: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(arguments: Arguments) -> Result<(), StartError> {
    let Arguments {
        listen,
        domain,
        state_dir,
        run_dir,
        images_dir,
        cpu_count,
        memory_mb,
        disk_mb,
        max_sandboxes,
        min_paused_retention,
        store,
        image_metadata_key,
        insecure_registry,
        docker_config,
        build_step_timeout,
    } = arguments;
    if rustix::process::geteuid().is_root() {
        return Err(StartError::Root);
    }
    // Each open stream takes two descriptors.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).map_err(io::Error::from)?;

    let listener = bind(listen).map_err(|error| StartError::Listen(listen, error))?;
    let address = listener.local_addr()?;
    let key = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&state_dir)
        .and_then(|()| ApiKey::load_or_create(&state_dir))
        .map_err(|error| StartError::State(state_dir.join(key::FILE), error))?;
    let shape = Shape { cpu_count, memory_mib: memory_mb, disk_mib: disk_mb };
    let mut settings = Settings::new(state_dir, run_dir, images_dir, shape, max_sandboxes.into());
    (settings.store, settings.insecure_registries, settings.docker_config) = (store, insecure_registry, docker_config);
    settings.step_limit = Duration::from_secs(build_step_timeout.into());
    let node = Node::open(settings).await?;

    let platform = node.platform();
    tracing::info!("guests run on {} {}, because {}", platform.vmm, platform.vmm_version, platform.vmm_reason);
    if platform.emulated {
        tracing::warn!("the guests' CPU is emulated: that is slow, and no security boundary");
    }
    tracing::info!("listening on http://{address}");
    // Without a domain in our answers, SDKs would send sandbox traffic and tokens to E2B's cloud.
    let domain = domain.unwrap_or_else(|| format!("sbx.localhost:{}", address.port()));
    let proxy = Arc::new(Proxy::new(node.clone(), &domain));
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        never = serve(listener, proxy, api::router(node, key, domain, min_paused_retention, image_metadata_key)) => match never {},
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    // Accepted connections inherit it.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn serve(listener: TcpListener, proxy: Arc<Proxy>, api: axum::Router) -> Infallible {
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (proxy, api) = (proxy.clone(), api.clone());
        let service = hyper::service::service_fn(move |request| {
            let (proxy, mut api) = (proxy.clone(), api.clone());
            async move {
                match proxy.route(&request) {
                    Some(target) => Ok(proxy.forward(target, request).await),
                    None => api.call(request).await,
                }
            }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
        tokio::spawn(http.serve_connection(TokioIo::new(stream), service).with_upgrades());
    }
}
