use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::mock::{Mock, Reply, Seen, hasty_client, reply};
use super::*;
use crate::{AwsKey, Login, Repository};

/// Replies with a numbered password that is valid for `life` seconds.
fn password(seen: &Seen, life: f64) -> Reply {
    let (token, now) = (STANDARD.encode(format!("AWS:{}", seen.number)), SystemTime::UNIX_EPOCH.elapsed().unwrap());
    let data = json!({"authorizationToken": token, "expiresAt": now.as_secs_f64() + life});
    reply(200, json!({"authorizationData": [data]}).to_string())
}

/// The registry accepts the passwords from the returned number on. The API's address is closed to the client, but the
/// client must still reach it because the operator chose it.
async fn repository(api: &Mock) -> (Repository, Arc<AtomicUsize>) {
    let oldest_valid = Arc::new(AtomicUsize::new(0));
    let oldest = oldest_valid.clone();
    let registry = Mock::start(move |seen| {
        let login = crate::credentials::decode(seen.header("authorization").trim_start_matches("Basic "));
        match login.is_some_and(|login| login.password.parse::<usize>().unwrap() >= oldest.load(SeqCst)) {
            true => seen.serve(b"blob"),
            false => reply(401, "").header("www-authenticate", r#"Basic realm="ecr""#),
        }
    })
    .await;
    let client = hasty_client().with_ecr_endpoint(&format!("http://{}", api.address)).unwrap();
    let client = client.confined(std::slice::from_ref(&registry.address), |_| true).unwrap();
    let key = AwsKey { access_key_id: "AKID".into(), secret_access_key: "secret".into(), region: "eu-west-1".into() };
    (client.repository(&format!("{}/app", registry.address).parse().unwrap(), Some(Login::Aws(key))), oldest_valid)
}

async fn read(repository: &Repository) -> Result<()> {
    repository.read_range(&Digest::of(b"blob"), 0..4).await.map(drop)
}

#[tokio::test]
async fn a_password_serves_until_the_registry_rejects_it() {
    let api = Mock::start(|seen| password(seen, 43_200.0)).await;
    let (repository, oldest_valid) = repository(&api).await;
    for (oldest, asked) in [(0, 1), (0, 1), (1, 2)] {
        oldest_valid.store(oldest, SeqCst);
        read(&repository).await.unwrap();
        assert_eq!(api.seen().len(), asked);
    }
}

#[tokio::test]
async fn a_password_is_renewed_when_it_is_due_and_serves_on_if_that_fails() {
    let api = Mock::start(|seen| if seen.number < 2 { password(seen, 0.0) } else { reply(500, "") }).await;
    let (repository, _) = repository(&api).await;
    for asked in 1..=3 {
        read(&repository).await.unwrap();
        assert_eq!(api.seen().len(), asked);
    }
}

#[tokio::test]
async fn a_refusal_names_the_key_and_throttling_is_no_refusal() {
    for (exception, kind, word) in [
        ("UnrecognizedClientException", ErrorKind::Denied, "AKID"),
        ("ThrottlingException", ErrorKind::Unavailable, "400"),
    ] {
        let api = Mock::start(move |_| reply(400, json!({"__type": exception}).to_string())).await;
        assert_fails(read(&repository(&api).await.0).await, kind, &[exception, word]);
    }
}
