//! A guest's UDP datagrams. Each pair of endpoints gets an upstream socket.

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
use crate::packet::{self, Endpoints};

/// Beyond this many flows, the one that has been idle longest is closed.
const MAX_FLOWS: usize = 256;
const MAX_QUERIES: usize = 512;
const IDLE_LIMIT: Duration = Duration::from_secs(120);

pub struct Flows {
    context: Arc<Context>,
    open: Mutex<HashMap<Endpoints, Flow>>,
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
    pub fn forward(self: &Arc<Self>, frame: &[u8], endpoints: Endpoints, data: &[u8]) {
        let context = &self.context;
        let policy = context.policy();
        if dns::is_ours(&policy, endpoints.to) {
            if data.len() > dns::MAX_QUERY_BYTES {
                return;
            }
            let Ok(permit) = self.queries.clone().try_acquire_owned() else { return };
            let (context, query) = (context.clone(), data.to_vec());
            tasks::spawn_background("DNS query", async move {
                let reply = context.ended.run_until_cancelled(dns::answer(&context, &query)).await.flatten();
                context.tun.send(reply.and_then(|reply| packet::datagram(endpoints.reversed(), &reply)));
                drop(permit);
            });
            return;
        }
        let address = context.route(&policy, endpoints.to, None).ok_or(TrafficError::Denied);
        if let Err(cause) = address.and_then(|address| Ok(self.send(frame, endpoints, address, data)?)) {
            context.events.record(Event::DatagramRefused { destination: endpoints.to, cause });
            self.open.lock().remove(&endpoints);
            context.tun.send(packet::unreachable(endpoints, frame, DestUnreachableHeader::Port));
        }
    }

    fn send(
        self: &Arc<Self>,
        frame: &[u8],
        endpoints: Endpoints,
        address: SocketAddrV4,
        data: &[u8],
    ) -> io::Result<()> {
        let mut flows = self.open.lock();
        if !flows.contains_key(&endpoints) {
            if flows.len() == MAX_FLOWS
                && let Some(oldest) =
                    flows.iter().min_by_key(|(_, flow)| flow.last_sent).map(|(endpoints, _)| *endpoints)
            {
                flows.remove(&oldest);
            }
            let socket = self.context.outside.upstream.connect_udp(address)?;
            socket.set_nonblocking(true)?;
            let socket = Arc::new(UdpSocket::from_std(socket)?);
            let receiver = tasks::spawn_owned(self.clone().receive(endpoints, socket.clone(), frame.to_vec()));
            flows.insert(endpoints, Flow { socket, last_sent: Instant::now(), _receiver: receiver });
        }
        let flow = flows.get_mut(&endpoints).expect("it is there or has just been added");
        flow.last_sent = Instant::now();
        // This bypasses the runtime, which has yet to learn that a new socket is writable.
        match rustix::io::write(&flow.socket, data) {
            Ok(_) | Err(rustix::io::Errno::AGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    async fn receive(self: Arc<Self>, endpoints: Endpoints, socket: Arc<UdpSocket>, first_frame: Vec<u8>) {
        let context = &self.context;
        let receiving = async {
            loop {
                let Ok(ready) =
                    tokio::time::timeout(IDLE_LIMIT, socket.ready(Interest::READABLE | Interest::ERROR)).await
                else {
                    if self.open.lock().get(&endpoints).is_none_or(|flow| flow.last_sent.elapsed() >= IDLE_LIMIT) {
                        return;
                    }
                    continue;
                };
                let mut data = Vec::with_capacity(u16::MAX.into());
                match socket.try_recv_buf(&mut data) {
                    Ok(_) => context.tun.send(packet::datagram(endpoints.reversed(), &data)),
                    Err(error)
                        if error.kind() == io::ErrorKind::WouldBlock && ready.is_ok_and(|ready| !ready.is_error()) => {}
                    Err(_) => {
                        return context.tun.send(packet::unreachable(
                            endpoints,
                            &first_frame,
                            DestUnreachableHeader::Port,
                        ));
                    }
                }
                context.limiter.throttle(data.len()).await;
                tokio::task::consume_budget().await;
            }
        };
        tokio::select! {
            () = receiving => {}
            () = context.revoked(|policy| context.route(policy, endpoints.to, None).is_some()) => {}
            () = context.ended.cancelled() => {}
        }
        self.open.lock().remove(&endpoints);
    }
}
