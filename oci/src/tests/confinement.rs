//! Loopback counts as closed here, so a test lists the mocks that stand for public servers.

use super::mock::{Mock, hasty_client, reply};
use super::*;
use crate::Client;

fn confined(listed: &[&str]) -> Client {
    let listed = Vec::from_iter(listed.iter().map(ToString::to_string));
    hasty_client().confined(&listed, |address| address.to_canonical().is_loopback()).unwrap()
}

async fn has_blob(client: &Client, registry: &str) -> Result<bool> {
    client.repository(&format!("{registry}/app").parse().unwrap(), None).has_blob(&Digest::of(b"")).await
}

#[tokio::test]
async fn a_closed_registry_is_not_connected_to_by_any_spelling_unless_it_is_listed() {
    let private = Mock::start(|_| reply(200, "")).await;
    let port = private.address.split_once(':').unwrap().1;
    for host in ["127.0.0.1", "localhost", "127.1", "0x7f.0.0.1", "2130706433", "[::ffff:127.0.0.1]"] {
        let outcome = has_blob(&confined(&["127.0.0.1:1"]), &format!("{host}:{port}")).await;
        assert_fails(outcome, ErrorKind::Invalid, &["closed to teams", "private_registries", port]);
    }
    assert!(private.seen().is_empty());

    let insecure = Client::new(vec![private.address.clone()]).unwrap().confined(&[], |_| true).unwrap();
    for client in [confined(&[&private.address]), confined(&["127.0.0.1"]), insecure, hasty_client()] {
        assert!(has_blob(&client, &private.address).await.unwrap());
    }
    let open = hasty_client().confined(&[], |_| false).unwrap();
    assert!(has_blob(&open, &format!("localhost:{port}")).await.unwrap());
}

#[tokio::test]
async fn no_redirect_token_service_or_upload_leads_to_a_closed_address() {
    let private = Mock::start(|_| reply(200, "")).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    for address in [private.address.clone(), private.address.replace("127.0.0.1", "localhost")] {
        let (url, realm) = (format!("http://{address}/"), format!(r#"Bearer realm="http://{address}/""#));
        for (status, header, value) in
            [(307, "location", &url), (401, "www-authenticate", &realm), (202, "location", &url)]
        {
            let value = value.clone();
            let public = Mock::start(move |_| reply(status, "").header(header, &value)).await;
            let repository = public.repository_of(&confined(&[&public.address]), None);
            let outcome = match status {
                202 => repository.put_blob(&Digest::of(b""), file.path()).await,
                _ => repository.read_range(&Digest::of(b""), 0..1).await.map(drop),
            };
            assert_fails(outcome, ErrorKind::Invalid, &["closed to teams", &address]);
        }
    }
    assert!(private.seen().is_empty());
}
