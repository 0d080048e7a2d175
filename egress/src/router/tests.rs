//! These tests replace the resolver and the upstream, so every socket leads to a server of the test's own.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddrV4};

use aenv_proto::guest::DNS_ADDRESS;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket, UnixDatagram};
use tokio::sync::{mpsc, oneshot, watch};

use super::*;
use crate::events::{Event, TrafficError};
use crate::outside::Provider;
use crate::packet::Endpoints;
use crate::policy::{Headers, Policy};
use crate::resolver::{LookupError, Resolver};
use crate::services::Services;
use crate::tcp::Handshake;
use crate::upstream::Upstream;

/// The address of `a.test`, from a range for documentation.
const SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
/// The fake upstream refuses connections to this port.
const REFUSING_PORT: u16 = 81;

/// Stands in for all that surrounds a router, and notes what it is asked for.
struct Fake {
    tcp: TcpListener,
    udp: UdpSocket,
    asked: Mutex<Vec<String>>,
    events: mpsc::UnboundedSender<Event>,
}

impl Resolver for Fake {
    fn look_up(&self, name: &str) -> Result<Vec<Ipv4Addr>, LookupError> {
        self.asked.lock().push(name.to_owned());
        match name {
            "a.test" => Ok(vec![Ipv4Addr::LOCALHOST, SERVER]),
            "broken.test" => Err(LookupError::Failed),
            _ => Err(LookupError::NotFound),
        }
    }
}

impl Upstream for Fake {
    fn connect_tcp(&self, address: SocketAddrV4) -> BoxFuture<'_, io::Result<TcpStream>> {
        self.asked.lock().push(address.to_string());
        Box::pin(async move {
            match address.port() {
                REFUSING_PORT => Err(ErrorKind::ConnectionRefused.into()),
                _ => TcpStream::connect(self.tcp.local_addr()?).await,
            }
        })
    }

    fn connect_udp(&self, address: SocketAddrV4) -> io::Result<std::net::UdpSocket> {
        self.asked.lock().push(address.to_string());
        let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
        socket.connect(self.udp.local_addr()?).map(|()| socket)
    }
}

impl EventSink for Fake {
    fn record(&self, event: Event) {
        let _ = self.events.send(event);
    }
}

struct NoSecrets;

impl Provider for NoSecrets {
    fn fill(&self, _: &str, template: &str) -> Result<String, String> {
        Ok(template.to_owned())
    }
}

/// A loopback connection stands in for the one that the slot's kernel would complete.
struct FakeHandshake(SocketAddrV4, oneshot::Sender<Result<TcpStream, ErrorKind>>);

impl Handshake for FakeHandshake {
    fn destination(&self) -> SocketAddrV4 {
        self.0
    }

    fn refuse(self, cause: ErrorKind) {
        self.1.send(Err(cause)).unwrap();
    }

    async fn admit(self) -> Option<TcpStream> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        self.1.send(Ok(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap())).unwrap();
        Some(listener.accept().await.unwrap().0)
    }
}

/// A running router, whose tun device is one end of a socket pair.
struct Fixture {
    fake: Arc<Fake>,
    events: mpsc::UnboundedReceiver<Event>,
    policy: watch::Sender<Arc<Policy>>,
    link: UnixDatagram,
    /// A second context with the same surroundings, for connections that skip the packets.
    context: Arc<Context>,
}

fn tun() -> (Tun, UnixDatagram) {
    let (device, link) = UnixDatagram::pair().unwrap();
    (Tun::new(device.into_std().unwrap().into()).unwrap(), link)
}

fn only(allowed: &str) -> Policy {
    Policy { allow: vec![allowed.to_owned().try_into().unwrap()], ..Policy::offline() }
}

fn from_guest(address: Ipv4Addr, port: u16) -> Endpoints {
    Endpoints { from: SocketAddrV4::new(GUEST_ADDRESS, 4000), to: SocketAddrV4::new(address, port) }
}

