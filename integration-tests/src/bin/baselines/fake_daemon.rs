//! A daemon whose VMs are fakes. It takes the real daemon's sockets, and passes the calls about blobs on to that.
//!
//! A fake VM's VMM and agent answer every request with success. All share one thread and one network namespace.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::JoinHandle;

use aenv_integration_tests::{TestNode, run};
use aenv_proto::daemon::daemon_client::DaemonClient;
use aenv_proto::daemon::daemon_server::{Daemon, DaemonServer};
use aenv_proto::daemon::*;
use aenv_proto::guest::{AGENT_ADDRESS, CONTROL_PORT, HOST_ADDRESS, PROTOCOL_HEADER, Protocol};
use anyhow::Result;
use futures_util::stream;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType};
use rustix::process::{Resource, Rlimit};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};

use crate::namespace::Visit;

const SOCKETS: [&str; 2] = [GRPC_SOCKET, DIAL_SOCKET];

pub struct FakeDaemon {
    run_dir: PathBuf,
    stop: CancellationToken,
    thread: JoinHandle<Result<()>>,
}

fn real(run_dir: &Path, socket: &str) -> PathBuf {
    run_dir.join(format!("real-{socket}"))
}

impl FakeDaemon {
    /// The server uses it from its next start on.
    pub fn start(node: &TestNode) -> Result<Self> {
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let (run_dir, stop) = (node.run_dir.clone(), CancellationToken::new());
        SOCKETS.iter().try_for_each(|socket| fs::rename(run_dir.join(socket), real(&run_dir, socket)))?;
        let (folder, stopped) = (run_dir.clone(), stop.clone());
        let thread = std::thread::spawn(move || {
            let _visit = Visit::new_network()?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(stopped.run_until_cancelled(serve(&folder))).unwrap_or(Ok(()))
        });
        Ok(Self { run_dir, stop, thread })
    }

    pub fn stop(self) -> Result<()> {
        self.stop.cancel();
        SOCKETS.iter().try_for_each(|socket| fs::rename(real(&self.run_dir, socket), self.run_dir.join(socket)))?;
        self.thread.join().expect("the fake daemon does not panic")
    }
}

async fn serve(run_dir: &Path) -> Result<()> {
    for command in [
        "link set lo up".to_owned(),
        format!("address add {HOST_ADDRESS}/32 dev lo"),
        format!("address add {AGENT_ADDRESS}/32 dev lo"),
        format!("tuntap add {TUN} mode tun"),
    ] {
        run(Command::new("ip").args(command.split(' ')))?;
    }
    // Each VM's egress binds a port here, and so does each connection to its agent.
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")?;
    let listen = |socket| {
        let listener = UnixListener::bind(run_dir.join(socket))?;
        fs::set_permissions(run_dir.join(socket), Permissions::from_mode(0o666)).map(|()| listener)
    };
    let (calls, dials) = (listen(GRPC_SOCKET)?, listen(DIAL_SOCKET)?);
    let agents = TcpListener::bind((AGENT_ADDRESS, CONTROL_PORT)).await?;
    let channel = Endpoint::from_shared(format!("unix:{}", real(run_dir, GRPC_SOCKET).display()))?.connect_lazy();
    let fakes = Fakes { real: DaemonClient::new(channel), vms: Mutex::default() };
    let calls =
        stream::poll_fn(move |context| calls.poll_accept(context).map(|call| Some(call.map(|(stream, _)| stream))));
    let mut server = Server::builder()
        .max_concurrent_streams(u32::MAX >> 1)
        .http2_max_pending_accept_reset_streams(Some(usize::MAX));
    tokio::spawn(server.add_service(DaemonServer::new(fakes)).serve_with_incoming(calls));
    loop {
        tokio::select! {
            dial = dials.accept() => drop(tokio::spawn(answer_dial(dial?.0))),
            agent = agents.accept() => drop(tokio::spawn(agree_to_all(agent?.0))),
        }
    }
}

