//! The first bytes of a connection, as far as they name a host: TLS's server name, or HTTP's `Host`.

use std::io;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio_rustls::rustls::server::Acceptor;

use crate::http::{MAX_HEAD_BYTES, MAX_HEADERS};
use crate::policy::host_name;
use crate::wire::Wire;

const TLS_HANDSHAKE: u8 = 0x16;
/// Clients open connections ahead of their requests.
const SILENCE_LIMIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Greeting {
    pub bytes: Vec<u8>,
    pub host: Option<String>,
}

impl Greeting {
    /// If this is cancelled, the greeting has what has come so far, and no name.
    pub async fn read(&mut self, guest: &mut Wire) -> io::Result<()> {
        let reading = async {
            loop {
                self.bytes.reserve(4096);
                if guest.read_buf(&mut self.bytes).await? == 0 {
                    return Ok(None);
                }
                // An endless greeting must not pass as one without a name.
                if self.bytes.len() > MAX_HEAD_BYTES {
                    return Err(io::Error::from(io::ErrorKind::InvalidData));
                }
                if let Some(host) = if self.is_tls() { of_tls(&self.bytes) } else { of_http(&self.bytes) } {
                    return Ok(host);
                }
            }
        };
        self.host = tokio::time::timeout(SILENCE_LIMIT, reading).await??;
        Ok(())
    }

    pub fn is_tls(&self) -> bool {
        self.bytes.first() == Some(&TLS_HANDSHAKE)
    }
}

/// `None` while it is incomplete.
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

/// Of a `Host` header. Servers disagree on which is the host in `a:b@c`.
pub fn host_of(value: &[u8]) -> Option<String> {
    host_name(hyper::http::uri::Authority::try_from(value).ok().filter(|_| !value.contains(&b'@'))?.host())
}
