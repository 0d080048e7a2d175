//! The certificates with which a router poses as the hosts that have rules.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use crate::authority::Authority;

const KEPT_CERTIFICATES: usize = 1024;

pub struct Certificates {
    pub authority: Authority,
    servers: Mutex<HashMap<String, Arc<ServerConfig>>>,
}

impl Certificates {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { authority: Authority::open(path, "aenv egress CA")?, servers: Mutex::default() })
    }

    pub fn acceptor(&self, name: &str) -> io::Result<TlsAcceptor> {
        let mut servers = self.servers.lock();
        if !servers.contains_key(name) {
            if servers.len() == KEPT_CERTIFICATES {
                servers.clear();
            }
            servers.insert(name.to_owned(), self.authority.server(vec![name.to_owned()], &["http/1.1"])?);
        }
        Ok(servers[name].clone().into())
    }
}
