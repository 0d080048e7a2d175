//! An HTTP server that misbehaves as a test tells it to.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::{Client, Credentials, Login, Repository};

#[derive(Clone, Default)]
pub struct Seen {
    pub method: String,
    pub target: String,
    pub body: Vec<u8>,
    /// How many requests came before this one.
    pub number: usize,
    pub connection: usize,
    headers: HashMap<String, String>,
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: String,
    pub body: Vec<u8>,
    /// No `Content-Length`: the body ends with the connection.
    pub unsized_body: bool,
    pub cut_after: Option<usize>,
    /// Instead of closing the connection at the cut, leave it open.
    pub stall: bool,
}

pub struct Mock {
    pub address: String,
    seen: Arc<Mutex<Vec<Seen>>>,
}

pub fn reply(status: u16, body: impl Into<Vec<u8>>) -> Reply {
    Reply { status, body: body.into(), ..Reply::default() }
}

pub fn hasty_client() -> Client {
    let mut client = Client::new(Vec::new()).unwrap();
    client.retry_policy.first_pause = Duration::from_millis(1);
    client
}

impl Reply {
    pub fn header(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

impl Seen {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// What a server that honours `Range` would answer.
    pub fn serve(&self, blob: &[u8]) -> Reply {
        let Some((first, last)) = self.header("range").trim_start_matches("bytes=").split_once('-') else {
            return reply(200, blob);
        };
        let (first, last): (usize, usize) =
            (first.parse().unwrap(), last.parse::<usize>().unwrap().min(blob.len() - 1));
        if first > last {
            return reply(416, "");
        }
        reply(206, &blob[first..=last]).header("content-range", format!("bytes {first}-{last}/{}", blob.len()))
    }
}

async fn read_request(stream: &mut BufReader<TcpStream>) -> Option<Seen> {
    let mut lines = (&mut *stream).lines();
    let first = lines.next_line().await.ok()??;
    let mut words = first.split(' ').map(str::to_owned);
    let mut seen = Seen { method: words.next()?, target: words.next()?, ..Seen::default() };
    while let Some((name, value)) = lines.next_line().await.ok()??.split_once(": ") {
        seen.headers.insert(name.to_ascii_lowercase(), value.to_owned());
    }
    seen.body = vec![0; seen.header("content-length").parse().unwrap_or(0)];
    stream.read_exact(&mut seen.body).await.ok()?;
    Some(seen)
}

impl Mock {
    /// A reply with status 0 is never sent.
    pub async fn start(answer: impl Fn(&Seen) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Self { address: listener.local_addr().unwrap().to_string(), seen: Arc::default() };
        let (log, answer) = (mock.seen.clone(), Arc::new(answer));
        tokio::spawn(async move {
            for connection in 0.. {
                let mut stream = BufReader::new(listener.accept().await.unwrap().0);
                let (log, answer) = (log.clone(), answer.clone());
                tokio::spawn(async move {
                    while let Some(seen) = read_request(&mut stream).await {
                        let seen = Seen { number: log.lock().len(), connection, ..seen };
                        let Reply { status, headers, body, unsized_body, cut_after, stall } = answer(&seen);
                        log.lock().push(seen);
                        let length = format!("content-length: {}", body.len());
                        let framing = if unsized_body { "connection: close" } else { &length };
                        let head = format!("HTTP/1.1 {status} -\r\n{headers}{framing}\r\n\r\n");
                        let sent = [head.as_bytes(), &body[..body.len().min(cut_after.unwrap_or(usize::MAX))]].concat();
                        let failed = status == 0 || stream.write_all(&sent).await.is_err();
                        if stall {
                            std::future::pending::<()>().await;
                        }
                        if failed || unsized_body || cut_after.is_some() {
                            return;
                        }
                    }
                });
            }
        });
        mock
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }

    pub fn repository_of(&self, client: &Client, credentials: Option<Credentials>) -> Repository {
        client.repository(&format!("{}/team/app:v1", self.address).parse().unwrap(), credentials.map(Login::Password))
    }

    pub fn repository(&self) -> Repository {
        self.repository_of(&hasty_client(), None)
    }
}
