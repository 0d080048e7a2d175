//! The server's settings.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use aenv_egress::{AddressRange, Service};
use aenv_oci::Mirror;
use aenv_orchestrator::BuildUser;
use aenv_service::Common;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, Subcommand, value_parser};

#[derive(Parser)]
#[command(version, about)]
pub struct Arguments {
    /// It takes both TLS and plain HTTP.
    #[arg(long, env = "AENV_LISTEN", global = true, default_value = "127.0.0.1:8000")]
    pub listen: SocketAddr,
    /// A certificate chain for *.<domain>, in PEM [default: one from a CA that the node makes]
    #[arg(long, env = "AENV_TLS_CERT", global = true)]
    pub tls_cert: Option<PathBuf>,
    /// Its key.
    #[arg(long, env = "AENV_TLS_KEY", global = true)]
    pub tls_key: Option<PathBuf>,
    /// Refuse plain HTTP, except from loopback.
    #[arg(long, env = "AENV_REQUIRE_TLS", global = true)]
    pub require_tls: bool,
    /// Sandbox ports are served as <port>-<id>.<domain> [default: sbx.localhost:<listening port>]
    #[arg(long, env = "AENV_DOMAIN", global = true)]
    pub domain: Option<String>,
    /// Lets guests reach NAME=ADDRESS[:PORT] or ADDRESS[/PREFIX][:PORT], although it is private or the host's own.
    #[arg(long, env = "AENV_OPEN", value_delimiter = ',')]
    pub open: Vec<Service>,
    /// Closes ADDRESS[/PREFIX] as if it were private, such as the public addresses of your own machines.
    #[arg(long, env = "AENV_CLOSED", value_delimiter = ',')]
    pub closed: Vec<AddressRange>,
    /// The host's addresses that this process cannot see, as in a container. They are closed like its others.
    #[arg(long, env = "AENV_HOST_ADDRESSES", value_delimiter = ',')]
    pub host_addresses: Vec<AddressRange>,
    /// The catalog, the API key, uploads and downloads.
    #[arg(long, env = "AENV_SERVER_STATE_DIR", global = true, default_value = "/var/lib/aenv/server")]
    pub state_dir: PathBuf,
    /// Where uvm-ublk-daemon has its sockets.
    #[arg(long, env = "AENV_RUN_DIR", default_value = "/run/aenv")]
    pub run_dir: PathBuf,
    /// Each folder in it is an OCI image layout, and becomes the template of that name.
    #[arg(long, env = "AENV_IMAGES_DIR", default_value = "/var/cache/aenv/images")]
    pub images_dir: PathBuf,
    /// vCPUs of a sandbox or a template that asks for no number.
    #[arg(long, env = "AENV_CPU_COUNT", default_value_t = 1, value_parser = value_parser!(u32).range(1..=32))]
    pub cpu_count: u32,
    /// Its memory, in MiB.
    #[arg(long, env = "AENV_MEMORY_MB", default_value_t = 1024, value_parser = value_parser!(u32).range(256..=1 << 20))]
    pub memory_mb: u32,
    /// Its disk, in MiB. Only what is written takes space.
    #[arg(long, env = "AENV_DISK_MB", default_value_t = 10240, value_parser = value_parser!(u32).range(256..=1 << 20))]
    pub disk_mb: u32,
    /// The operator's API keys. It is read again while the node runs [default: api-key in the state folder]
    #[arg(long, env = "AENV_KEY_FILE", global = true)]
    pub key_file: Option<PathBuf>,
    /// The teams, with their API keys and quotas. It is read again while the node runs [default: teams.toml in the state folder]
    #[arg(long, env = "AENV_TEAMS_FILE", global = true)]
    pub teams_file: Option<PathBuf>,
    /// Further creates and resumes get 429. Paused sandboxes do not count.
    #[arg(long, env = "AENV_MAX_SANDBOXES", default_value_t = 1024, value_parser = value_parser!(u16).range(1..))]
    pub max_sandboxes: u16,
    /// The memory that the node keeps available on the host, in MiB. Below it guests are stopped, and starts get 429
    /// [default: 500 for each CPU, and at most a tenth of the host's memory]
    #[arg(long, env = "AENV_RESERVE_MB")]
    pub reserve_mb: Option<u32>,
    /// The most VMs that are prepared ahead of starts, by recent demand. 0 makes none
    /// [default: 4 for each CPU, and at least 64]
    #[arg(long, env = "AENV_POOL_SIZE")]
    pub pool_size: Option<u16>,
    /// For so many seconds after a burst of starts, the node keeps VMs ready for another.
    #[arg(long, env = "AENV_POOL_SECONDS", default_value_t = 900, value_parser = clap::value_parser!(u32).range(10..))]
    pub pool_seconds: u32,
    /// After so many seconds without work, a sandbox gives its memory back. With 0, only while the host is short of it.
    #[arg(long, env = "AENV_IDLE_SECONDS", default_value_t = 30)]
    pub idle_seconds: u32,
    /// The most that each disk of a sandbox reads and writes, in MiB a second [default: no limit]
    #[arg(long, env = "AENV_DISK_RATE_MB")]
    pub disk_rate_mb: Option<NonZeroU32>,
    /// The same in requests a second [default: no limit]
    #[arg(long, env = "AENV_DISK_IOPS")]
    pub disk_iops: Option<NonZeroU32>,
    /// The most that a guest moves over the connections that it opens, in MiB a second [default: no limit]
    #[arg(long, env = "AENV_NETWORK_RATE_MB")]
    pub network_rate_mb: Option<NonZeroU32>,
    /// The shortest retention that a paused sandbox may be given, in seconds. The default is E2B's.
    #[arg(long, env = "AENV_MIN_PAUSED_RETENTION", default_value_t = 3600, value_parser = value_parser!(u32).range(1..))]
    pub min_paused_retention: u32,
    /// s3://, gs:// or az:// and BUCKET/PREFIX, with that cloud's usual variables, or a folder that nodes share [default: <state-dir>/store]
    #[arg(long, env = "AENV_STORE")]
    pub store: Option<String>,
    /// A create that has this key in its metadata starts from the image that it names.
    #[arg(long, env = "AENV_IMAGE_METADATA_KEY", global = true, default_value = "aenv.image")]
    pub image_metadata_key: String,
    /// HOST[:PORT] of a registry that speaks plain HTTP. Those on loopback are taken to.
    #[arg(long, env = "AENV_INSECURE_REGISTRIES", value_delimiter = ',')]
    pub insecure_registry: Vec<String>,
    /// HOST[:PORT] of a registry, or of its token service or storage, that teams may use although its address is private.
    #[arg(long, env = "AENV_PRIVATE_REGISTRIES", value_delimiter = ',')]
    pub private_registry: Vec<String>,
    /// REGISTRY=HOST[:PORT][/PREFIX], such as docker.io=mirror.gcr.io. A mirror is asked before its registry.
    #[arg(long, env = "AENV_REGISTRY_MIRRORS", value_delimiter = ',')]
    pub registry_mirror: Vec<Mirror>,
    /// Docker's config.json, for requests that bring no registry credentials.
    #[arg(long, env = "AENV_DOCKER_CONFIG")]
    pub docker_config: Option<PathBuf>,
    /// How long a step of a build may take, in seconds.
    #[arg(long, env = "AENV_BUILD_STEP_TIMEOUT", default_value_t = 1800, value_parser = value_parser!(u32).range(1..))]
    pub build_step_timeout: u32,
    /// Whose rule says who runs a build's steps and owns its copies, where the template does not.
    #[arg(long, env = "AENV_BUILD_USER", default_value = "docker", value_parser = build_user())]
    pub build_user: BuildUser,
    /// The most that one volume may hold, in MiB.
    #[arg(long, env = "AENV_VOLUME_MB", default_value_t = 102_400, value_parser = value_parser!(u32).range(1..))]
    pub volume_mb: u32,
    /// An OpenTelemetry collector that takes OTLP over HTTP, such as http://127.0.0.1:4318 [default: no trace is sent]
    #[arg(long, env = "AENV_OTLP_ENDPOINT", value_parser = http_url)]
    pub otlp_endpoint: Option<String>,
    /// Holds the secret that a cluster's nodes and gateways share. With it, this node is one of those.
    #[arg(long, env = "AENV_CLUSTER_SECRET_FILE", global = true)]
    pub cluster_secret_file: Option<PathBuf>,
    /// Where gateways and other nodes reach this one.
    #[arg(long, env = "AENV_CLUSTER_LISTEN", default_value = "0.0.0.0:8001")]
    pub cluster_listen: SocketAddr,
    /// What operators call it [default: the host's name]
    #[arg(long, env = "AENV_NODE_NAME")]
    pub node_name: Option<String>,
    /// A node that has not reached the store for so long counts as dead. Give all nodes the same.
    #[arg(long, env = "AENV_LEASE_SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(12..=3600))]
    pub lease_seconds: u32,
    /// The memory in which chunks from the store are kept for other nodes, in MiB.
    #[arg(long, env = "AENV_PEER_CACHE_MB", default_value_t = 512)]
    pub peer_cache_mb: u32,
    /// Serve nothing: pause every sandbox to disk, and exit. For when no other server runs.
    #[arg(long)]
    pub drain: bool,
    #[command(flatten)]
    pub common: Common,
    #[command(subcommand)]
    pub mode: Option<Mode>,
}

