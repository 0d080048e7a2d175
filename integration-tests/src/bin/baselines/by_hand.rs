//! The baselines: the node's own VMM, started with no daemon or server, on plain files.
//!
//! The clock starts just before the VMM does. Its network is made beforehand, its files are in the page cache, and its
//! guest gets no clock, randomness or identity.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use aenv_cli::api::{Sandbox, http_client, send};
use aenv_cli::bench::{self, SETTLE};
use aenv_cli::process::Envd;
use aenv_integration_tests::{Record, TestNode, run};
use aenv_proto::daemon::jail::{API_SOCKET, DISK, INITRD, KERNEL, MEMORY, STATE, TAP};
use aenv_proto::daemon::{Empty, Host, Vmm};
use aenv_proto::guest::{
    AGENT_ADDRESS, AGENT_MAC, CONTROL_PORT, GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, ImageSettings,
    PREFIX_LENGTH,
};
use anyhow::{Result, ensure};
use overlaybd::{Layer, Stack};
use rustix::fs::{Mode, OFlags};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::{TcpStream, UnixStream};
use tokio::process::Child;

use crate::namespace::Visit;
use crate::qmp::Qmp;
use crate::{HOUR, direct_url};

const FULL_MEMORY: &str = "full-memory";
const FULL_STATE: &str = "full-state";

const JAIL_ID: &str = "floor";
const NOBODY: &str = "65534";

/// How Firecracker is started. QEMU is always started in the same way.
#[derive(Clone, Copy, PartialEq)]
pub enum Floor {
    /// It has no jail, and tracks dirty pages as the node's must.
    Bare,
    Untracked,
    Jailed,
}

pub struct ByHand {
    dir: TempDir,
    /// The VMM's working directory, which has its files.
    root: PathBuf,
    floor: Floor,
    host: Host,
    record: Record,
    firecracker: PathBuf,
    /// The command line that the node gave QEMU for a restore, less its sandbox and its need for a block device.
    qemu: Vec<String>,
    /// What the guest's agent wants. A template's has no identity yet, and takes any.
    token: String,
}

/// A guest that has given its first result.
struct Restored {
    vmm: Child,
    control: Control,
    took: Duration,
}

enum Control {
    Firecracker(reqwest::Client),
    Qemu(Qmp),
}

impl ByHand {
    /// Writes a template's snapshot out as plain files.
    pub async fn copy(node: &TestNode, template: &str) -> Result<Self> {
        let sandbox = node.api.create(template, HOUR).await?;
        let record = node.record(&sandbox.id)?;
        let command_line = fs::read_to_string(node.vmm(&sandbox.id)?.file("cmdline"))?;
        node.api.kill(&sandbox.id).await?;

        let dir = tempfile::tempdir_in(&node.home)?;
        flatten(node, &record.memory_layers, &File::create(dir.path().join(MEMORY))?).await?;
        flatten(node, &record.disk_layers(), &File::create(dir.path().join(DISK))?).await?;
        fs::write(dir.path().join(STATE), node.read_blob(&record.device_state).await?)?;
        for name in [KERNEL, INITRD] {
            std::os::unix::fs::symlink(node.home.join("guest").join(name), dir.path().join(name))?;
        }
        let plain = |word: &str| match word {
            _ if word.starts_with("on,obsolete=") => "off".to_owned(),
            _ => word.replace("host_device,cache.direct=on", "file"),
        };
        let qemu = command_line.split_terminator('\0').map(plain).collect();
        let host = node.daemon()?.describe(Empty {}).await?.into_inner();
        let (root, firecracker) = (dir.path().to_owned(), node.home.join("firecracker/firecracker"));
        Ok(Self { dir, root, floor: Floor::Bare, host, record, firecracker, qemu, token: "none".to_owned() })
    }

    pub fn is_firecracker(&self) -> bool {
        self.host.vmm() == Vmm::Firecracker
    }

    /// Does what [`Self::restore`] does, for another kind of floor.
    pub async fn restore_as(&self, floor: Floor) -> Result<Duration> {
        self.sibling(floor)?.restore().await
    }

