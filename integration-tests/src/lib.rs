//! A test node as root sees it from its host. `machine.sh` and `lab.sh` start one and describe it in the environment.

mod bare;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use aenv_cli::api::Api;
use aenv_cli::credentials::Credentials;
use aenv_proto::daemon::daemon_client::DaemonClient;
use aenv_proto::daemon::{BlobRange, GRPC_SOCKET, MAX_READ_BYTES};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal};
use serde::Deserialize;
use tonic::transport::{Channel, Endpoint};

pub use self::bare::Bare;

pub const DAEMON: &str = "uvm-ublk-daemon";
pub const SERVER: &str = "aenv-server";
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct TestNode {
    pub api: Api,
    pub home: PathBuf,
    pub run_dir: PathBuf,
    script: PathBuf,
}

/// What the daemon records of a running VM. Its layers are as of its last capture.
#[derive(Clone, Deserialize)]
pub struct Record {
    pub cpu_count: u32,
    pub memory_mib: u32,
    disks: Vec<Disk>,
    pub memory_layers: Vec<String>,
    /// The one that it was restored with.
    pub device_state: String,
}

#[derive(Clone, Deserialize)]
struct Disk {
    layers: Vec<String>,
}

impl Record {
    /// Of its root disk.
    pub fn disk_layers(&self) -> Vec<String> {
        self.disks[0].layers.clone()
    }
}

impl TestNode {
    pub fn find() -> Result<Self> {
        let path = |name: &str| {
            let advice = || format!("{name} is not set; run this through integration-tests/machine.sh or lab.sh");
            std::env::var_os(name).map(PathBuf::from).with_context(advice)
        };
        let (script, home, run_dir) = (path("AENV_NODE_SCRIPT")?, path("AENV_HOME")?, path("AENV_RUN_DIR")?);
        let key = fs::read_to_string(home.join("server/api-key"))?;
        Ok(Self { api: Api::new(Credentials::new("http://127.0.0.1:8000", &key)?), home, run_dir, script })
    }

    /// `start`, `stop` or `kill`. The runtime goes on meanwhile, so that clients notice their connections closing.
    pub async fn script(&self, action: &'static str) -> Result<()> {
        let script = self.script.clone();
        tokio::task::spawn_blocking(move || run(Command::new(script).arg(action)).map(drop)).await?
    }

    /// Starts the server again, with one setting changed until its next start.
    pub async fn restart_server_with(&self, variable: &'static str, value: &'static str) -> Result<()> {
        self.pid(SERVER)?.end(Signal::TERM).await?;
        let script = self.script.clone();
        tokio::task::spawn_blocking(move || run(Command::new(script).arg("start").env(variable, value)).map(drop))
            .await?
    }

    /// Runs `steps` with one setting of the server changed, and starts it again without that whatever they do.
    pub async fn with_setting<T>(
        &self,
        variable: &'static str,
        value: &'static str,
        steps: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.restart_server_with(variable, value).await?;
        let outcome = steps.await;
        self.restart(SERVER, Signal::TERM).await.and(outcome)
    }

    pub async fn restart(&self, service: &str, signal: Signal) -> Result<()> {
        self.pid(service)?.end(signal).await?;
        self.script("start").await
    }

    pub fn daemon(&self) -> Result<DaemonClient<Channel>> {
        let socket = format!("unix:{}", self.run_dir.join(GRPC_SOCKET).display());
        Ok(DaemonClient::new(Endpoint::from_shared(socket)?.connect_lazy()))
    }

    /// Of [`DAEMON`] or [`SERVER`].
    pub fn pid(&self, service: &str) -> Result<Process> {
        Ok(Process(fs::read_to_string(self.run_dir.join(format!("{service}.pid")))?.trim().parse()?))
    }

    pub fn cgroup(&self) -> Result<PathBuf> {
        let mark = sha256(self.run_dir.as_os_str().as_encoded_bytes());
        Ok(aenv_host::cgroup_root()?.join(format!("aenv-{}", &mark[..8])))
    }

    /// The id of the VM in which a sandbox runs.
    pub fn vm_id(&self, sandbox: &str) -> Result<String> {
        let catalog = rusqlite::Connection::open(self.home.join("server/catalog.db"))?;
        let query = "SELECT record ->> '$.state.Running.machine' FROM Sandboxes WHERE key = ?";
        catalog.query_row(query, [sandbox], |row| row.get(0)).context("it has no VM")
    }

    /// Takes the id of a sandbox, or of a VM that belongs to none.
    pub fn vmm(&self, sandbox: &str) -> Result<Process> {
        let members = fs::read_to_string(
            self.cgroup()?.join(self.vm_id(sandbox).unwrap_or(sandbox.to_owned())).join("cgroup.procs"),
        )?;
        Ok(Process(members.lines().next().context("the cgroup is empty")?.parse()?))
    }

    pub fn vms_dir(&self) -> PathBuf {
        self.run_dir.join("private/machines")
    }

    pub fn record(&self, sandbox: &str) -> Result<Record> {
        Ok(serde_json::from_slice(&fs::read(self.vms_dir().join(self.vm_id(sandbox)?).join("record-v2.json"))?)?)
    }

