//! A file through the node and the agent, beside a raw TCP copy to and from the same guest.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Instant;

use aenv_cli::bench::Summary;
use aenv_cli::files::Files;
use aenv_cli::process::Launch;
use aenv_integration_tests::{SERVER, TestNode};
use aenv_proto::guest::GUEST_ADDRESS;
use anyhow::{Result, ensure};
use reqwest::Method;
use serde::Serialize;

use crate::HOUR;
use crate::namespace::Visit;

const MIB: usize = 1 << 20;
const PATH: &str = "/home/user/moved";
const BOUNDARY: &str = "3f9c0a7be1d24c58a6f04b92d7e8c135";
const PORT: u16 = 9000;
const ROUNDS: usize = 7;
/// Copies a connection to the file or the file to it, as the first byte says, with one buffer.
const COPIER: &str = r#"
import socket, sys
server, buffer = socket.create_server(("", int(sys.argv[2]))), memoryview(bytearray(1 << 20))
print(flush=True)
while True:
    peer = server.accept()[0]
    mode = peer.recv(1).decode()
    with peer, open(sys.argv[1], mode + "b", buffering=0) as file:
        read, write = (peer.recv_into, file.write) if mode == "w" else (file.readinto, peer.sendall)
        while size := read(buffer):
            write(buffer[:size])
"#;

#[derive(Serialize)]
pub struct Transfers {
    mib: usize,
    /// MiB a second: through the node, and raw.
    upload: [f64; 2],
    /// As multipart/form-data, which is how the SDKs send what is not a stream.
    form: [f64; 2],
    download: [f64; 2],
    /// The server's peak of resident KiB while a file of this many MiB goes in and out.
    server_peaks: Vec<(usize, u64)>,
}

impl Transfers {
    pub fn print(&self) {
        println!("\na file of {} MiB", self.mib);
        for (name, [node, raw]) in [("upload", self.upload), ("as a form", self.form), ("download", self.download)] {
            println!("  {name}: {node:.0} MiB/s, which is {:.0}% of a raw copy's {raw:.0}", node / raw * 100.0);
        }
        for (mib, peak) in &self.server_peaks {
            println!("  the server's peak memory with {mib} MiB: {:.1} MiB", *peak as f64 / 1024.0);
        }
    }
}

struct Routes {
    files: Files,
    slot: File,
}

impl Routes {
    fn dial(&self, mode: &[u8]) -> Result<TcpStream> {
        let _visit = Visit::to(&self.slot)?;
        let mut stream = TcpStream::connect((GUEST_ADDRESS, PORT))?;
        stream.write_all(mode)?;
        Ok(stream)
    }

    async fn upload(&self, is_raw: bool, content: &'static [u8]) -> Result<()> {
        if !is_raw {
            return Ok(self.files.write(PATH, content.into()).await?);
        }
        let mut stream = self.dial(b"w")?;
        stream.write_all(content)?;
        stream.shutdown(Shutdown::Write)?;
        ensure!(stream.read(&mut [0])? == 0, "the copier answered");
        Ok(())
    }

    async fn upload_form(&self, form: &'static [u8]) -> Result<()> {
        let request = self.files.envd.route(Method::POST, "files").query(&[("path", PATH)]);
        let request = request.header("content-type", format!("multipart/form-data; boundary={BOUNDARY}"));
        request.body(form).send().await?.error_for_status()?;
        Ok(())
    }

    async fn download(&self, is_raw: bool, mut expected: &[u8]) -> Result<()> {
        let mut check = |part: &[u8]| {
            ensure!(expected.split_off(..part.len()) == Some(part), "the file came back changed");
            Ok(part.len())
        };
        if is_raw {
            let (mut stream, mut buffer) = (self.dial(b"r")?, vec![0; MIB]);
            while stream.read(&mut buffer).map(|size| check(&buffer[..size]))?? != 0 {}
        } else {
            let mut response = self.files.read(PATH).await?;
            while let Some(part) = response.chunk().await? {
                check(&part)?;
            }
        }
        ensure!(expected.is_empty(), "the file came back short");
        Ok(())
    }
}

pub async fn run(node: &TestNode, mib: usize) -> Result<Transfers> {
    let sandbox = node.api.create("base", HOUR).await?;
    let files = Files { envd: node.api.envd(&sandbox), user: None };
    let mut copier = files.envd.start(Launch::script(&format!("python3 -c '{COPIER}' {PATH} {PORT}"))).await?;
    copier.next().await?;
    let routes = Routes { files, slot: File::open(node.vmm(&sandbox.id)?.file("ns/net"))? };
    let all = vec![0; 8 * mib * MIB].leak();
    File::open("/dev/urandom")?.read_exact(all)?;
    let content = &all[..mib * MIB];

    let head = format!("--{BOUNDARY}\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n");
    let form = [head.as_bytes(), content, format!("\r\n--{BOUNDARY}--\r\n").as_bytes()].concat().leak();

    let (mut uploads, mut forms, mut downloads) = ([vec![], vec![]], vec![], [vec![], vec![]]);
    for round in 0..=ROUNDS {
        routes.files.envd.run(&format!("rm -f {PATH}")).await?;
        let started = Instant::now();
        routes.upload_form(form).await?;
        forms.push(started.elapsed());
        // Each route goes first in half of the rounds.
        for side in [round % 2, 1 - round % 2] {
            routes.files.envd.run(&format!("rm -f {PATH}")).await?;
            let started = Instant::now();
            routes.upload(side == 1, content).await?;
            uploads[side].push(started.elapsed());
            routes.files.envd.run("sync").await?;
            let started = Instant::now();
            routes.download(side == 1, content).await?;
            downloads[side].push(started.elapsed());
        }
    }
    // The first round faulted the guest's memory in.
    let rate = |times: Vec<_>| mib as f64 * 1e3 / Summary::of(times.into_iter().skip(1)).p50_ms;

    let (server, mut server_peaks) = (node.pid(SERVER)?, Vec::new());
    for content in [&all[..content.len() / 8], content, all] {
        fs::write(server.file("clear_refs"), "5")?;
        routes.upload(false, content).await?;
        routes.download(false, content).await?;
        server_peaks.push((content.len() / MIB, server.status("VmHWM")?.parse()?));
    }
    node.api.kill(&sandbox.id).await?;
    let upload = uploads.map(rate);
    Ok(Transfers { mib, upload, form: [rate(forms), upload[1]], download: downloads.map(rate), server_peaks })
}
