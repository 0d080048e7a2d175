//! S3 servers that misbehave, and locations that are wrong.

use std::time::Duration;

use aenv_store::Store;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket};

use crate::support::*;

fn store_at(address: std::net::SocketAddr) -> Store {
    Store::open_with("s3://bucket/prefix/", &id(1), s3_variables(&format!("http://{address}"), "hunter2")).unwrap()
}

async fn store_that_answers(status: &'static str, body: &'static str) -> Store {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let store = store_at(listener.local_addr().unwrap());
    tokio::spawn(async move {
        loop {
            let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
            while lines.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
            let answer =
                format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            lines.get_mut().write_all(answer.as_bytes()).await.unwrap();
            // Closing with a request's body unread would reset the connection.
            tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
        }
    });
    store
}

#[tokio::test]
async fn a_store_that_is_down_is_transient() {
    let not_listening = TcpSocket::new_v4().unwrap();
    not_listening.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let store = store_at(not_listening.local_addr().unwrap());
    assert_fails(read(&store, &id(1), 0..1).await, true, &["s3://bucket/prefix is unavailable", "refused"]);
    assert_fails(upload(&store, &id(1), &noise(1, 1)).await, true, &["unavailable"]);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_hangs_times_out() {
    let never_accepting = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let result = store_at(never_accepting.local_addr().unwrap()).record("a").await;
    assert_fails(result, true, &["unavailable"]);
}

#[tokio::test]
async fn refusals_are_transient_and_do_not_echo_the_request() {
    for (status, body, word) in [
        ("403 Forbidden", "<Error><Code>BadSignature</Code><Request>token:hunter2</Request></Error>", "denied"),
        ("404 Not Found", "<Error><Code>NoSuchBucket</Code></Error>", "NoSuchBucket"),
        ("503 Slow Down", "<Error><Code>SlowDown</Code></Error>", "SlowDown"),
        ("507 Insufficient Storage", "hunter2", "full"),
    ] {
        let store = store_that_answers(status, body).await;
        for error in [store.record("a").await.unwrap_err(), store.list_records("a").await.unwrap_err()] {
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
            assert_fails::<()>(Err(error), true, &[word]);
        }
    }
}

#[tokio::test]
async fn no_record_is_created_in_a_store_that_ignores_conditions() {
    let store = store_that_answers("200 OK\r\netag: \"1\"", "<DeleteResult></DeleteResult>").await;
    assert_fails(store.check_shareable(Duration::MAX).await, false, &["If-None-Match"]);
    assert_fails(store.create_record("claims/a", &record(&[])).await, false, &["If-None-Match"]);
}

#[tokio::test]
async fn a_store_that_is_down_is_checked_later() {
    let store = store_that_answers("503 Slow Down", "").await;
    store.check_shareable(Duration::MAX).await.unwrap();
    assert_fails(store.create_record("claims/a", &record(&[])).await, true, &["unavailable"]);
}

#[test]
fn bad_locations_are_refused_without_being_quoted() {
    let refused = |location, extra: Option<(&str, &str)>, word| {
        let mut variables = s3_variables("http://127.0.0.1:1", "hunter2");
        variables.extend(extra.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let result = Store::open_with(location, &id(1), variables);
        assert!(!format!("{result:?}").contains("hunter2"), "{result:?}");
        assert_fails(result, false, &[word]);
    };
    refused("", None, "s3://bucket/prefix");
    refused("ftp://me:hunter2@host/x", None, "s3://bucket/prefix");
    refused("file://host/x", None, "file:///path");
    refused("s3://me:hunter2@bucket", None, "no credentials");
    refused("s3://bucket?secret=hunter2", None, "no credentials");
    refused("az://container?sig=hunter2", None, "AZURE_*");
    refused("az://container", Some(("AZURE_STORAGE_ACCOUNT_NAME", "a/b")), "AZURE_STORAGE_ACCOUNT_NAME");
    refused("gs:/bucket", None, "gs://bucket/prefix");
    refused("s3:///prefix", None, "bucket's name");
    refused("s3://bucket/a/../b", None, "prefix");
    refused("s3://bucket", Some(("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1")), "AWS_ENDPOINT_URL");
    refused("s3://bucket", Some(("AWS_ENDPOINT_URL", "127.0.0.1:9000")), "AWS_ENDPOINT_URL");
    refused("s3://bucket", Some(("AWS_SESSION_TOKEN", "hunter2\nx")), "AWS_SESSION_TOKEN");
    refused("s3://bucket", Some(("AWS_REGION", "us east")), "AWS_REGION");
    assert_fails(Store::open("unused", "node"), false, &["32 hex digits"]);
}
