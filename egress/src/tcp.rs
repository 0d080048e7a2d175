//! A guest's TCP connections. The slot's kernel ends each, at a listener to which its packets are readdressed.
//!
//! A SYN is held until its fate is known, so a guest sees a refusal as one, and not as a connection that then closes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::TUN;
use aenv_proto::guest::{AGENT_ADDRESS, GUEST_ADDRESS, HOST_ADDRESS, VOLUMES_ADDRESS, VOLUMES_PORT};
use etherparse::icmpv4::DestUnreachableHeader;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::DropGuard;

use crate::connection;
use crate::gateway::Context;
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
    listener: SocketAddrV4,
    table: Mutex<Table>,
    room: Arc<Semaphore>,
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
    pub fn new(listener: &TcpListener) -> io::Result<Self> {
        let listener = SocketAddrV4::new(HOST_ADDRESS, listener.local_addr()?.port());
        Ok(Self { listener, table: Mutex::default(), room: Semaphore::new(MAX_CONNECTIONS).into() })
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
}

pub fn take(context: &Arc<Context>, frame: &mut [u8], ends: Ends, segment: Segment) {
    let flows = &context.tcp;
    let mut table = flows.table.lock();
    let onward = if ends.from == flows.listener && *ends.to.ip() == STAND_IN {
        table.ports.get(&ends.to.port()).map(|ends| ends.reversed())
    } else if is_from_guest(ends) {
        match table.flows.get(&ends) {
            Some(flow) if segment.opens && (flow.first_sequence != segment.sequence || flow.task.is_none()) => {
                table.remove(&ends);
                return open(context, &mut table, frame, ends, segment);
            }
            None if segment.opens => return open(context, &mut table, frame, ends, segment),
            Some(flow) if flow.is_admitted => Some(flows.inward(flow.port)),
            Some(_) if segment.opens => return,
            _ => None,
        }
    } else {
        return;
    };
    drop(table);
    match onward {
        Some(onward) => {
            packet::readdress(frame, onward);
            context.send(Some(frame));
        }
        None => context.send(packet::reset(ends, segment)),
    }
}

/// The agent's own address leads to volumes alone.
fn is_from_guest(Ends { from, to }: Ends) -> bool {
    *from.ip() == GUEST_ADDRESS || *from.ip() == AGENT_ADDRESS && to == SocketAddrV4::new(VOLUMES_ADDRESS, VOLUMES_PORT)
}

fn open(context: &Arc<Context>, table: &mut Table, frame: &[u8], ends: Ends, segment: Segment) {
    let Ok(room) = context.tcp.room.clone().try_acquire_owned() else {
        return context.send(packet::reset(ends, segment));
    };
    let (port, over) = (table.free_port(), context.ended.child_token());
    let task = Some(over.clone().drop_guard());
    table.flows.insert(ends, Flow { first_sequence: segment.sequence, port, is_admitted: false, accepted: None, task });
    table.ports.insert(port, ends);
    let knock = Knock { context: context.clone(), syn: frame.to_vec(), ends, segment, port };
    let context = context.clone();
    tokio::spawn(async move {
        if over.run_until_cancelled(connection::carry(&context, knock)).await.is_some()
            && let Some(flow) = context.tcp.table.lock().at(port)
        {
            (flow.task, flow.accepted) = (None, None);
        }
        drop(room);
    });
}

/// A SYN that is being held.
pub struct Knock {
    context: Arc<Context>,
    syn: Vec<u8>,
    ends: Ends,
    segment: Segment,
    port: u16,
}

impl Knock {
    pub fn destination(&self) -> SocketAddrV4 {
        self.ends.to
    }

    pub fn refuse(self, cause: io::ErrorKind) {
        self.context.send(match cause {
            io::ErrorKind::HostUnreachable | io::ErrorKind::TimedOut => {
                packet::unreachable(self.ends, &self.syn, DestUnreachableHeader::Host)
            }
            io::ErrorKind::NetworkUnreachable => {
                packet::unreachable(self.ends, &self.syn, DestUnreachableHeader::Network)
            }
            _ => packet::reset(self.ends, self.segment),
        });
    }

    pub async fn admit(mut self) -> Option<TcpStream> {
        let (accepted, stream) = oneshot::channel();
        {
            let mut table = self.context.tcp.table.lock();
            let flow = table.at(self.port)?;
            (flow.is_admitted, flow.accepted) = (true, Some(accepted));
        }
        packet::readdress(&mut self.syn, self.context.tcp.inward(self.port));
        self.context.send(Some(&self.syn));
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
