//! The guests' name server. It asks the host's resolver for allowed names only, and passes nothing else of a query on.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::DNS_ADDRESS;
use dns_lookup::{AddrFamily, AddrInfoHints, LookupErrorKind, SockType};
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::gateway::Context;
use crate::policy::{Policy, host_name};

const PORT: u16 = 53;
/// Short, as a sandbox that has been paused must ask again before a name lets it through.
const TTL_SECONDS: u32 = 5;
/// With the longest name, these still fit the 512 bytes that any client takes.
const MAX_ADDRESSES: usize = 12;
/// One question fits. Compressed names make a longer packet cost thousands of times its size to parse.
pub const MAX_QUERY_BYTES: usize = 512;
const REMEMBERED: usize = 4096;
const LOOKUPS_OF_A_GUEST: usize = 8;
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// Each takes a thread, of the 512 that the runtime has for all work that blocks.
static LOOKUPS: Semaphore = Semaphore::const_new(192);

/// The answers that one guest has been given, oldest first.
pub struct Names {
    given: Mutex<VecDeque<(Ipv4Addr, String)>>,
    lookups: Arc<Semaphore>,
}

impl Default for Names {
    fn default() -> Self {
        Self { given: Mutex::default(), lookups: Semaphore::new(LOOKUPS_OF_A_GUEST).into() }
    }
}

impl Names {
    pub fn of(&self, address: Ipv4Addr) -> Vec<String> {
        self.given.lock().iter().filter(|given| given.0 == address).map(|given| given.1.clone()).collect()
    }

    fn remember(&self, address: Ipv4Addr, name: &str) {
        let mut given = self.given.lock();
        given.retain(|given| given.0 != address || given.1 != name);
        if given.len() == REMEMBERED {
            given.pop_front();
        }
        given.push_back((address, name.to_owned()));
    }
}

/// Where names count, no other server is reached unless it is allowed in particular.
pub fn is_ours(policy: &Policy, asked: SocketAddrV4) -> bool {
    asked.port() == PORT && (*asked.ip() == DNS_ADDRESS || policy.has_domains() && !policy.allows_address(*asked.ip()))
}

/// The addresses that the guest may know for a name.
pub async fn resolve(context: &Context, name: &str) -> Result<Vec<Ipv4Addr>, RCODE> {
    let (policy, services) = (context.policy(), &context.outside.services);
    let mut found = match services.named(name) {
        Some((shown, real)) if policy.allows(real, Some(name)) => vec![shown],
        None if policy.allows_name(name) => {
            let mut found = look_up(&context.names, name.to_owned()).await?;
            found.retain(|address| services.may_reveal(*address));
            found
        }
        _ => Vec::new(),
    };
    found.truncate(MAX_ADDRESSES);
    found.iter().for_each(|address| context.names.remember(*address, name));
    if found.is_empty() { Err(RCODE::NameError) } else { Ok(found) }
}

async fn look_up(names: &Names, name: String) -> Result<Vec<Ipv4Addr>, RCODE> {
    let turns = (names.lookups.clone().acquire_owned().await, LOOKUPS.acquire().await);
    let lookup = move || {
        let _turns = turns;
        let hints =
            AddrInfoHints { address: AddrFamily::Inet.into(), socktype: SockType::Stream.into(), ..Default::default() };
        let found = dns_lookup::getaddrinfo(Some(&name), None, Some(hints)).map_err(|error| match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => RCODE::NameError,
            _ => RCODE::ServerFailure,
        })?;
        let only_v4 = |address| if let IpAddr::V4(address) = address { Some(address) } else { None };
        Ok(found.flatten().filter_map(|entry| only_v4(entry.sockaddr.ip())).collect())
    };
    tokio::task::spawn_blocking(lookup).await.unwrap_or(Err(RCODE::ServerFailure))
}

/// `None` for what is no query.
pub async fn answer(context: &Context, query: &[u8]) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let [question] = &query.questions[..] else { return None };
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    let found = match (question.qtype, host_name(&question.qname.to_string())) {
        (QTYPE::TYPE(TYPE::A), Some(name)) => resolve(context, &name).await,
        (QTYPE::TYPE(TYPE::A | TYPE::PTR), _) => Err(RCODE::NameError),
        // Clients ask for these beside an address, and take an error for the whole lookup's.
        (QTYPE::TYPE(TYPE::AAAA | TYPE::HTTPS | TYPE::SVCB), _) => Ok(Vec::new()),
        _ => Err(RCODE::NotImplemented),
    };
    let record = |address: Ipv4Addr| {
        ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, RData::A(address.into()))
    };
    match found {
        Ok(addresses) => reply.answers.extend(addresses.into_iter().map(record)),
        Err(code) => *reply.rcode_mut() = code,
    }
    reply.build_bytes_vec_compressed().ok()
}

pub async fn serve(context: &Context, mut guest: TcpStream) -> io::Result<()> {
    loop {
        let reading = async {
            let length = Some(usize::from(guest.read_u16().await?)).filter(|length| *length <= MAX_QUERY_BYTES);
            let mut query = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
            guest.read_exact(&mut query).await.map(|_| query)
        };
        let query = tokio::time::timeout(IDLE_LIMIT, reading).await??;
        let reply = answer(context, &query).await.ok_or(io::ErrorKind::InvalidData)?;
        guest.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).await?;
    }
}
