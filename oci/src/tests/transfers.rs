use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::mock::{Mock, Reply, Seen, hasty_client, reply};
use super::*;
use crate::layer::Location;
use crate::{Layer, Repository};

const SIZE: usize = 100_000;

/// Fetches `noise(SIZE)`.
async fn fetch(repository: Repository) -> Result<()> {
    let (digest, scratch, reports) = (Digest::of(&noise(SIZE)), tempfile::tempdir().unwrap(), Mutex::new(Vec::new()));
    let place = Location::Registry(repository.into());
    let layer = Layer { diff_id: digest.clone(), digest, size: SIZE as u64, overlaybd: false, place };
    let mut bytes = Vec::new();
    layer.fetch(scratch.path(), |done| reports.lock().push(done)).await?.raw().read_to_end(&mut bytes).unwrap();
    let reports = reports.into_inner();
    assert!(bytes == noise(SIZE) && reports.is_sorted() && reports.last() == Some(&layer.size));
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
    Ok(())
}

async fn serving(answer: fn(&Seen) -> Reply) -> Repository {
    Mock::start(answer).await.repository()
}

/// Compiles only if callers can spawn these futures.
const _: fn(Repository, Layer, &Path) = |repository, layer, path| {
    fn spawnable(_: impl Future + Send) {}
    spawnable(repository.image());
    spawnable(repository.read_range(&layer.digest, 0..1));
    spawnable(repository.has_blob(&layer.digest));
    spawnable(repository.put_blob(&layer.digest, path));
    spawnable(repository.put_overlaybd_image(&crate::Config::default(), &[]));
    spawnable(layer.fetch(path, |_| {}));
};

#[tokio::test]
async fn a_download_resumes_for_as_long_as_it_gets_on() {
    for unsized_body in [false, true] {
        let cut = move |seen: &Seen| Reply { cut_after: Some(10_000), unsized_body, ..seen.serve(&noise(SIZE)) };
        let mock = Mock::start(cut).await;
        fetch(mock.repository()).await.unwrap();
        assert_eq!(mock.seen().len(), 10);
        assert_eq!(mock.seen()[9].header("range"), "bytes=90000-99999");
    }
}

#[tokio::test]
async fn a_stalled_download_resumes_and_a_silent_server_is_given_up() {
    let mut client = hasty_client();
    client.retry_policy.stall = Duration::from_millis(500);
    let stalling = Mock::start(|seen| match seen.number {
        0 => Reply { cut_after: Some(10), stall: true, ..seen.serve(&noise(SIZE)) },
        _ => seen.serve(&noise(SIZE)),
    });
    fetch(stalling.await.repository_of(&client, None)).await.unwrap();

    client.retry_policy.stall = Duration::from_millis(20);
    let silent = Mock::start(|_| Reply { stall: true, ..reply(0, "") }).await;
    assert_fails(fetch(silent.repository_of(&client, None)).await, ErrorKind::Unavailable, &["stalled"]);
}

#[tokio::test]
async fn a_server_that_ignores_ranges_still_gives_the_right_bytes() {
    let repository = serving(|seen| Reply { cut_after: (seen.number == 0).then_some(777), ..reply(200, noise(SIZE)) });
    let (repository, digest) = (repository.await, Digest::of(b""));
    fetch(repository.clone()).await.unwrap();
    assert_eq!(repository.read_range(&digest, 70_000..70_100).await.unwrap(), noise(SIZE)[70_000..70_100]);

    let large = serving(|_| reply(200, vec![0; 10 << 20])).await;
    assert_fails(large.read_range(&digest, 9 << 20..10 << 20).await, ErrorKind::Invalid, &["ignores range"]);
}

