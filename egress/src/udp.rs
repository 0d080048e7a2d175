//! A guest's datagrams. Each pair of ends gets a socket on the host.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_service::tasks;
use etherparse::icmpv4::DestUnreachableHeader;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::context::Context;
use crate::dns;
use crate::events::{Event, TrafficError};
use crate::packet::{self, Ends};

/// Beyond these, the one that has been silent longest goes.
const MAX_FLOWS: usize = 256;
const MAX_QUERIES: usize = 512;
const IDLE_LIMIT: Duration = Duration::from_secs(120);

pub struct Flows {
    context: Arc<Context>,
    open: Mutex<HashMap<Ends, Flow>>,
    queries: Arc<Semaphore>,
}

struct Flow {
    socket: Arc<UdpSocket>,
    last_sent: Instant,
    _receiver: AbortOnDropHandle<()>,
}

impl Flows {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, open: Mutex::default(), queries: Semaphore::new(MAX_QUERIES).into() })
    }

    /// Answers a DNS query, sends a datagram on, or refuses it. `data` is the payload of `frame`.
    pub fn forward(self: &Arc<Self>, frame: &[u8], ends: Ends, data: &[u8]) {
        let context = &self.context;
        let policy = context.policy();
        if dns::is_ours(&policy, ends.to) {
            if data.len() > dns::MAX_QUERY_BYTES {
                return;
            }
            let Ok(permit) = self.queries.clone().try_acquire_owned() else { return };
            let (context, query) = (context.clone(), data.to_vec());
            tasks::spawn_background("DNS query", async move {
                let reply = context.ended.run_until_cancelled(dns::answer(&context, &query)).await.flatten();
                context.tun.send(reply.and_then(|reply| packet::datagram(ends.reversed(), &reply)));
                drop(permit);
            });
            return;
        }
        let address = context.route(&policy, ends.to, None).ok_or(TrafficError::Denied);
        if let Err(cause) = address.and_then(|address| Ok(self.send(frame, ends, address, data)?)) {
            context.events.record(Event::DatagramRefused { destination: ends.to, cause });
            self.open.lock().remove(&ends);
            context.tun.send(packet::unreachable(ends, frame, DestUnreachableHeader::Port));
        }
    }

    fn send(self: &Arc<Self>, frame: &[u8], ends: Ends, address: SocketAddrV4, data: &[u8]) -> io::Result<()> {
        let mut flows = self.open.lock();
        if !flows.contains_key(&ends) {
            if flows.len() == MAX_FLOWS
                && let Some(oldest) = flows.iter().min_by_key(|(_, flow)| flow.last_sent).map(|(ends, _)| *ends)
            {
                flows.remove(&oldest);
            }
            let socket = self.context.outside.upstream.connect_udp(address)?;
            socket.set_nonblocking(true)?;
            let socket = Arc::new(UdpSocket::from_std(socket)?);
            let receiver = tasks::spawn_owned(self.clone().receive(ends, socket.clone(), frame.to_vec()));
            flows.insert(ends, Flow { socket, last_sent: Instant::now(), _receiver: receiver });
        }
        let flow = flows.get_mut(&ends).expect("it is there or has just been added");
        flow.last_sent = Instant::now();
        // Not through the runtime, which has yet to learn that a new socket is writable.
        match rustix::io::write(&flow.socket, data) {
            Ok(_) | Err(rustix::io::Errno::AGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    async fn receive(self: Arc<Self>, ends: Ends, socket: Arc<UdpSocket>, first_frame: Vec<u8>) {
        let context = &self.context;
        let receiving = async {
            loop {
                let Ok(ready) =
                    tokio::time::timeout(IDLE_LIMIT, socket.ready(Interest::READABLE | Interest::ERROR)).await
                else {
                    if self.open.lock().get(&ends).is_none_or(|flow| flow.last_sent.elapsed() >= IDLE_LIMIT) {
                        return;
                    }
                    continue;
                };
                let mut data = Vec::with_capacity(u16::MAX.into());
                match socket.try_recv_buf(&mut data) {
                    Ok(_) => context.tun.send(packet::datagram(ends.reversed(), &data)),
                    Err(error)
                        if error.kind() == io::ErrorKind::WouldBlock && ready.is_ok_and(|ready| !ready.is_error()) => {}
                    Err(_) => {
                        return context.tun.send(packet::unreachable(ends, &first_frame, DestUnreachableHeader::Port));
                    }
                }
                context.meter.spend(data.len()).await;
                tokio::task::consume_budget().await;
            }
        };
        tokio::select! {
            () = receiving => {}
            () = context.revoked(|policy| context.route(policy, ends.to, None).is_some()) => {}
            () = context.ended.cancelled() => {}
        }
        self.open.lock().remove(&ends);
    }
}
