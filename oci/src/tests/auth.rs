use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::try_join_all;

use super::mock::{Mock, Reply, Seen, hasty_client, reply};
use super::*;
use crate::Repository;

const BLOB: &[u8] = b"0123456789";
const ANN: &str = "Basic YW5uOnNlY3JldA==";

async fn read(repository: &Repository) -> Result<()> {
    assert_eq!(repository.read_range(&Digest::of(BLOB), 2..5).await?, &BLOB[2..5]);
    Ok(())
}

fn challenge(realm: &str) -> Reply {
    reply(401, "").header("www-authenticate", format!(r#"Bearer realm="http://{realm}/token",service="mock""#))
}

struct Guarded {
    registry: Mock,
    tokens: Mock,
    /// Tokens with a lower number are rejected.
    oldest_valid: Arc<AtomicUsize>,
}

/// Tokens are `<number>` or `<number>+push`. Anyone may pull, and only ann may push.
async fn guarded(lifetime: u64) -> Guarded {
    let tokens = Mock::start(move |seen| {
        let push = if seen.target.contains("push") && seen.header("authorization") == ANN { "+push" } else { "" };
        let key = if seen.method == "POST" { "access_token" } else { "token" };
        match seen.header("authorization") {
            "" | ANN => reply(200, json!({key: format!("{}{push}", seen.number), "expires_in": lifetime}).to_string()),
            _ => reply(401, r#"{"errors": [{"message": "wrong\u001b password"}]}"#),
        }
    })
    .await;
    let oldest_valid = Arc::new(AtomicUsize::new(0));
    let (realm, oldest) = (tokens.address.clone(), oldest_valid.clone());
    let registry = Mock::start(move |seen| {
        let token = seen.header("authorization").trim_start_matches("Bearer ");
        let valid = token.trim_end_matches("+push").parse().is_ok_and(|number: usize| number >= oldest.load(SeqCst));
        match seen.method.as_str() {
            "GET" if valid => seen.serve(BLOB),
            "POST" if valid && token.ends_with("+push") => reply(202, "").header("location", "/upload?state=a%3D"),
            "PUT" if valid && token.ends_with("+push") => reply(201, ""),
            _ => challenge(&realm),
        }
    })
    .await;
    Guarded { registry, tokens, oldest_valid }
}

#[tokio::test]
async fn one_token_serves_all_readers_until_it_is_rejected() {
    let Guarded { registry, tokens, oldest_valid } = guarded(3600).await;
    let client = hasty_client();
    let repository = registry.repository_of(&client, None);
    try_join_all((0..8).map(|_| read(&repository))).await.unwrap();
    assert_eq!(tokens.seen()[0].target, "/token?service=mock&scope=repository%3Ateam%2Fapp%3Apull");

    let before = registry.seen().len();
    read(&registry.repository_of(&client, None)).await.unwrap();
    assert_eq!((registry.seen().len(), tokens.seen().len()), (before + 1, 1));

    oldest_valid.store(1, SeqCst);
    read(&repository).await.unwrap();
    assert_eq!(tokens.seen().len(), 2);
}

#[tokio::test]
async fn an_expired_token_is_renewed_without_a_challenge() {
    let Guarded { registry, .. } = guarded(1).await;
    let repository = registry.repository();
    read(&repository).await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    read(&repository).await.unwrap();
    let sent = Vec::from_iter(registry.seen().iter().map(|seen| seen.header("authorization").to_owned()));
    assert_eq!(sent, ["", "Bearer 0", "Bearer 1"]);
}

#[tokio::test]
async fn a_push_token_is_not_lent_to_other_callers() {
    let Guarded { registry, .. } = guarded(3600).await;
    let (client, digest) = (hasty_client(), Digest::of(BLOB));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, BLOB).unwrap();
    let push = async |credentials| registry.repository_of(&client, credentials).put_blob(&digest, file.path()).await;

    push(login("ann", "secret")).await.unwrap();
    let put = registry.seen().pop().unwrap();
    assert_eq!((put.target, &put.body[..]), (format!("/upload?state=a%3D&digest=sha256%3A{}", digest.hex()), BLOB));
    assert_fails(push(None).await, ErrorKind::Denied, &["needs credentials"]);
    assert_fails(push(login("ann", "other")).await, ErrorKind::Denied, &["credentials", "ann", "wrong  password"]);
}

#[tokio::test]
async fn an_identity_token_is_exchanged_by_post() {
    let Guarded { registry, tokens, .. } = guarded(3600).await;
    read(&registry.repository_of(&hasty_client(), login("<token>", "a&b"))).await.unwrap();
    let form = String::from_utf8(tokens.seen().remove(0).body).unwrap();
    assert!(form.contains("grant_type=refresh_token&refresh_token=a%26b&"), "{form}");
}

/// Starts a registry that accepts ann's password, and then redirects everything to `other`.
async fn pointing_to(other: &Mock) -> Mock {
    let other = other.address.clone();
    Mock::start(move |seen| match seen.header("authorization") {
        ANN => reply(if seen.method == "POST" { 202 } else { 307 }, "moved")
            .header("location", format!("http://{other}/signed/{}", seen.number)),
        _ => reply(401, "").header("www-authenticate", "Basic realm=\"mock\""),
    })
    .await
}

#[tokio::test]
async fn a_redirect_is_remembered_until_it_expires_and_gets_no_credentials() {
    let storage = Mock::start(|seen| match (seen.number, seen.method.as_str()) {
        (3, _) => reply(403, "expired"),
        (_, "PUT") => reply(201, ""),
        _ => seen.serve(BLOB),
    })
    .await;
    let registry = pointing_to(&storage).await;
    let repository = registry.repository_of(&hasty_client(), login("ann", "secret"));
    for _ in 0..3 {
        read(&repository).await.unwrap();
    }
    assert_eq!(registry.seen().len(), 2);
    read(&repository).await.unwrap();
    assert_eq!(storage.seen().pop().unwrap().target, "/signed/2");

    let file = tempfile::NamedTempFile::new().unwrap();
    repository.put_blob(&Digest::of(b""), file.path()).await.unwrap();
    assert!(storage.seen().iter().all(|seen| seen.header("authorization").is_empty()));
}

#[tokio::test]
async fn a_challenge_from_another_host_is_not_answered() {
    let storage = Mock::start(|seen| challenge(seen.header("host"))).await;
    let repository = pointing_to(&storage).await.repository_of(&hasty_client(), login("ann", "secret"));
    assert_fails(read(&repository).await, ErrorKind::Invalid, &["401", &storage.address]);
    assert_eq!(storage.seen().len(), 1);
}

#[tokio::test]
async fn a_redirect_loop_ends() {
    let registry = Mock::start(|_| reply(302, "").header("location", "again")).await;
    assert_fails(read(&registry.repository()).await, ErrorKind::Invalid, &["redirects more than 10"]);
}

#[tokio::test]
async fn a_push_asks_for_its_right_from_the_first_request() {
    // The mock behaves as Quay does for a repository that does not exist yet.
    let tokens = Mock::start(|seen| reply(200, json!({"token": seen.target.contains("push").to_string()}).to_string()));
    let realm = tokens.await.address;
    let answer = move |seen: &Seen| {
        if seen.header("authorization") == "Bearer true" { reply(404, "") } else { challenge(&realm) }
    };
    let repository = Mock::start(answer).await.repository_of(&hasty_client(), login("ann", "secret"));
    assert_fails(repository.has_blob(&Digest::of(BLOB)).await, ErrorKind::Denied, &["ann"]);
    assert!(!repository.for_push().has_blob(&Digest::of(BLOB)).await.unwrap());
}
