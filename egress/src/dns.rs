//! The guests' name server. It asks the resolver for allowed names only, and passes nothing else of a query on.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use aenv_proto::guest::DNS_ADDRESS;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::context::Context;
use crate::events::Event;
use crate::policy::{Policy, host_name};
use crate::resolver::LookupError;

const PORT: u16 = 53;
/// The TTL is short, as a sandbox that has been paused must resolve a name again before the name lets it through.
const TTL_SECONDS: u32 = 5;
/// With the longest name, these still fit the 512 bytes that any client takes.
const MAX_ADDRESSES: usize = 12;
/// One question fits. Compressed names make a longer packet cost thousands of times its size to parse.
pub const MAX_QUERY_BYTES: usize = 512;

const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// The node's limit on concurrent lookups. Each takes one of the runtime's 512 blocking threads.
static LOOKUPS: Semaphore = Semaphore::const_new(192);

/// Returns whether the node answers a query to this address. If the policy names domains, no other name server is
/// reached unless it is explicitly allowed.
pub fn is_ours(policy: &Policy, asked: SocketAddrV4) -> bool {
    asked.port() == PORT && (*asked.ip() == DNS_ADDRESS || policy.has_domains() && !policy.allows_address(*asked.ip()))
}

/// Returns the addresses that the guest may know for a name, and remembers them.
pub async fn resolve(context: &Context, name: &str) -> Result<Vec<Ipv4Addr>, LookupError> {
    let outcome = allowed_addresses(context, name).await;
    outcome.iter().flatten().for_each(|address| context.names.remember(*address, name));
    context.events.record(Event::Lookup { name: name.to_owned(), outcome: outcome.clone() });
    outcome
}

async fn allowed_addresses(context: &Context, name: &str) -> Result<Vec<Ipv4Addr>, LookupError> {
    let (policy, services) = (context.policy(), &context.outside.services);
    let mut found = match services.named(name) {
        Some((shown, real)) if policy.allows(real, Some(name)) => vec![shown],
        None if policy.allows_name(name) => {
            let mut found = look_up(context, name.to_owned()).await?;
            found.retain(|address| services.may_reveal(*address));
            found
        }
        _ => Vec::new(),
    };
    found.truncate(MAX_ADDRESSES);
    if found.is_empty() { Err(LookupError::Denied) } else { Ok(found) }
}

async fn look_up(context: &Context, name: String) -> Result<Vec<Ipv4Addr>, LookupError> {
    let permits = (context.lookups.clone().acquire_owned().await, LOOKUPS.acquire().await);
    let resolver = context.outside.resolver.clone();
    let lookup = move || {
        // The permits last as long as the thread is busy, even if the caller stops waiting.
        let _permits = permits;
        Some(resolver.look_up(&name)?).filter(|found| !found.is_empty()).ok_or(LookupError::NotFound)
    };
    tokio::task::spawn_blocking(lookup).await.unwrap_or(Err(LookupError::Failed))
}

/// Returns the reply to a query, or `None` if the bytes are not a query.
pub async fn answer(context: &Context, query: &[u8]) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let [question] = &query.questions[..] else { return None };
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    let found = match (question.qtype, host_name(&question.qname.to_string())) {
        (QTYPE::TYPE(TYPE::A), Some(name)) => resolve(context, &name).await.map_err(|error| match error {
            LookupError::Denied | LookupError::NotFound => RCODE::NameError,
            LookupError::Failed => RCODE::ServerFailure,
        }),
        (QTYPE::TYPE(TYPE::A | TYPE::PTR), _) => Err(RCODE::NameError),
        // Clients ask for these along with an address, and would treat an error as a failure of the whole lookup.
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
        let query = match tokio::time::timeout(IDLE_LIMIT, reading).await? {
            // This is how a client says that it has no more queries.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            query => query?,
        };
        let reply = answer(context, &query).await.ok_or(io::ErrorKind::InvalidData)?;
        guest.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).await?;
    }
}
