//! Stands between the server and all that it depends on, and fails one chosen step.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use aenv_integration_tests::{SERVER, TestNode};
use aenv_proto::daemon::{DIAL_SOCKET, GRPC_SOCKET};
use anyhow::Result;
use rusqlite::Connection;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::process::Signal;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::codegen::tokio_stream::wrappers::UnixListenerStream;
use tonic::codegen::{BoxFuture, Service};
use tonic::transport::{Channel, Endpoint, Server};

const REASON: &str = "a test has failed this step";
/// These belong to no operation, and come at any time.
const BACKGROUND: [&str; 8] =
    ["ListBlobs", "DeleteBlobs", "StoreBlobs", "MergeLayers", "ReadBlob", "MarkRemote", "Describe", "MeasureVms"];
const TABLES: [&str; 5] = ["Sandboxes", "Manifests", "Steps", "Names", "Shelf"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// A call does not reach the daemon.
    Refusal,
    /// The daemon does its work, and the server hears of an error.
    LostAnswer,
    Dial,
    Write,
}

/// The fault, and how many of its steps remain until it strikes.
#[derive(Clone, Default)]
struct Fuse(Arc<Mutex<Option<(Fault, u32)>>>);

impl Fuse {
    fn blows(&self, fault: Fault) -> bool {
        let mut fuse = self.0.lock().unwrap();
        let Some((_, left)) = fuse.as_mut().filter(|(armed, left)| *armed == fault && *left != 0) else { return false };
        *left -= 1;
        *left == 0
    }
}

pub struct Faults {
    fuse: Fuse,
    catalog: Connection,
    run_dir: PathBuf,
    _relays: JoinSet<()>,
}

impl Faults {
    pub async fn insert(node: &TestNode) -> Result<Self> {
        node.pid(SERVER)?.end(Signal::TERM).await?;
        let take_over = |name: &str| -> Result<_> {
            let path = node.run_dir.join(name);
            fs::rename(&path, aside(&path))?;
            let listener = UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o666))?;
            Ok((listener, aside(&path)))
        };
        let ((calls, daemon), (dials, dial_socket)) = (take_over(GRPC_SOCKET)?, take_over(DIAL_SOCKET)?);
        let (fuse, mut relays) = (Fuse::default(), JoinSet::new());
        let relay = Relay(Endpoint::from_shared(format!("unix:{}", daemon.display()))?.connect_lazy(), fuse.clone());
        relays.spawn(async move {
            Server::builder().serve_with_incoming(relay, UnixListenerStream::new(calls)).await.unwrap()
        });
        let dial_fuse = fuse.clone();
        relays.spawn(async move {
            while let Ok((server, _)) = dials.accept().await {
                let (fails, daemon) = (dial_fuse.blows(Fault::Dial), dial_socket.clone());
                tokio::task::spawn_blocking(move || relay_dial(server.into_std()?, &daemon, fails));
            }
        });
        let catalog = Connection::open(node.home.join("server/catalog.db"))?;
        // A failed statement takes its own changes back, so the count stays at 1 from then on.
        catalog.execute_batch("CREATE TABLE Fuse (writes_left); INSERT INTO Fuse VALUES (-1)")?;
        for table in TABLES {
            catalog.execute_batch(&format!(
                "CREATE TRIGGER fail_{table} BEFORE INSERT ON {table} BEGIN
                     SELECT RAISE(ABORT, '{REASON}') FROM Fuse WHERE writes_left = 1;
                     UPDATE Fuse SET writes_left = writes_left - 1;
                 END"
            ))?;
        }
        let faults = Self { fuse, catalog, run_dir: node.run_dir.clone(), _relays: relays };
        node.script("start").await.map(|()| faults)
    }

    /// Steps count from 1. A write fails together with all that follow it, as on a full disk.
    pub fn arm(&self, fault: Fault, step: u32) -> Result<()> {
        *self.fuse.0.lock().unwrap() = Some((fault, step));
        if fault == Fault::Write {
            self.catalog.execute("UPDATE Fuse SET writes_left = ?", [step])?;
        }
        Ok(())
    }

    /// Tells whether the operation got as far as that step.
    pub fn disarm(&self) -> Result<bool> {
        let writes_left: i64 = self.catalog.query_row("SELECT * FROM Fuse", [], |row| row.get(0))?;
        self.catalog.execute("UPDATE Fuse SET writes_left = -1", [])?;
        Ok(matches!(self.fuse.0.lock().unwrap().take(), Some((_, 0))) || writes_left == 1)
    }
}

/// The server connects again by itself.
impl Drop for Faults {
    fn drop(&mut self) {
        let triggers = TABLES.map(|table| format!("DROP TRIGGER fail_{table};")).concat();
        self.catalog.execute_batch(&(triggers + "DROP TABLE Fuse")).unwrap();
        for path in [GRPC_SOCKET, DIAL_SOCKET].map(|name| self.run_dir.join(name)) {
            fs::rename(aside(&path), path).unwrap();
        }
    }
}

fn aside(socket: &Path) -> PathBuf {
    socket.with_extension("real")
}

#[derive(Clone)]
struct Relay(Channel, Fuse);

impl Service<Request<Body>> for Relay {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Response<Body>, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self(mut daemon, fuse) = self.clone();
        let is_step = !BACKGROUND.iter().any(|name| request.uri().path().ends_with(name));
        let failure = || Status::internal(REASON).into_http();
        Box::pin(async move {
            if is_step && fuse.blows(Fault::Refusal) {
                return Ok(failure());
            }
            let is_lost = is_step && fuse.blows(Fault::LostAnswer);
            std::future::poll_fn(|context| daemon.poll_ready(context)).await.unwrap();
            Ok(daemon.call(request).await.ok().filter(|_| !is_lost).unwrap_or_else(failure))
        })
    }
}

fn relay_dial(mut server: UnixStream, daemon: &Path, fails: bool) -> Result<()> {
    server.set_nonblocking(false)?;
    let mut request = Vec::new();
    server.read_to_end(&mut request)?;
    if fails {
        return Ok(server.write_all(REASON.as_bytes())?);
    }
    let mut daemon = UnixStream::connect(daemon)?;
    daemon.write_all(&request)?;
    daemon.shutdown(Shutdown::Write)?;
    let (mut text, mut space) = ([0; 512], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut received = RecvAncillaryBuffer::new(&mut space);
    let answer = net::recvmsg(&daemon, &mut [IoSliceMut::new(&mut text)], &mut received, net::RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(descriptors)) = received.drain().next() else {
        return Ok(server.write_all(&text[..answer.bytes])?);
    };
    let (owned, mut space) = (Vec::from_iter(descriptors), [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let borrowed = Vec::from_iter(owned.iter().map(AsFd::as_fd));
    let mut sent = SendAncillaryBuffer::new(&mut space);
    sent.push(SendAncillaryMessage::ScmRights(&borrowed));
    net::sendmsg(&server, &[IoSlice::new(&text[..answer.bytes])], &mut sent, net::SendFlags::NOSIGNAL)?;
    Ok(())
}