    /// The floor: from the VMM's start until the first command's result.
    pub async fn restore(&self) -> Result<Duration> {
        let Restored { mut vmm, took, .. } = self.restored().await?;
        vmm.kill().await?;
        Ok(took)
    }

    /// Restores a snapshot of `origin`, and gives the guest to `work`, which may write to the disk.
    pub async fn with_guest<T>(mut self, origin: &Sandbox, work: impl AsyncFnOnce(&Envd) -> Result<T>) -> Result<T> {
        self.token = origin.token.clone();
        let (_visit, envd) = self.prepare().await?;
        let mut restored = self.restore_for(&envd).await?;
        let outcome = work(&envd).await;
        restored.vmm.kill().await?;
        outcome
    }

    /// The VMM's own full snapshot of a restored guest that has run the short command, to new files on the file system
    /// of the node's store. The clock runs from the request to stop the guest until the VMM reports the snapshot done.
    /// The guest is not started again, and its disk is not copied.
    ///
    /// Firecracker gets `PATCH /vm` and `PUT /snapshot/create`; it writes every page, and syncs its files. QEMU gets
    /// `stop` and `migrate` to an open file, with no cap on bandwidth; it leaves out pages of zeros, and syncs nothing.
    pub async fn full_snapshot(&self) -> Result<Duration> {
        let Restored { mut vmm, control, .. } = self.restored().await?;
        let started;
        match control {
            Control::Firecracker(client) => {
                let create =
                    json!({"snapshot_type": "Full", "snapshot_path": FULL_STATE, "mem_file_path": FULL_MEMORY});
                started = Instant::now();
                send(client.patch("http://localhost/vm").json(&json!({"state": "Paused"}))).await?;
                send(client.put("http://localhost/snapshot/create").json(&create)).await?;
            }
            Control::Qemu(mut qmp) => {
                qmp.give("out", File::create(self.root.join(FULL_STATE))?.as_fd()).await?;
                let events = json!({"capabilities": [{"capability": "events", "state": true}]});
                qmp.call("migrate-set-capabilities", events).await?;
                qmp.call("migrate-set-parameters", json!({"max-bandwidth": 1_u64 << 40})).await?;
                started = Instant::now();
                qmp.call("stop", json!({})).await?;
                qmp.migrate("fd:out").await?;
            }
        }
        let took = started.elapsed();
        vmm.kill().await?;
        for name in [FULL_STATE, FULL_MEMORY] {
            let _ = fs::remove_file(self.root.join(name));
        }
        Ok(took)
    }

