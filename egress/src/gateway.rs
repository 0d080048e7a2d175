//! One guest's way out: reads its packets from the slot's tun device, and hands each to its protocol.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_proto::guest::{GUEST_ADDRESS, OUT_OF_MEMORY_ADDRESS};
use etherparse::icmpv4::DestUnreachableHeader;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::connection::MAX_VOLUME_CONNECTIONS;
use crate::dns::Names;
use crate::fragments::Fragments;
use crate::meter::Meter;
use crate::packet::{self, Packet};
use crate::policy::Policy;
use crate::{Outside, Reports, VolumeServer, tcp, udp};

/// What one guest may reach.
#[derive(Clone)]
pub struct Access {
    /// Whose secrets it gets.
    pub owner: String,
    /// Takes what the guest says of its kills for memory.
    pub out_of_memory: Arc<Reports>,
    pub policy: watch::Receiver<Arc<Policy>>,
    /// If it has any.
    pub volumes: Option<VolumeServer>,
}

/// Holds the guest's packets until it is run.
pub struct Gateway {
    tun: AsyncFd<OwnedFd>,
    listener: TcpListener,
}

/// What the tasks of one gateway share.
pub(crate) struct Context {
    pub outside: Arc<Outside>,
    pub access: Access,
    pub names: Names,
    pub tcp: tcp::Flows,
    pub udp: udp::Flows,
    pub volume_connections: Semaphore,
    pub meter: Meter,
    tun: AsyncFd<OwnedFd>,
    pub ended: CancellationToken,
}

impl Gateway {
    /// `tun` is non-blocking and has the slot's default route. `socket` is a new one in that slot.
    pub fn new(tun: OwnedFd, socket: TcpSocket) -> io::Result<Self> {
        // SAFETY: an owned descriptor stays open and the same for as long as its wrapper lives.
        let tun = unsafe { AsyncFd::register_with_interest(tun, Interest::READABLE) }?;
        Ok(Self { tun, listener: tcp::listen(socket)? })
    }

    /// Until the device fails. Dropping this ends all of the guest's connections.
    pub async fn run(self, outside: Arc<Outside>, access: Access) -> io::Result<()> {
        let (tcp, ended) = (tcp::Flows::new(&self.listener)?, CancellationToken::new());
        let _ending = ended.clone().drop_guard();
        let (names, udp) = Default::default();
        let volume_connections = Semaphore::new(MAX_VOLUME_CONNECTIONS);
        let (meter, tun) = (Meter::new(outside.rate), self.tun);
        let context = Arc::new(Context { outside, access, names, tcp, udp, volume_connections, meter, tun, ended });
        tokio::select! {
            outcome = context.read() => outcome,
            never = context.tcp.accept(self.listener) => match never {},
        }
    }
}

impl Context {
    pub fn policy(&self) -> Arc<Policy> {
        self.access.policy.borrow().clone()
    }

    /// Returns once the policy fails `test`.
    pub async fn revoked(&self, test: impl Fn(&Policy) -> bool) {
        let mut policy = self.access.policy.clone();
        let is_final = policy.wait_for(|policy| !test(policy)).await.is_err();
        if is_final {
            std::future::pending().await
        }
    }

    /// Like any link, it may lose a packet.
    pub fn send(&self, frame: Option<impl AsRef<[u8]>>) {
        if let Some(frame) = frame {
            let _ = rustix::io::write(self.tun.get_ref(), frame.as_ref());
        }
    }

    async fn read(self: &Arc<Self>) -> io::Result<()> {
        let mut fragments = Fragments::default();
        loop {
            let mut ready = self.tun.readable().await?;
            // Not kept, as most guests are silent for most of the time.
            let mut frame = Vec::with_capacity(packet::MAX_BYTES);
            loop {
                frame.clear();
                let spare = rustix::buffer::spare_capacity(&mut frame);
                let Ok(read) = ready.try_io(|tun| Ok(rustix::io::read(tun.get_ref(), spare)?)) else { break };
                let length = read?;
                if fragments.complete(&mut frame) {
                    self.take(&mut frame);
                }
                // TCP passes here in both directions.
                self.meter.spend(length).await;
                tokio::task::consume_budget().await;
            }
        }
    }

    fn take(self: &Arc<Self>, frame: &mut [u8]) {
        match packet::parse(frame) {
            Some(Packet::Tcp(ends, segment)) => tcp::take(self, frame, ends, segment),
            Some(Packet::Udp(ends, data)) if ends.to == OUT_OF_MEMORY_ADDRESS => self.access.out_of_memory.add(data),
            Some(Packet::Udp(ends, data)) if *ends.from.ip() == GUEST_ADDRESS => udp::take(self, frame, ends, data),
            Some(Packet::Other(ends)) if *ends.from.ip() == GUEST_ADDRESS => {
                self.send(packet::unreachable(ends, frame, DestUnreachableHeader::FilterProhibited));
            }
            _ => {}
        }
    }
}
