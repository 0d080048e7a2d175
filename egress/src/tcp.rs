//! A guest's TCP connections. Their packets are readdressed to a listener in the slot, whose kernel terminates them.
//!
//! A SYN is held until the connection is allowed or refused. A guest therefore sees a refusal as one, and not as a
//! connection that opens and then closes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::TUN;
use aenv_proto::guest::{AGENT_ADDRESS, GUEST_ADDRESS, HOST_ADDRESS, VOLUMES_ADDRESS, VOLUMES_PORT};
use etherparse::icmpv4::DestUnreachableHeader;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::context::Context;
use crate::events::{Event, TrafficError};
use crate::packet::{self, Endpoints, Segment};

/// The listener's peers have this address, and a port for each connection.
const NAT_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 5);
const PORTS: Range<u16> = 16_384..32_768;
const MAX_CONNECTIONS: usize = 2048;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

pub fn listen(socket: TcpSocket) -> io::Result<TcpListener> {
    socket.bind_device(Some(TUN.as_bytes()))?;
    socket.set_nodelay(true)?;
    socket.bind((HOST_ADDRESS, 0).into())?;
    socket.listen(MAX_CONNECTIONS as u32)
}

pub struct Flows {
    context: Arc<Context>,
    listener: SocketAddrV4,
    table: Mutex<Table>,
    permits: Arc<Semaphore>,
}

/// A flow stays after its task has ended, until its port is reused, because data and FINs may still be in flight.
#[derive(Default)]
struct Table {
    flows: HashMap<Endpoints, Flow>,
    ports: HashMap<u16, Endpoints>,
    next_port: usize,
}

struct Flow {
    first_sequence: u32,
    port: u16,
    /// The SYN is held until this is set.
    is_admitted: bool,
    accepted: Option<oneshot::Sender<TcpStream>>,
    /// Dropping this cancels the flow's task. It is `None` once the task has ended.
    task: Option<DropGuard>,
}

impl Table {
    fn remove(&mut self, endpoints: &Endpoints) {
        if let Some(flow) = self.flows.remove(endpoints) {
            self.ports.remove(&flow.port);
        }
    }

    /// This always finds a port, as there are more ports than connections.
    fn free_port(&mut self) -> u16 {
        loop {
            self.next_port = (self.next_port + 1) % PORTS.len();
            let port = PORTS.start + self.next_port as u16;
            match self.ports.get(&port).copied() {
                Some(endpoints) if self.flows[&endpoints].task.is_some() => continue,
                Some(endpoints) => self.remove(&endpoints),
                None => {}
            }
            return port;
        }
    }

    fn at(&mut self, port: u16) -> Option<&mut Flow> {
        self.flows.get_mut(self.ports.get(&port)?)
    }
}

impl Flows {
    pub fn new(context: Arc<Context>, listener: &TcpListener) -> io::Result<Arc<Self>> {
        let listener = SocketAddrV4::new(HOST_ADDRESS, listener.local_addr()?.port());
        Ok(Arc::new(Self {
            context,
            listener,
            table: Mutex::default(),
            permits: Semaphore::new(MAX_CONNECTIONS).into(),
        }))
    }

