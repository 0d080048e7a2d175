//! Who may do what, seen from outside.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use aenv_integration_tests::{DAEMON, SERVER, entries};
use aenv_proto::daemon::{DIAL_SOCKET, GRPC_SOCKET, StartVmRequest, VmId};
use aenv_proto::guest::{GUEST_ADDRESS, HOST_ADDRESS};
use anyhow::{Result, ensure};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::thread::{Gid, Uid};

use crate::{idle_node, start};

const NO_CAPABILITIES: &str = "0000000000000000";

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn each_vmm_has_its_own_uid_root_cgroup_and_namespaces() -> Result<()> {
    let node = idle_node().await?;
    let (first, second) = (start(&node).await?.0, start(&node).await?.0);
    let (vmm, sibling) = (node.vmm(&first.id)?, node.vmm(&second.id)?);
    let (daemon, server) = (node.pid(DAEMON)?, node.pid(SERVER)?);

    for process in [vmm, server] {
        assert_ne!(process.status("Uid")?, "0");
        assert_eq!(process.status("CapPrm")?, NO_CAPABILITIES);
        assert_eq!(process.status("NoNewPrivs")?, "1");
    }
    assert_eq!(vmm.status("Groups")?, "");
    for other in [sibling, server, daemon] {
        assert_ne!(vmm.status("Uid")?, other.status("Uid")?);
        assert_ne!(vmm.status("Gid")?, other.status("Gid")?);
        assert_ne!(vmm.status("PPid")?, other.0.to_string());
        assert_ne!(fs::read(vmm.file("cgroup"))?, fs::read(other.file("cgroup"))?);
        for namespace in ["ns/net", "ns/mnt", "ns/pid", "ns/ipc"] {
            assert_ne!(fs::read_link(vmm.file(namespace))?, fs::read_link(other.file(namespace))?, "{namespace}");
        }
    }
    let own =
        ["api.sock", "dev", "disk", "memory", "state", "firecracker", "firecracker.pid", "run", "usr", "lib", "lib64"];
    let root = entries(&vmm.file("root"));
    assert!(root.iter().any(|path| path.ends_with("disk")));
    assert!(root.iter().all(|path| own.iter().any(|name| path.ends_with(name))), "{root:?}");
    // Firecracker has filters only in its official builds.
    if node.api.node().await?.vmm == "qemu" {
        assert_eq!(vmm.status("Seccomp")?, "2");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_vmm_can_open_no_file_of_another_sandbox() -> Result<()> {
    let node = idle_node().await?;
    let (first, second) = (start(&node).await?.0, start(&node).await?.0);
    let (vmm, sibling) = (node.vmm(&first.id)?, node.vmm(&second.id)?);
    let view = |name: &str| -> Result<_> {
        Ok(node.run_dir.join(format!("private/views/{}", fs::metadata(sibling.file(name))?.ino())))
    };
    let mut theirs = vec![sibling.file("root/disk"), sibling.file("mem"), view("root/memory")?];
    theirs.push(node.vms_dir().join(&second.id).join("record-v2.json"));
    theirs.extend(["daemon/tops", "daemon/cache/v2/chunks", "server/catalog.db"].map(|name| node.home.join(name)));
    theirs.extend(match node.ublk_devices() {
        devices if devices.is_empty() => vec![view("root/disk")?],
        devices => devices.iter().map(|it| Path::new("/dev").join(it.file_name().unwrap())).collect(),
    });
    let (uid, root) = (Uid::from_raw(vmm.status("Uid")?.parse()?), fs::File::open(vmm.file("root"))?);
    assert!(theirs.iter().all(|path| path.exists()), "{theirs:?}");
    let as_the_vmm = || -> Result<()> {
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_gid(Gid::from_raw(uid.as_raw()))?;
        rustix::thread::set_thread_uid(uid)?;
        let in_jail = |path: &Path| openat2(&root, path, OFlags::RDONLY, Mode::empty(), ResolveFlags::IN_ROOT);
        in_jail("disk".as_ref())?;
        for path in &theirs {
            ensure!(in_jail(path).is_err(), "{path:?} is in the jail");
            // Even if it got out.
            ensure!(fs::File::open(path).is_err(), "{path:?} is open to its uid");
        }
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(as_the_vmm).join().unwrap())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_guest_reaches_neither_the_host_nor_another_sandbox() -> Result<()> {
    let node = idle_node().await?;
    let service = TcpListener::bind("0.0.0.0:0")?;
    service.set_nonblocking(true)?;
    let port = service.local_addr()?.port();
    let ((sandbox, guest), (_, neighbour)) = (start(&node).await?, start(&node).await?);

    let connect = |address: &str, port: u16| format!("timeout 20 bash -c ': </dev/tcp/{address}/{port}' 2>&1; echo $?");
    let listen = "import os, socket, time; s = socket.create_server(('', 7000)); os.fork() or time.sleep(600)";
    neighbour.run(&format!("python3 -Sc \"{listen}\" >/dev/null 2>&1")).await?;
    assert_eq!(neighbour.run(&connect(&GUEST_ADDRESS.to_string(), 7000)).await?, "0\n");
    for (address, port) in [(HOST_ADDRESS, port), (HOST_ADDRESS, 8000), (HOST_ADDRESS, 7000), (GUEST_ADDRESS, 7000)] {
        let outcome = guest.run(&connect(&address.to_string(), port)).await?;
        assert!(outcome.contains("Connection refused"), "{address}:{port}: {outcome}");
    }
    assert!(service.accept().is_err());

    // Whatever routes root in the guest sets up, its link ends in a namespace from which only the server leads on.
    let devices = fs::read_to_string(node.vmm(&sandbox.id)?.file("net/route"))?;
    let routed: Vec<&str> = devices.lines().skip(1).filter_map(|line| line.split('\t').next()).collect();
    assert_eq!(routed, ["tun0", "tap0", "tap0"]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn the_daemon_refuses_other_users_even_if_its_sockets_are_open() -> Result<()> {
    let node = idle_node().await?;
    for name in [GRPC_SOCKET, DIAL_SOCKET] {
        let path = node.run_dir.join(name);
        assert_eq!(fs::metadata(&path)?.permissions().mode() & 0o777, 0o600);
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        let gets_an_answer = |uid| {
            let ask = || -> Result<bool> {
                rustix::thread::set_thread_uid(Uid::from_raw(uid))?;
                let mut socket = UnixStream::connect(&path)?;
                // An HTTP/2 server speaks first. The other socket answers any request.
                if name == DIAL_SOCKET {
                    let _ = socket.write_all(b"gnone").and_then(|()| socket.shutdown(Shutdown::Write));
                }
                Ok(matches!(socket.read(&mut [0]), Ok(1)))
            };
            std::thread::scope(|scope| scope.spawn(ask).join().unwrap())
        };
        let answers = (gets_an_answer(node.pid(SERVER)?.status("Uid")?.parse()?), gets_an_answer(4242));
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        assert_eq!((answers.0?, answers.1?), (true, false), "{name}");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn the_daemon_takes_no_path_for_an_id() -> Result<()> {
    let node = idle_node().await?;
    let (mut daemon, before) = (node.daemon()?, node.footprint()?);
    let sound =
        StartVmRequest { id: "a".to_owned(), cpu_count: 1, memory_mib: 128, disk_mib: 64, ..Default::default() };
    for request in [
        StartVmRequest { id: "../a".to_owned(), ..sound.clone() },
        StartVmRequest { disk_layers: vec!["../../tops".to_owned()], ..sound.clone() },
        StartVmRequest { cpu_count: 0, ..sound.clone() },
    ] {
        assert_eq!(daemon.start_vm(request).await.unwrap_err().code(), tonic::Code::InvalidArgument);
    }
    assert_eq!(daemon.destroy_vm(VmId { id: "..".to_owned() }).await.unwrap_err().code(), tonic::Code::InvalidArgument);
    node.back_to(&before).await
}
