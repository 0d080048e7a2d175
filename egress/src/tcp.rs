//! A guest's TCP connections. The slot's kernel ends each, at a listener to which its packets are readdressed.
//!
//! A SYN is held until its fate is known, so a guest sees a refusal as one, and not as a connection that then closes.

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
use crate::packet::{self, Ends, Segment};

/// The listener's peers have this address, and a port for each connection.
const STAND_IN: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 5);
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

/// A flow stays after its task has ended, for the data and goodbyes that are still under way, until its port's next turn.
#[derive(Default)]
struct Table {
    flows: HashMap<Ends, Flow>,
    ports: HashMap<u16, Ends>,
    turn: usize,
}

struct Flow {
    first_sequence: u32,
    port: u16,
    /// Until then its SYN is held.
    is_admitted: bool,
    accepted: Option<oneshot::Sender<TcpStream>>,
    /// `None` once it is over.
    task: Option<DropGuard>,
}

impl Table {
    fn remove(&mut self, ends: &Ends) {
        if let Some(flow) = self.flows.remove(ends) {
            self.ports.remove(&flow.port);
        }
    }

    /// There are more ports than connections.
    fn free_port(&mut self) -> u16 {
        loop {
            self.turn = (self.turn + 1) % PORTS.len();
            let port = PORTS.start + self.turn as u16;
            match self.ports.get(&port).copied() {
                Some(ends) if self.flows[&ends].task.is_some() => continue,
                Some(ends) => self.remove(&ends),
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
                Ok((stream, SocketAddr::V4(peer))) if *peer.ip() == STAND_IN => {
                    let waiting = self.table.lock().at(peer.port()).and_then(|flow| flow.accepted.take());
                    drop(waiting.map(|waiting| waiting.send(stream)));
                }
                Ok(_) => {}
                // Descriptors are short.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    fn inward(&self, port: u16) -> Ends {
        Ends { from: SocketAddrV4::new(STAND_IN, port), to: self.listener }
    }

    /// Passes a segment between the guest and the listener. A SYN that opens a connection is returned instead.
    pub fn forward(self: &Arc<Self>, frame: &mut [u8], ends: Ends, segment: Segment) -> Option<NewConnection> {
        let mut table = self.table.lock();
        let onward = if ends.from == self.listener && *ends.to.ip() == STAND_IN {
            table.ports.get(&ends.to.port()).map(|ends| ends.reversed())
        } else if is_from_guest(ends) {
            match table.flows.get(&ends) {
                Some(flow) if segment.opens && (flow.first_sequence != segment.sequence || flow.task.is_none()) => {
                    table.remove(&ends);
                    return self.open(&mut table, frame, ends, segment);
                }
                None if segment.opens => return self.open(&mut table, frame, ends, segment),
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
            None => self.context.tun.send(packet::reset(ends, segment)),
        }
        None
    }

    fn open(self: &Arc<Self>, table: &mut Table, frame: &[u8], ends: Ends, segment: Segment) -> Option<NewConnection> {
        let Ok(permit) = self.permits.clone().try_acquire_owned() else {
            self.context.tun.send(packet::reset(ends, segment));
            let outcome = Err(TrafficError::TooManyConnections(MAX_CONNECTIONS));
            self.context.events.record(Event::Connection { destination: ends.to, host: None, outcome });
            return None;
        };
        let (port, cancelled) = (table.free_port(), self.context.ended.child_token());
        let task = Some(cancelled.clone().drop_guard());
        table
            .flows
            .insert(ends, Flow { first_sequence: segment.sequence, port, is_admitted: false, accepted: None, task });
        table.ports.insert(port, ends);
        let syn = HeldSyn { flows: self.clone(), syn: frame.to_vec(), ends, segment, port };
        Some(NewConnection { syn, cancelled, permit })
    }
}

/// The agent's own address leads to volumes alone.
fn is_from_guest(Ends { from, to }: Ends) -> bool {
    *from.ip() == GUEST_ADDRESS || *from.ip() == AGENT_ADDRESS && to == SocketAddrV4::new(VOLUMES_ADDRESS, VOLUMES_PORT)
}

/// A connection that has its place in the table, and needs a task to run it.
pub struct NewConnection {
    syn: HeldSyn,
    cancelled: CancellationToken,
    permit: OwnedSemaphorePermit,
}

impl NewConnection {
    /// Runs `carry` until it ends, the guest reuses the connection's ports, or the gateway stops.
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
    ends: Ends,
    segment: Segment,
    port: u16,
}

impl Handshake for HeldSyn {
    fn destination(&self) -> SocketAddrV4 {
        self.ends.to
    }

    fn refuse(self, cause: io::ErrorKind) {
        self.flows.context.tun.send(match cause {
            io::ErrorKind::HostUnreachable | io::ErrorKind::TimedOut => {
                packet::unreachable(self.ends, &self.syn, DestUnreachableHeader::Host)
            }
            io::ErrorKind::NetworkUnreachable => {
                packet::unreachable(self.ends, &self.syn, DestUnreachableHeader::Network)
            }
            _ => packet::reset(self.ends, self.segment),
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
        let passes = |from, to| is_from_guest(Ends { from: SocketAddrV4::new(from, 9), to });
        let volumes = SocketAddrV4::new(VOLUMES_ADDRESS, VOLUMES_PORT);
        let outside = SocketAddrV4::new(Ipv4Addr::new(203, 0, 113, 1), VOLUMES_PORT);
        assert!(passes(AGENT_ADDRESS, volumes) && passes(GUEST_ADDRESS, volumes) && passes(GUEST_ADDRESS, outside));
        assert!(!passes(AGENT_ADDRESS, outside) && !passes(STAND_IN, volumes));
    }
}