async fn agree_to_all(connection: impl AsyncRead + AsyncWrite + Unpin) {
    let agree = hyper::service::service_fn(async |request: hyper::Request<Incoming>| {
        let _ = request.into_body().collect().await;
        let response = hyper::Response::builder().status(204).header(PROTOCOL_HEADER, Protocol::CURRENT.0);
        Ok::<_, Infallible>(response.body(String::new()).expect("the response is constant"))
    });
    let _ = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(connection), agree).await;
}

struct Fakes {
    real: DaemonClient<Channel>,
    /// Each token is cancelled when its VM is destroyed.
    vms: Mutex<HashMap<String, CancellationToken>>,
}

async fn answer_dial(mut caller: UnixStream) -> Result<()> {
    let mut request = Vec::new();
    caller.read_to_end(&mut request).await?;
    let descriptor: OwnedFd = match request[0] {
        DIAL_GUEST => rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::NONBLOCK, None)?,
        // Nothing ever arrives on it, as on the tun device of a silent guest.
        DIAL_EGRESS => UnixDatagram::unbound().and_then(|tun| tun.set_nonblocking(true).map(|()| tun))?.into(),
        _ => {
            let (ours, theirs) = UnixStream::pair()?;
            tokio::spawn(agree_to_all(ours));
            theirs.into_std()?.into()
        }
    };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut attached, descriptors) = (SendAncillaryBuffer::new(&mut space), [descriptor.as_fd()]);
    attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(rustix::net::sendmsg(&caller, &[IoSlice::new(&[0])], &mut attached, SendFlags::NOSIGNAL).map(drop)?)
}

type Answer<T> = Result<Response<T>, Status>;

/// Implements the calls that are listed by passing them on to the real daemon, and the others as they are written.
macro_rules! implement_daemon {
    ($($name:ident($request:ty) -> $response:ty;)* { $($own:tt)* }) => {
        #[tonic::async_trait]
        impl Daemon for Fakes {
            $(async fn $name(&self, request: Request<$request>) -> Answer<$response> {
                self.real.clone().$name(request.into_inner()).await
            })*
            $($own)*
        }
    };
}

implement_daemon! {
    prepare_vm(StartVmRequest) -> Empty;
    patch_memory(VmId) -> Empty;
    take_slot(VmId) -> Empty;
    list_vms(Empty) -> VmList;
    prepare_capture(VmId) -> PreparedCapture;
    measure_capture_space(Empty) -> Size;
    discard_saved_pages(VmId) -> Empty;
    capture(CaptureRequest) -> Captured;
    collect_state(VmId) -> Blob;
    store_blobs(Blobs) -> Empty;
    evict_blobs(Blobs) -> Empty;
    merge_layers(Blobs) -> Blob;
    list_blobs(Empty) -> Inventory;
    delete_blobs(Blobs) -> Empty;
    mark_remote(SizedBlobs) -> Empty;
    read_blob(BlobRange) -> BlobData;
    measure_stack(Blobs) -> Size;
    get_trace(VmId) -> Chunks;
    {
        async fn describe(&self, _: Request<Empty>) -> Answer<Host> {
            Ok(self.real.clone().describe(Empty {}).await?.map(|host| Host { vmm: Vmm::Firecracker.into(), ..host }))
        }

        async fn start_vm(&self, request: Request<StartVmRequest>) -> Answer<Started> {
            self.vms.lock().insert(request.into_inner().id, CancellationToken::new());
            Ok(Response::new(Started::default()))
        }

        async fn wait_vm(&self, request: Request<VmId>) -> Answer<Console> {
            let destroyed = self.vms.lock().get(&request.get_ref().id).cloned();
            destroyed.ok_or_else(|| Status::not_found("there is no such VM"))?.cancelled().await;
            Ok(Response::new(Console::default()))
        }

        async fn destroy_vm(&self, request: Request<VmId>) -> Answer<Console> {
            self.vms.lock().remove(&request.get_ref().id).inspect(|destroyed| destroyed.cancel());
            Ok(Response::new(Console::default()))
        }

        async fn measure_vms(&self, _: Request<Empty>) -> Answer<Loads> {
            Ok(Response::new(Loads { vms: self.vms.lock().keys().map(|id| (id.clone(), Load::default())).collect() }))
        }
    }
}
