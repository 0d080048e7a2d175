//! Reads the first bytes of a connection to find the host that they name, in TLS's server name or HTTP's `Host`.

use std::io;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio_rustls::rustls::server::Acceptor;

use crate::http::{MAX_HEAD_BYTES, MAX_HEADERS};
use crate::policy::host_name;
use crate::socket::Socket;

const TLS_HANDSHAKE: u8 = 0x16;
/// The limit is long, because clients open connections ahead of their requests.
const IDLE_LIMIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Preamble {
    pub bytes: Vec<u8>,
    pub host: Option<String>,
}

impl Preamble {
    /// If this is cancelled, the preamble has the bytes that have come so far, and no name.
    pub async fn read(&mut self, guest: &mut Socket) -> io::Result<()> {
        let reading = async {
            loop {
                self.bytes.reserve(4096);
                if guest.read_buf(&mut self.bytes).await? == 0 {
                    return Ok(None);
                }
                // An endless preamble must not pass as one without a name.
                if self.bytes.len() > MAX_HEAD_BYTES {
                    return Err(io::Error::from(io::ErrorKind::InvalidData));
                }
                if let Some(host) = if self.is_tls() { of_tls(&self.bytes) } else { of_http(&self.bytes) } {
                    return Ok(host);
                }
            }
        };
        self.host = tokio::time::timeout(IDLE_LIMIT, reading).await??;
        Ok(())
    }

    pub fn is_tls(&self) -> bool {
        self.bytes.first() == Some(&TLS_HANDSHAKE)
    }
}

/// Returns the server name in a ClientHello, or the outer `None` while that is incomplete.
fn of_tls(mut bytes: &[u8]) -> Option<Option<String>> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
            Some(Some(accepted)) => return Some(accepted.client_hello().server_name().and_then(host_name)),
            Some(None) => {}
            None => return Some(None),
        }
    }
    None
}

fn of_http(bytes: &[u8]) -> Option<Option<String>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Partial) => None,
        Ok(_) => {
            let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
            Some(host.and_then(|host| host_of(host.value)))
        }
        Err(_) => Some(None),
    }
}

/// Returns the host in a `Host` header. It refuses `a:b@c`, because servers disagree on which part is the host.
pub fn host_of(value: &[u8]) -> Option<String> {
    host_name(hyper::http::uri::Authority::try_from(value).ok().filter(|_| !value.contains(&b'@'))?.host())
}