    /// Wherever it is.
    pub async fn read_blob(&self, id: &str) -> Result<Vec<u8>> {
        let (mut daemon, mut bytes) = (self.daemon()?.max_decoding_message_size(usize::MAX), Vec::new());
        loop {
            let range = BlobRange { id: id.to_owned(), offset: bytes.len() as u64, length: MAX_READ_BYTES };
            let mut part = daemon.read_blob(range).await?.into_inner();
            bytes.append(&mut part.data);
            if bytes.len() as u64 == part.size {
                return Ok(bytes);
            }
        }
    }

    /// Where a blob is until it has gone to the store.
    pub fn stored(&self, blob: &str) -> PathBuf {
        self.home.join("daemon/store/v1").join(blob)
    }

    /// Where blobs are before they are on disk.
    pub fn staging(&self) -> Result<PathBuf> {
        Ok(self.home.join("daemon/store/staged").join(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim()))
    }

    /// All that sandboxes can hold on the host: folders, cgroups, devices, mounts, and the daemon's handles on them.
    pub fn footprint(&self) -> Result<BTreeSet<String>> {
        let folders = [
            self.vms_dir(),
            self.run_dir.join("private/devices"),
            self.home.join("daemon/tops"),
            self.home.join("daemon/store/v1"),
            self.staging()?,
            self.cgroup()?,
        ];
        let mut paths: Vec<PathBuf> = folders.iter().flat_map(|folder| entries(folder)).collect();
        paths.extend(self.ublk_devices());
        if let Ok(daemon) = self.pid(DAEMON) {
            let handles = entries(&daemon.file("fd")).into_iter().flat_map(fs::read_link);
            let of_a_vm = ["net:", "/tops/", "(deleted)", "/machines/", "pidfd", "/dev/ublk"];
            paths.extend(handles.filter(|path| of_a_vm.iter().any(|part| path.to_string_lossy().contains(part))));
        }
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        // The options are left out, because the jails' tmpfs changes its size.
        let points = mounts.lines().filter_map(|mount| mount.split(' ').nth(1));
        let mounts =
            points.filter(|point| Path::new(point).starts_with(&self.run_dir)).map(|point| format!("mount {point}"));
        Ok(paths.iter().map(|path| path.display().to_string()).chain(mounts).collect())
    }

    /// Only in the lab, where all of them are this node's.
    pub fn ublk_devices(&self) -> Vec<PathBuf> {
        match std::env::var("AENV_DISKS").as_deref() {
            Ok("ublk") => entries(Path::new("/sys/class/ublk-char")),
            _ => Vec::new(),
        }
    }

    /// Waits until the node holds what it held `before`, and no more.
    pub async fn back_to(&self, before: &BTreeSet<String>) -> Result<()> {
        eventually(async || {
            let now = self.footprint()?;
            ensure!(now == *before, "left or lost: {:?}", now.symmetric_difference(before).collect::<Vec<_>>());
            Ok(())
        })
        .await
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes))
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Process(pub i32);

impl Process {
    pub fn file(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    /// The first word of a line in its `status`.
    pub fn status(self, field: &str) -> Result<String> {
        let status = fs::read_to_string(self.file("status"))?;
        let line =
            status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).context("no such field")?;
        Ok(line.split_whitespace().next().unwrap_or_default().to_owned())
    }

    /// A figure in KiB from one of its reports, in MiB.
    pub fn mib(self, report: &str, name: &str) -> Result<f64> {
        mib_in(&self.file(report), name)
    }

    /// The CPU time of all its threads, and so with what it does in the background. It grows in steps of 10 ms.
    pub fn cpu_micros(self) -> Result<f64> {
        let stat = fs::read_to_string(self.file("stat"))?;
        Ok(stat.split(' ').skip(13).take(2).flat_map(str::parse::<f64>).sum::<f64>() * 10_000.0)
    }

    pub fn signal(self, signal: Signal) -> Result<()> {
        Ok(rustix::process::kill_process(Pid::from_raw(self.0).context("not a process id")?, signal)?)
    }

    /// Sends `signal`, and waits until the process has gone.
    pub async fn end(self, signal: Signal) -> Result<()> {
        self.signal(signal)?;
        self.gone().await
    }

    pub async fn gone(self) -> Result<()> {
        eventually(async || {
            let threads = entries(&self.file("task")).len();
            ensure!(threads <= 1 && fs::read_link(self.file("exe")).is_err(), "process {} still runs", self.0);
            Ok(())
        })
        .await
    }
}

pub fn mib_in(report: &Path, name: &str) -> Result<f64> {
    let kib = aenv_host::parse_stat(&fs::read_to_string(report)?, &format!("{name}:"));
    Ok(kib.with_context(|| format!("{} has no {name}", report.display()))? as f64 / 1024.0)
}

/// Empty for a folder that does not exist.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

pub fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    if !output.status.success() {
        bail!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Tries until it works.
pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(_) if started.elapsed() < PATIENCE => tokio::time::sleep(started.elapsed() / 16).await,
            outcome => return outcome,
        }
    }
}
