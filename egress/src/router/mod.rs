//! One guest's router, which reads its packets from the slot's tun device and hands each to its protocol.

#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_proto::guest::{GUEST_ADDRESS, OUT_OF_MEMORY_ADDRESS};
use aenv_service::tasks;
use etherparse::icmpv4::DestUnreachableHeader;
use tokio::net::{TcpListener, TcpSocket};

use crate::connection;
use crate::context::{Access, Context};
use crate::events::{DebugLog, EventSink};
use crate::fragments::Fragments;
use crate::outside::Outside;
use crate::packet::{self, Packet};
use crate::tcp;
use crate::tun::Tun;
use crate::udp;

/// The guest's packets wait in the device until the router is run.
pub struct Router {
    tun: Tun,
    listener: TcpListener,
    events: Arc<dyn EventSink>,
}

impl Router {
    /// `tun` is non-blocking and has the slot's default route. `socket` is a new one in that slot.
    pub fn new(tun: OwnedFd, socket: TcpSocket) -> io::Result<Self> {
        Ok(Self { tun: Tun::new(tun)?, listener: tcp::listen(socket)?, events: Arc::new(DebugLog) })
    }

    /// Sends this guest's events to `events` instead of the debug log.
    pub fn with_events(self, events: Arc<dyn EventSink>) -> Self {
        Self { events, ..self }
    }

    /// Runs until the device fails. Dropping the future ends all of the guest's connections.
    pub async fn run(self, outside: Arc<Outside>, access: Access) -> io::Result<()> {
        let context = Context::new(outside, access, self.events, self.tun);
        let _ending = context.ended.clone().drop_guard();
        let dispatcher = Dispatcher {
            tcp: tcp::Flows::new(context.clone(), &self.listener)?,
            udp: udp::Flows::new(context.clone()),
            context,
        };
        tokio::select! {
            outcome = dispatcher.read() => outcome,
            never = dispatcher.tcp.accept(self.listener) => match never {},
        }
    }
}

struct Dispatcher {
    context: Arc<Context>,
    tcp: Arc<tcp::Flows>,
    udp: Arc<udp::Flows>,
}

impl Dispatcher {
    async fn read(&self) -> io::Result<()> {
        let mut fragments = Fragments::default();
        loop {
            let mut ready = self.context.tun.readable().await?;
            // The buffer is freed between bursts, as most guests are silent for most of the time.
            let mut frame = Vec::with_capacity(packet::MAX_BYTES);
            loop {
                frame.clear();
                let spare = rustix::buffer::spare_capacity(&mut frame);
                let Ok(read) = ready.try_io(|tun| Ok(rustix::io::read(tun.get_ref(), spare)?)) else { break };
                let length = read?;
                if fragments.complete(&mut frame) {
                    self.dispatch(&mut frame);
                }
                // TCP passes here in both directions.
                self.context.limiter.throttle(length).await;
                tokio::task::consume_budget().await;
            }
        }
    }

    fn dispatch(&self, frame: &mut [u8]) {
        let context = &self.context;
        match packet::parse(frame) {
            Some(Packet::Tcp(endpoints, segment)) => {
                if let Some(new) = self.tcp.forward(frame, endpoints, segment) {
                    let context = context.clone();
                    tasks::spawn_background("guest connection", new.run(move |syn| connection::carry(context, syn)));
                }
            }
            Some(Packet::Udp(endpoints, data)) if endpoints.to == OUT_OF_MEMORY_ADDRESS => {
                context.access.out_of_memory.add(data)
            }
            Some(Packet::Udp(endpoints, data)) if *endpoints.from.ip() == GUEST_ADDRESS => {
                self.udp.forward(frame, endpoints, data)
            }
            Some(Packet::Other(endpoints)) if *endpoints.from.ip() == GUEST_ADDRESS => {
                context.tun.send(packet::unreachable(endpoints, frame, DestUnreachableHeader::FilterProhibited));
            }
            _ => {}
        }
    }
}
