//! Starts a Jupyter kernel, and speaks to it over its sockets.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::{TcpStream, UnixStream};
use tokio::process::ChildStdout;
use tokio::sync::mpsc;

use super::jupyter::{self, Content, Message};
use super::kernelspec::Kernelspec;
use super::process::{Launch, Process};
use super::zmtp;
use crate::error::{Context, OsError};
use crate::system::random_id;

const LAUNCHER: &str = include_str!("../../python/launcher.py");
const DISPLAYS: &str = include_str!("../../python/aenv_displays.py");
const READY_LINE: &[u8] = b"aenv kernel ready";
const MAX_START_OUTPUT_BYTES: u64 = 1 << 20;
const DIAL_INTERVAL: Duration = Duration::from_millis(50);

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}
type Writer = tokio::io::WriteHalf<Box<dyn Socket>>;

/// A kernel that is not yet connected.
pub struct Starting {
    /// Shell, iopub, control, stdin and heartbeat.
    ports: [u16; 5],
    key: String,
    /// Where the launcher says that it is ready. Its sockets are files; any other kernel's are TCP ports.
    launcher: Option<ChildStdout>,
    interrupts_by_message: bool,
}

/// Starts the built-in Python kernel. Messages to it are unsigned, because only root can reach its sockets.
pub fn spawn_python(launch: Launch) -> Result<(Process, Starting), OsError> {
    // With the ipc transport, a port number is the suffix of a socket's name.
    let ports = [1, 2, 3, 4, 5];
    let connection = connection("ipc", &launch.folder.path("socket").to_string_lossy(), ports, "");
    launch.folder.write("aenv_displays.py", DISPLAYS)?;
    let files = [launch.folder.write("launcher.py", LAUNCHER)?, launch.folder.write("connection.json", &connection)?];
    let (mut process, stdout, stderr) = launch.spawn(&[&["python3".into()], &files[..]].concat(), Stdio::null())?;
    process.log(stderr);
    Ok((process, Starting { ports, key: String::new(), launcher: Some(stdout), interrupts_by_message: false }))
}

/// Starts an installed kernel. It gets TCP and a key, as not every kernel has the ipc transport or works unsigned.
pub fn spawn_installed(mut launch: Launch, spec: &Kernelspec) -> Result<(Process, Starting), OsError> {
    let (ports, key) = (free_ports().context("find ports for the kernel")?, random_id()?);
    let file = launch.folder.write("connection.json", &connection("tcp", "127.0.0.1", ports, &key))?;
    launch.environment.extend(spec.variables(&launch.environment));
    let (mut process, stdout, stderr) = launch.spawn(&spec.arguments(file.as_ref()), Stdio::null())?;
    process.log(stdout);
    process.log(stderr);
    Ok((process, Starting { ports, key, launcher: None, interrupts_by_message: spec.interrupts_by_message() }))
}

fn free_ports() -> io::Result<[u16; 5]> {
    let (mut ports, mut held) = ([0; 5], Vec::new());
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}

fn connection(transport: &str, ip: &str, [shell, iopub, control, stdin, heartbeat]: [u16; 5], key: &str) -> String {
    let addresses = json!({
        "transport": transport, "ip": ip, "key": key, "signature_scheme": "hmac-sha256", "shell_port": shell,
        "iopub_port": iopub, "control_port": control, "stdin_port": stdin, "hb_port": heartbeat,
    });
    addresses.to_string()
}

impl Starting {
    pub async fn connect(mut self, process: &mut Process, sender: mpsc::Sender<Message>) -> io::Result<Link> {
        if let Some(stdout) = &mut self.launcher {
            let mut lines = BufReader::new(stdout.take(MAX_START_OUTPUT_BYTES)).split(b'\n');
            while lines.next_segment().await?.ok_or(io::ErrorKind::UnexpectedEof)? != READY_LINE {}
        }
        let [shell, iopub, control, ..] = self.ports;
        let mut iopub = self.dial(process, iopub, "SUB").await?;
        zmtp::subscribe_to_all(&mut iopub).await?;
        process.readers.spawn(forward(iopub, sender.clone(), |_| true));

        let (replies, shell) = tokio::io::split(self.dial(process, shell, "DEALER").await?);
        if self.launcher.is_some() {
            // The replies are discarded, because the launcher also publishes the relevant part of each.
            process.readers.spawn(discard(replies));
        } else {
            process.readers.spawn(forward(replies, sender, |content| matches!(content, Content::Outcome(_))));
        }
        let mut link = Link { key: self.key.clone(), shell, control: None };
        if self.interrupts_by_message {
            let (replies, control) = tokio::io::split(self.dial(process, control, "DEALER").await?);
            process.readers.spawn(discard(replies));
            link.control = Some(control);
        }
        Ok(link)
    }

    async fn dial(&self, process: &mut Process, port: u16, socket_type: &str) -> io::Result<Box<dyn Socket>> {
        let mut stream: Box<dyn Socket> = match self.launcher {
            Some(_) => Box::new(UnixStream::connect(process.folder.path(&format!("socket-{port}"))).await?),
            None => loop {
                match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
                    Ok(stream) => break stream.set_nodelay(true).map(|()| Box::new(stream))?,
                    Err(error) if process.has_exited() => return Err(error),
                    Err(_) => tokio::time::sleep(DIAL_INTERVAL).await,
                }
            },
        };
        zmtp::handshake(&mut stream, socket_type).await?;
        Ok(stream)
    }
}

async fn forward(socket: impl AsyncRead + Unpin, sender: mpsc::Sender<Message>, wanted: fn(&Content) -> bool) {
    let mut socket = BufReader::new(socket);
    while let Ok(message) = zmtp::receive(&mut socket).await.map(|received| Message::parse(&received))
        && (!wanted(&message.content) || sender.send(message).await.is_ok())
    {}
}

async fn discard(mut socket: impl AsyncRead + Unpin) {
    let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
}

pub struct Link {
    key: String,
    shell: Writer,
    /// The control socket, for a kernel that takes interrupts there.
    control: Option<Writer>,
}

impl Link {
    pub async fn request(&mut self, kind: &str, id: &str, metadata: &Value, content: &Value) -> io::Result<()> {
        send(&mut self.shell, jupyter::request(&self.key, kind, id, metadata, content)).await
    }

    /// Sends an interrupt request. Returns `false` if the kernel needs a signal instead.
    pub async fn interrupt(&mut self, id: &str) -> bool {
        let Some(control) = &mut self.control else { return false };
        send(control, jupyter::request(&self.key, "interrupt_request", id, &json!({}), &json!({}))).await.is_ok()
    }
}

async fn send(socket: &mut Writer, frames: Vec<Vec<u8>>) -> io::Result<()> {
    zmtp::send(socket, &frames.iter().map(Vec::as_slice).collect::<Vec<_>>()).await
}