impl Fixture {
    async fn new(policy: Policy) -> Self {
        let (dir, (sink, events)) = (tempfile::tempdir().unwrap(), mpsc::unbounded_channel());
        let (tcp, udp) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), UdpSocket::bind("127.0.0.1:0").await.unwrap());
        let fake = Arc::new(Fake { tcp, udp, asked: Mutex::default(), events: sink });
        let outside = Outside::open(Services::default(), &dir.path().join("ca"), NoSecrets).unwrap();
        let outside = Arc::new(outside.with_resolver(fake.clone()).with_upstream(fake.clone()));
        let policy = watch::Sender::new(Arc::new(policy));
        let access =
            Access { owner: String::new(), out_of_memory: Arc::default(), policy: policy.subscribe(), volumes: None };
        let context = Context::new(outside.clone(), access.clone(), fake.clone(), tun().0);
        let ((tun, link), listener) = (tun(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        tokio::spawn(
            Router { tun, listener, events: Arc::new(DebugLog) }.with_events(fake.clone()).run(outside, access),
        );
        Self { fake, events, policy, link, context }
    }

    async fn send(&self, endpoints: Endpoints, data: &[u8]) {
        self.link.send(&packet::datagram(endpoints, data).unwrap()).await.unwrap();
    }

    async fn receive(&self) -> Vec<u8> {
        let mut frame = Vec::with_capacity(packet::MAX_BYTES);
        self.link.recv_buf(&mut frame).await.unwrap();
        frame
    }

    async fn query(&self, name: &str) -> (RCODE, Vec<Ipv4Addr>) {
        let mut query = simple_dns::Packet::new_query(1);
        query.questions.push(Question::new(Name::new(name).unwrap(), TYPE::A.into(), CLASS::IN.into(), false));
        self.send(from_guest(DNS_ADDRESS, 53), &query.build_bytes_vec().unwrap()).await;
        let frame = self.receive().await;
        let Some(Packet::Udp(_, reply)) = packet::parse(&frame) else { panic!("the answer is not a datagram") };
        let reply = simple_dns::Packet::parse(reply).unwrap();
        let addresses = reply.answers.iter().map(|answer| match &answer.rdata {
            RData::A(record) => record.address.into(),
            other => panic!("{other:?} is not an address"),
        });
        (reply.rcode(), addresses.collect())
    }

    async fn connect(&self, port: u16) -> Result<TcpStream, ErrorKind> {
        let (answer, outcome) = oneshot::channel();
        tokio::spawn(connection::carry(self.context.clone(), FakeHandshake(SocketAddrV4::new(SERVER, port), answer)));
        outcome.await.unwrap()
    }

    /// Waits for the end of a connection, and returns the host that it named and its outcome.
    async fn ended(&mut self) -> (Option<String>, Result<(), TrafficError>) {
        loop {
            if let Event::Connection { host, outcome, .. } = self.events.recv().await.unwrap() {
                return (host, outcome);
            }
        }
    }
}

async fn expect(socket: &mut TcpStream, text: &str) {
    let mut received = vec![0; text.len()];
    socket.read_exact(&mut received).await.unwrap();
    assert_eq!(String::from_utf8(received).unwrap(), text);
}

#[tokio::test]
async fn only_allowed_names_reach_the_resolver_and_only_open_addresses_the_guest() {
    let mut fixture = Fixture::new(only("*.test")).await;
    for (asked, code, expected) in [
        ("a.test", RCODE::NoError, Ok(vec![SERVER])),
        ("a.invalid", RCODE::NameError, Err(LookupError::Denied)),
        ("missing.test", RCODE::NameError, Err(LookupError::NotFound)),
        ("broken.test", RCODE::ServerFailure, Err(LookupError::Failed)),
    ] {
        assert_eq!(fixture.query(asked).await, (code, expected.clone().unwrap_or_default()));
        let event = fixture.events.recv().await.unwrap();
        assert!(
            matches!(&event, Event::Lookup { name, outcome } if name == asked && *outcome == expected),
            "{event:?}"
        );
    }
    assert_eq!(*fixture.fake.asked.lock(), ["a.test", "missing.test", "broken.test"]);
}