    pub async fn accept(&self, listener: TcpListener) -> Infallible {
        loop {
            match listener.accept().await {
                Ok((stream, SocketAddr::V4(peer))) if *peer.ip() == NAT_ADDRESS => {
                    let waiting = self.table.lock().at(peer.port()).and_then(|flow| flow.accepted.take());
                    drop(waiting.map(|waiting| waiting.send(stream)));
                }
                Ok(_) => {}
                // The process has run out of descriptors.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    fn inward(&self, port: u16) -> Endpoints {
        Endpoints { from: SocketAddrV4::new(NAT_ADDRESS, port), to: self.listener }
    }

    /// Passes a segment between the guest and the listener. A SYN that opens a connection is returned instead.
    pub fn forward(
        self: &Arc<Self>,
        frame: &mut [u8],
        endpoints: Endpoints,
        segment: Segment,
    ) -> Option<NewConnection> {
        let mut table = self.table.lock();
        let onward = if endpoints.from == self.listener && *endpoints.to.ip() == NAT_ADDRESS {
            table.ports.get(&endpoints.to.port()).map(|endpoints| endpoints.reversed())
        } else if is_from_guest(endpoints) {
            match table.flows.get(&endpoints) {
                Some(flow) if segment.opens && (flow.first_sequence != segment.sequence || flow.task.is_none()) => {
                    table.remove(&endpoints);
                    return self.open(&mut table, frame, endpoints, segment);
                }
                None if segment.opens => return self.open(&mut table, frame, endpoints, segment),
                Some(flow) if flow.is_admitted => Some(self.inward(flow.port)),
                Some(_) if segment.opens => return None,
                _ => None,
            }
        } else {
            return None;
        };
        drop(table);
        match onward {
            Some(onward) => {
                packet::readdress(frame, onward);
                self.context.tun.send(Some(frame));
            }
            None => self.context.tun.send(packet::reset(endpoints, segment)),
        }
        None
    }

    fn open(
        self: &Arc<Self>,
        table: &mut Table,
        frame: &[u8],
        endpoints: Endpoints,
        segment: Segment,
    ) -> Option<NewConnection> {
        let Ok(permit) = self.permits.clone().try_acquire_owned() else {
            self.context.tun.send(packet::reset(endpoints, segment));
            let outcome = Err(TrafficError::TooManyConnections(MAX_CONNECTIONS));
            self.context.events.record(Event::Connection { destination: endpoints.to, host: None, outcome });
            return None;
        };
        let (port, cancelled) = (table.free_port(), self.context.ended.child_token());
        let task = Some(cancelled.clone().drop_guard());
        table.flows.insert(
            endpoints,
            Flow { first_sequence: segment.sequence, port, is_admitted: false, accepted: None, task },
        );
        table.ports.insert(port, endpoints);
        let syn = HeldSyn { flows: self.clone(), syn: frame.to_vec(), endpoints, segment, port };
        Some(NewConnection { syn, cancelled, permit })
    }
}

/// The agent's own address leads to volumes alone.
fn is_from_guest(Endpoints { from, to }: Endpoints) -> bool {
    *from.ip() == GUEST_ADDRESS || *from.ip() == AGENT_ADDRESS && to == SocketAddrV4::new(VOLUMES_ADDRESS, VOLUMES_PORT)
}

/// A connection that has its place in the table, and needs a task to run it.
pub struct NewConnection {
    syn: HeldSyn,
    cancelled: CancellationToken,
    permit: OwnedSemaphorePermit,
}

impl NewConnection {
    /// Runs `carry` until it ends, the guest reuses the connection's ports, or the router stops.
    pub async fn run<Carrying: Future<Output = ()>>(self, carry: impl FnOnce(HeldSyn) -> Carrying) {
        let Self { syn, cancelled, permit: _permit } = self;
        let (flows, port) = (syn.flows.clone(), syn.port);
        // The port is released after a panic too, as `free_port` relies on there being a free one.
        let Some(outcome) = cancelled.run_until_cancelled(AssertUnwindSafe(carry(syn)).catch_unwind()).await else {
            return;
        };
        if let Some(flow) = flows.table.lock().at(port) {
            (flow.task, flow.accepted) = (None, None);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }
}

/// A guest's attempt to connect, which has not been answered yet.
pub trait Handshake: Send {
    fn destination(&self) -> SocketAddrV4;

    /// Makes the guest's `connect` fail, with an error as close to `cause` as a packet can say.
    fn refuse(self, cause: io::ErrorKind);

    /// Completes the handshake. Returns `None` if the guest does not finish it.
    fn admit(self) -> impl Future<Output = Option<TcpStream>> + Send;
}

pub struct HeldSyn {
    flows: Arc<Flows>,
    syn: Vec<u8>,
    endpoints: Endpoints,
    segment: Segment,
    port: u16,
}

impl Handshake for HeldSyn {
    fn destination(&self) -> SocketAddrV4 {
        self.endpoints.to
    }

    fn refuse(self, cause: io::ErrorKind) {
        self.flows.context.tun.send(match cause {
            io::ErrorKind::HostUnreachable | io::ErrorKind::TimedOut => {
                packet::unreachable(self.endpoints, &self.syn, DestUnreachableHeader::Host)
            }
            io::ErrorKind::NetworkUnreachable => {
                packet::unreachable(self.endpoints, &self.syn, DestUnreachableHeader::Network)
            }
            _ => packet::reset(self.endpoints, self.segment),
        });
    }

    async fn admit(mut self) -> Option<TcpStream> {
        let (accepted, stream) = oneshot::channel();
        {
            let mut table = self.flows.table.lock();
            let flow = table.at(self.port)?;
            (flow.is_admitted, flow.accepted) = (true, Some(accepted));
        }
        packet::readdress(&mut self.syn, self.flows.inward(self.port));
        self.flows.context.tun.send(Some(&self.syn));
        tokio::time::timeout(HANDSHAKE_LIMIT, stream).await.ok()?.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agents_address_leads_to_volumes_alone() {
        let passes = |from, to| is_from_guest(Endpoints { from: SocketAddrV4::new(from, 9), to });
        let volumes = SocketAddrV4::new(VOLUMES_ADDRESS, VOLUMES_PORT);
        let outside = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 1), VOLUMES_PORT);
        assert!(passes(AGENT_ADDRESS, volumes) && passes(GUEST_ADDRESS, volumes) && passes(GUEST_ADDRESS, outside));
        assert!(!passes(AGENT_ADDRESS, outside) && !passes(NAT_ADDRESS, volumes));
    }
}
