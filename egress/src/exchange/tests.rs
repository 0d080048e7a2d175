use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::socket::Socket;

const GET: &str = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const FORBIDDEN: &str = "GET /forbidden HTTP/1.1\r\nHost: a\r\n\r\n";
const UPGRADE: &str = "GET / HTTP/1.1\r\nUpgrade: x\r\n\r\n";
const CHUNKED: &str = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
const REFUSAL: &str = "HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: 9\r\n\r\naenv: no\n";

async fn pair() -> (TcpStream, Peer) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let far = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (far, Peer::plain(Socket::new(listener.accept().await.unwrap().0).unwrap(), &[]))
}

/// The sockets of a guest and of its server. Requests for /forbidden are refused.
async fn connected() -> (TcpStream, TcpStream) {
    let ((guest, near_guest), (server, near_server)) = (pair().await, pair().await);
    tokio::spawn(proxy_requests(near_guest, near_server, |request| match request.target.as_str() {
        "/forbidden" => Err(Refusal(StatusCode::FORBIDDEN, "no".to_owned())),
        _ => Ok(()),
    }));
    (guest, server)
}

async fn say(socket: &mut TcpStream, text: &str) {
    socket.write_all(text.as_bytes()).await.unwrap();
}

async fn expect(socket: &mut TcpStream, text: &str) {
    let mut heard = vec![0; text.len()];
    socket.read_exact(&mut heard).await.unwrap();
    assert_eq!(String::from_utf8(heard).unwrap(), text);
}

/// Returns the rest of the stream, and whether it ended without a reset.
async fn rest(socket: &mut TcpStream) -> (String, bool) {
    let mut heard = Vec::new();
    let is_orderly = socket.read_to_end(&mut heard).await.is_ok();
    (String::from_utf8(heard).unwrap(), is_orderly)
}

#[tokio::test]
async fn a_refusal_follows_the_responses_before_it_and_its_request_goes_nowhere() {
    let (mut guest, mut server) = connected().await;
    let body = format!("{CHUNKED}{:x};a=b\r\n{FORBIDDEN}\r\n0\r\nSum: 1\r\n\r\n", FORBIDDEN.len());
    let allowed = format!("HEAD / HTTP/1.1\r\n\r\n{body}{GET}");
    say(&mut guest, &format!("{allowed}{FORBIDDEN}{GET}")).await;
    expect(&mut server, &allowed).await;
    let responses = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n\
                     HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n\
                     HTTP/1.1 200 fine\r\ncontent-length:2\r\n\r\nab";
    say(&mut server, responses).await;
    assert_eq!(rest(&mut guest).await, (format!("{responses}{REFUSAL}"), true));
    drop(guest);
    assert_eq!(rest(&mut server).await, (String::new(), true));
}

#[tokio::test]
async fn only_a_switch_that_was_asked_for_and_granted_ends_the_checks() {
    let (granted, declined) = ("HTTP/1.1 101 Switching\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
    for (request, response, passed) in [(UPGRADE, granted, FORBIDDEN), (UPGRADE, declined, ""), (GET, granted, "")] {
        let (mut guest, mut server) = connected().await;
        say(&mut guest, request).await;
        expect(&mut server, request).await;
        say(&mut guest, FORBIDDEN).await;
        say(&mut server, response).await;
        expect(&mut guest, response).await;
        _ = guest.shutdown().await;
        assert_eq!(rest(&mut server).await.0, passed);
    }
}

#[tokio::test]
async fn a_head_with_two_readings_is_refused() {
    for head in [
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2",
        "POST / HTTP/1.1\r\nContent-Length: +1",
        "POST / HTTP/1.1\r\nContent-Length: 18446744073709551615",
        "POST / HTTP/1.1\r\nContent-Length : 1",
        "POST / HTTP/1.1\r\nA: b\r\n Content-Length: 1",
        "POST / HTTP/1.1\r\nTransfer-Encoding: identity, chunked",
        "POST / HTTP/1.0\r\nTransfer-Encoding: chunked",
    ] {
        let (mut guest, mut server) = connected().await;
        say(&mut guest, &format!("{head}\r\n\r\n")).await;
        assert!(rest(&mut guest).await.0.starts_with("HTTP/1.1 400 "), "{head}");
        drop(guest);
        assert_eq!(rest(&mut server).await.0, "", "{head}");
    }
}

#[tokio::test]
async fn a_chunk_with_two_readings_resets_the_connection() {
    for (clear, unclear) in
        [("", "1;a\nb\r\n"), ("", "0x1\r\n"), ("", "\r\n"), ("1\r\nx", "yz\r\n"), ("0\r\n", "Host: b\r\n\r\n")]
    {
        let (mut guest, mut server) = connected().await;
        say(&mut guest, &format!("{CHUNKED}{clear}")).await;
        expect(&mut server, &format!("{CHUNKED}{clear}")).await;
        say(&mut guest, unclear).await;
        assert_eq!(rest(&mut server).await, (String::new(), false), "{unclear:?}");
    }
}

#[tokio::test]
async fn what_is_no_http_reaches_the_guest_and_a_head_that_is_cut_short_does_not_reach_the_server() {
    let (mut guest, mut server) = connected().await;
    say(&mut guest, &format!("{GET}GET /forbidden HTTP/1.1\r\n")).await;
    guest.shutdown().await.unwrap();
    assert_eq!(rest(&mut server).await, (GET.to_owned(), true));
    say(&mut server, "plain text").await;
    drop(server);
    assert_eq!(rest(&mut guest).await, ("plain text".to_owned(), true));
}