#[tokio::test]
async fn bad_downloads_name_their_cause() {
    let fails = async |answer, kind, word| assert_fails(fetch(serving(answer).await).await, kind, &[word]);
    fails(|_| reply(200, vec![0; SIZE]), ErrorKind::Damaged, "digest").await;
    fails(|_| reply(200, noise(SIZE - 1)), ErrorKind::Damaged, "truncated").await;
    fails(|seen| Reply { unsized_body: true, ..seen.serve(&noise(SIZE - 1)) }, ErrorKind::Damaged, "truncated").await;
    fails(|_| reply(200, noise(SIZE + 1)), ErrorKind::Damaged, "longer than").await;
    fails(|_| Reply { unsized_body: true, ..reply(200, noise(SIZE + 1)) }, ErrorKind::Damaged, "longer than").await;
    fails(|_| Reply { cut_after: Some(5), ..reply(200, noise(SIZE)) }, ErrorKind::Unavailable, "truncated").await;
    fails(|_| reply(404, ""), ErrorKind::NotFound, "was not found").await;
}

#[tokio::test]
async fn range_reads_take_one_request_each_on_one_connection() {
    let mock = Mock::start(|seen| seen.serve(&noise(SIZE))).await;
    let (repository, digest) = (mock.repository(), Digest::of(b""));
    for range in [0..1, 5..5, 500..90_000, SIZE - 1..SIZE] {
        let bytes = repository.read_range(&digest, range.start as u64..range.end as u64).await.unwrap();
        assert_eq!(bytes, noise(SIZE)[range]);
    }
    assert_eq!(Vec::from_iter(mock.seen().iter().map(|seen| seen.connection)), [0, 0, 0]);

    let shifted = serving(|_| reply(206, "abc").header("content-range", "bytes 1-3/9")).await;
    assert_fails(shifted.read_range(&digest, 0..3).await, ErrorKind::Invalid, &["wrong range"]);
}

#[tokio::test]
async fn retry_after_is_honoured_in_both_forms() {
    let waits = async |busy: fn() -> Reply| {
        let mock = Mock::start(move |seen| if seen.number == 0 { busy() } else { reply(200, "") }).await;
        let started = Instant::now();
        assert!(mock.repository().has_blob(&Digest::of(b"")).await.unwrap());
        assert!(started.elapsed() >= Duration::from_secs(1));
    };
    let by_date = || {
        let reply = reply(503, "").header("date", "Mon, 01 Jan 2001 00:00:00 GMT");
        reply.header("retry-after", "Mon, 01 Jan 2001 00:00:01 GMT")
    };
    tokio::join!(waits(|| reply(429, "").header("retry-after", 1)), waits(by_date));
}

#[tokio::test]
async fn retries_are_bounded() {
    let tries = async |answer: fn(&Seen) -> Reply, kind, word| {
        let mock = Mock::start(answer).await;
        assert_fails(mock.repository().image().await, kind, &[word]);
        mock.seen().len()
    };
    assert_eq!(tries(|_| reply(502, ""), ErrorKind::Unavailable, "502").await, 6);
    assert_eq!(tries(|_| reply(0, ""), ErrorKind::Unavailable, "truncated").await, 6);
    assert_eq!(tries(|_| reply(429, "").header("retry-after", 61), ErrorKind::Unavailable, "61 s").await, 1);
    assert_eq!(tries(|_| reply(400, ""), ErrorKind::Invalid, "400").await, 1);

    // A bound socket that does not listen refuses connections, and nobody else can take its port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let reference = format!("{}/app", socket.local_addr().unwrap()).parse().unwrap();
    assert_fails(hasty_client().repository(&reference, None).image().await, ErrorKind::Unavailable, &["refused"]);
}

#[tokio::test]
async fn a_broken_upload_starts_over() {
    let mock = Mock::start(|seen| match seen.number {
        0 | 2 => reply(202, "").header("location", format!("/upload/{}", seen.number)),
        1 => reply(0, ""),
        _ => reply(201, ""),
    })
    .await;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, noise(SIZE)).unwrap();
    mock.repository().put_blob(&Digest::of(&noise(SIZE)), file.path()).await.unwrap();
    let put = mock.seen().pop().unwrap();
    assert!(put.target.starts_with("/upload/2?") && put.body == noise(SIZE));
}