    /// So many restores at once, each from a thread, a network and a folder of its own, until all have a result.
    pub fn burst(&self, count: usize, floor: Floor) -> Result<Duration> {
        let (all_ready, all_done) = (Barrier::new(count), Barrier::new(count));
        let one = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let prepared = runtime.map_err(Into::into).and_then(|runtime| {
                let sibling = self.sibling(floor)?;
                Ok::<_, anyhow::Error>((runtime.block_on(sibling.prepare())?, sibling, runtime))
            });
            all_ready.wait();
            let began = Instant::now();
            let outcome = prepared.and_then(|((_visit, envd), sibling, runtime)| {
                Ok((runtime.block_on(sibling.restore_for(&envd))?, Instant::now(), runtime))
            });
            all_done.wait();
            let (mut restored, ended, runtime) = outcome?;
            runtime.block_on(restored.vmm.kill())?;
            Ok((began, ended))
        };
        let spans: Result<Vec<_>> = std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..count).map(|_| scope.spawn(one)));
            threads.into_iter().map(|thread| thread.join().expect("a restore does not panic")).collect()
        });
        let (began, ended) = spans?.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).expect("there is one");
        Ok(ended - began)
    }

    fn sibling(&self, floor: Floor) -> Result<Self> {
        let dir = tempfile::tempdir_in(&self.root)?;
        // The jailer requires this layout.
        let root = dir.path().join("firecracker").join(JAIL_ID).join("root");
        fs::create_dir_all(&root)?;
        for name in [MEMORY, DISK, STATE] {
            fs::hard_link(self.root.join(name), root.join(name))?;
            fs::set_permissions(root.join(name), fs::Permissions::from_mode(0o666))?;
        }
        let (host, record, token) = (self.host.clone(), self.record.clone(), self.token.clone());
        Ok(Self {
            dir,
            root,
            floor,
            host,
            record,
            firecracker: self.firecracker.clone(),
            qemu: self.qemu.clone(),
            token,
        })
    }

    async fn restored(&self) -> Result<Restored> {
        let (_visit, envd) = self.prepare().await?;
        let restored = self.restore_for(&envd).await?;
        // A lost first packet costs a second, which would flatter the node.
        let resent = run(Command::new("nstat").args(["-as", "TcpExtTCPSynRetrans"]))?;
        if resent.contains("SynRetrans") {
            eprintln!("warning: a floor sample of {:.1?} had to send its first packet again", restored.took);
        }
        Ok(restored)
    }

    async fn restore_for(&self, envd: &Envd) -> Result<Restored> {
        let started = Instant::now();
        let (vmm, control);
        if self.is_firecracker() {
            vmm = self.spawn_firecracker(&[])?;
            let client =
                reqwest::Client::builder().tls_certs_only([]).unix_socket(self.root.join(API_SOCKET)).build()?;
            let memory = json!({"backend_type": "File", "backend_path": MEMORY});
            let load = json!({
                "snapshot_path": STATE, "mem_backend": memory, "resume_vm": true,
                "track_dirty_pages": self.floor != Floor::Untracked,
            });
            drop(self.api_socket().await?);
            let answer = client.put("http://localhost/snapshot/load").json(&load).send().await?;
            ensure!(answer.status().is_success(), "Firecracker did not restore the floor: {}", answer.text().await?);
            control = Control::Firecracker(client);
        } else {
            // Left open across the exec, for QEMU to load.
            let state = rustix::fs::open(self.root.join(STATE), OFlags::RDONLY, Mode::empty())?;
            let source = format!("fd:{}", state.as_raw_fd());
            vmm = self.spawn(&self.qemu.iter().map(|word| word.replace("defer", &source)).collect::<Vec<_>>())?;
            control = Control::Qemu(Qmp::start(self.api_socket().await?).await?);
        }
        bench::command(envd).await?;
        Ok(Restored { vmm, control, took: started.elapsed() })
    }

    /// Boots the template's disk, and warms it up as a template build does. The disk then no longer fits the snapshot.
    pub async fn boot(&self, interpreter: bool) -> Result<Duration> {
        let (_visit, envd) = self.prepare().await?;
        let started = Instant::now();
        let mut vmm;
        if self.is_firecracker() {
            let machine = json!({
                "machine-config": {"vcpu_count": self.record.cpu_count, "mem_size_mib": self.record.memory_mib},
                "boot-source": {"kernel_image_path": KERNEL, "initrd_path": INITRD, "boot_args": self.host.boot_args},
                "drives": [{"drive_id": "disk", "path_on_host": DISK, "is_root_device": false}],
                "network-interfaces": [{"iface_id": "net", "host_dev_name": TAP, "guest_mac": GUEST_MAC}],
            });
            fs::write(self.root.join("machine.json"), machine.to_string())?;
            vmm = self.spawn_firecracker(&["--config-file", "machine.json"])?;
        } else {
            let anonymous = format!("memory-backend-ram,id=ram,size={}M", self.record.memory_mib);
            let fresh =
                |word: &String| if word.starts_with("memory-backend-file") { anonymous.clone() } else { word.clone() };
            let mut arguments: Vec<String> =
                self.qemu.iter().take_while(|word| *word != "-incoming").map(fresh).collect();
            arguments
                .extend(["-kernel", KERNEL, "-initrd", INITRD, "-append", &self.host.boot_args].map(str::to_owned));
            vmm = self.spawn(&arguments)?;
            Qmp::start(self.api_socket().await?).await?;
        }
        let attempt =
            || tokio::time::timeout(Duration::from_millis(250), TcpStream::connect((AGENT_ADDRESS, CONTROL_PORT)));
        while !matches!(attempt().await, Ok(Ok(_))) {
            ensure!(started.elapsed().as_secs() < 600, "the guest did not boot");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        // A plain guest is ready as it is. The interpreter's has to start its kernel.
        if interpreter {
            let prepare = ImageSettings { interpreter, ..ImageSettings::default() };
            send(http_client().post(format!("http://{AGENT_ADDRESS}:{CONTROL_PORT}/prepare")).json(&prepare)).await?;
        }
        bench::command(&envd).await?;
        let took = started.elapsed();
        vmm.kill().await?;
        Ok(took)
    }

    async fn prepare(&self) -> Result<(Visit, Envd)> {
        let visit = Visit::new_network()?;
        for command in [
            format!("tuntap add {TAP} mode tap vnet_hdr user {NOBODY}"),
            format!("link set {TAP} address {HOST_MAC} addrgenmode none"),
            format!("link set {TAP} up"),
            format!("address add {HOST_ADDRESS}/{PREFIX_LENGTH} dev {TAP}"),
            format!("neighbour add {GUEST_ADDRESS} lladdr {GUEST_MAC} dev {TAP}"),
            format!("route add {AGENT_ADDRESS} dev {TAP}"),
            format!("neighbour add {AGENT_ADDRESS} lladdr {AGENT_MAC} dev {TAP}"),
        ] {
            run(Command::new("ip").args(command.split(' ')))?;
        }
        let _ = fs::remove_file(self.root.join(API_SOCKET));
        tokio::time::sleep(SETTLE).await;
        let sandbox = Sandbox { id: "none".to_owned(), token: self.token.clone() };
        // With no limit on connecting, as one of a burst may have to wait long for a CPU.
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        Ok((visit, Envd::new(client, direct_url(), sandbox)))
    }

    fn spawn_firecracker(&self, more: &[&str]) -> Result<Child> {
        let program = self.firecracker.to_string_lossy();
        let (jailer, base) = (self.firecracker.with_file_name("jailer"), self.dir.path().to_string_lossy());
        let jailer = jailer.to_string_lossy();
        let start: &[&str] = match self.floor {
            Floor::Jailed => &[
                &jailer,
                "--id",
                JAIL_ID,
                "--exec-file",
                &program,
                "--uid",
                NOBODY,
                "--gid",
                NOBODY,
                "--chroot-base-dir",
                &base,
                "--",
            ],
            Floor::Bare | Floor::Untracked => &[&program],
        };
        let words = [start, &["--api-sock", API_SOCKET, "--level", "Warning"], more].concat();
        self.spawn(&Vec::from_iter(words.into_iter().map(str::to_owned)))
    }

    fn spawn(&self, words: &[String]) -> Result<Child> {
        let mut command = tokio::process::Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&self.root).stdin(Stdio::null()).stdout(Stdio::null());
        Ok(command.kill_on_drop(true).spawn()?)
    }

    /// Polls as often as the daemon does.
    async fn api_socket(&self) -> Result<UnixStream> {
        aenv_integration_tests::eventually(async || Ok(UnixStream::connect(self.root.join(API_SOCKET)).await?)).await
    }
}

async fn flatten(node: &TestNode, layers: &[String], out: &File) -> Result<()> {
    const STEP: u64 = 1 << 20;
    let mut opened = Vec::new();
    for id in layers {
        opened.push(Arc::new(Layer::open(id, Arc::new(node.read_blob(id).await?))?));
    }
    let stack = Stack::new(opened)?;
    out.set_len(stack.size())?;
    let mut buffer = vec![0; STEP as usize];
    for range in stack.data_ranges() {
        for offset in range.clone().step_by(STEP as usize) {
            let part = &mut buffer[..STEP.min(range.end - offset) as usize];
            stack.read_at(part, offset)?;
            out.write_all_at(part, offset)?;
        }
    }
    // Or writing it back would compete with the measurements.
    Ok(out.sync_all()?)
}