#[tokio::test]
async fn a_datagram_goes_through_the_upstream_until_the_policy_denies_it() {
    let (mut fixture, endpoints) = (Fixture::new(Policy::default()).await, from_guest(SERVER, 7));
    fixture.send(endpoints, b"ping").await;
    let mut data = Vec::with_capacity(8);
    let (_, sender) = fixture.fake.udp.recv_buf_from(&mut data).await.unwrap();
    assert_eq!(data, b"ping");
    fixture.fake.udp.send_to(b"pong", sender).await.unwrap();
    assert!(
        matches!(packet::parse(&fixture.receive().await), Some(Packet::Udp(back, b"pong")) if back == endpoints.reversed())
    );

    fixture.policy.send_replace(Policy::offline().into());
    fixture.send(endpoints, b"ping").await;
    let event = fixture.events.recv().await.unwrap();
    assert!(matches!(event, Event::DatagramRefused { cause: TrafficError::Denied, .. }), "{event:?}");
    assert_eq!(*fixture.fake.asked.lock(), ["203.0.113.1:7"]);
}

#[tokio::test]
async fn a_syn_that_fails_upstream_is_reset_and_its_error_is_reported() {
    let (mut fixture, endpoints) = (Fixture::new(Policy::default()).await, from_guest(SERVER, REFUSING_PORT));
    let mut syn = vec![0; packet::PREFIX_BYTES];
    let header = etherparse::PacketBuilder::ipv4(GUEST_ADDRESS.octets(), SERVER.octets(), 64);
    header.tcp(endpoints.from.port(), REFUSING_PORT, 1, 1024).syn().write(&mut syn, &[]).unwrap();
    fixture.link.send(&syn).await.unwrap();

    assert!(matches!(packet::parse(&fixture.receive().await), Some(Packet::Tcp(_, segment)) if segment.resets));
    let (_, outcome) = fixture.ended().await;
    assert!(matches!(outcome, Err(TrafficError::Io(error)) if error.kind() == ErrorKind::ConnectionRefused));
}

#[tokio::test]
async fn an_orderly_end_a_revocation_and_a_denial_are_told_apart() {
    let mut fixture = Fixture::new(Policy::default()).await;
    let mut guest = fixture.connect(22).await.unwrap();
    let (mut server, _) = fixture.fake.tcp.accept().await.unwrap();
    guest.write_all(b"hello").await.unwrap();
    expect(&mut server, "hello").await;
    guest.shutdown().await.unwrap();
    server.shutdown().await.unwrap();
    assert!(matches!(fixture.ended().await, (None, Ok(()))));

    let _guest = fixture.connect(22).await.unwrap();
    fixture.policy.send_replace(Policy::offline().into());
    assert!(matches!(fixture.ended().await, (None, Err(TrafficError::Revoked))));

    assert_eq!(fixture.connect(22).await.unwrap_err(), ErrorKind::PermissionDenied);
    assert!(matches!(fixture.ended().await, (None, Err(TrafficError::Denied))));
    assert_eq!(*fixture.fake.asked.lock(), ["203.0.113.1:22"; 2]);
}

#[tokio::test]
async fn a_named_host_gets_its_headers_and_no_other_host_is_reached() {
    let mut policy = only("a.test");
    policy.rules.insert("a.test".to_owned().try_into().unwrap(), vec![Headers::from([("X-Added".into(), "1".into())])]);
    let mut fixture = Fixture::new(policy).await;
    let request = |host| format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n");

    let mut guest = fixture.connect(80).await.unwrap();
    guest.write_all(request("b.test").as_bytes()).await.unwrap();
    assert!(matches!(fixture.ended().await, (Some(host), Err(TrafficError::Denied)) if host == "b.test"));

    let mut guest = fixture.connect(80).await.unwrap();
    guest.write_all((request("a.test") + &request("b.test")).as_bytes()).await.unwrap();
    let (mut server, _) = fixture.fake.tcp.accept().await.unwrap();
    expect(&mut server, "GET / HTTP/1.1\r\nHost: a.test\r\nX-Added: 1\r\n\r\n").await;
    assert!(matches!(fixture.events.recv().await, Some(Event::Lookup { .. })));
    assert!(matches!(fixture.events.recv().await, Some(Event::RequestRefused { status: 421, .. })));
    assert_eq!(*fixture.fake.asked.lock(), ["a.test", "203.0.113.1:80"]);
}