#[derive(Subcommand)]
pub enum Mode {
    /// Run no sandbox, but serve the same API in front of many nodes.
    Gateway {
        /// HOST:PORT of each node's cluster port [default: the pods that Kubernetes has]
        #[arg(long, env = "AENV_NODES", value_delimiter = ',')]
        nodes: Vec<String>,
        /// The labels of the nodes' pods, in this pod's namespace.
        #[arg(long, env = "AENV_NODE_LABELS", default_value = "app.kubernetes.io/name=aenv-node")]
        node_labels: String,
    },
}

fn build_user() -> impl TypedValueParser<Value = BuildUser> {
    PossibleValuesParser::new(["docker", "e2b"])
        .map(|name| if name == "e2b" { BuildUser::AsE2b } else { BuildUser::AsDocker })
}

fn http_url(text: &str) -> Result<String, &'static str> {
    let is_http = text.parse().is_ok_and(|url: axum::http::Uri| matches!(url.scheme_str(), Some("http" | "https")));
    is_http.then(|| text.trim_end_matches('/').to_owned()).ok_or("expected a URL that begins with http:// or https://")
}

#[test]
fn the_settings_file_has_every_key_with_its_default() {
    assert_eq!(aenv_service::config::sample_mismatches(&<Arguments as clap::CommandFactory>::command()), [""; 0]);
}
