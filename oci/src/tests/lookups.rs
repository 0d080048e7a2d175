use std::sync::Arc;

use parking_lot::Mutex;

use super::mock::{Mock, hasty_client, reply};
use super::*;
use crate::{LastAnswer, Mirror, Reference};

#[derive(Default)]
struct State {
    blobs: Blobs,
    tagged: String,
    /// The requests whose method and path contain the text get this status.
    failing: Option<(&'static str, u16)>,
}

/// A registry with one tag, which names an index.
struct Hub {
    mock: Mock,
    state: Arc<Mutex<State>>,
}

impl Hub {
    async fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let served = state.clone();
        let mock = Mock::start(move |seen| {
            let (state, name) = (served.lock(), seen.target.rsplit('/').next().unwrap());
            let digest = if name == "v1" { &state.tagged } else { name };
            match (state.failing, state.blobs.0.get(digest)) {
                (Some((text, status)), _) if format!("{} {}", seen.method, seen.target).contains(text) => {
                    reply(status, "")
                }
                (_, None) => reply(404, ""),
                (_, Some(_)) if seen.method == "HEAD" => reply(200, "").header("docker-content-digest", digest),
                (_, Some(content)) => reply(200, content.clone()).header("docker-content-digest", digest),
            }
        });
        Self { mock: mock.await, state }
    }

    /// Gives the digest of the image's manifest.
    fn publish(&self, content: &[u8]) -> Digest {
        let mut state = self.state.lock();
        let image = state.blobs.image("amd64", &[content]);
        state.tagged = state.blobs.index(std::slice::from_ref(&image))["digest"].as_str().unwrap().to_owned();
        image["digest"].as_str().unwrap().parse().unwrap()
    }

    fn fail(&self, text: &'static str, status: u16) {
        self.state.lock().failing = Some((text, status));
    }

    fn gets(&self) -> usize {
        self.mock.seen().iter().filter(|seen| seen.method == "GET").count()
    }
}

#[tokio::test]
async fn nothing_is_pulled_again_until_the_tag_moves() {
    let hub = Hub::start().await;
    let first = hub.publish(b"first");
    let pinned = hasty_client().repository(&format!("{}/team/app@{first}", hub.mock.address).parse().unwrap(), None);
    let (tagged, mut of_tag, mut of_digest) = (hub.mock.repository(), LastAnswer::default(), LastAnswer::default());
    for _ in 0..3 {
        assert_eq!(tagged.look_up(&mut of_tag).await.unwrap().digest, first);
        assert_eq!(pinned.look_up(&mut of_digest).await.unwrap().digest, first);
        assert_eq!(hub.gets(), 3 + 2);
        of_tag = serde_json::from_value(json!(of_tag)).unwrap();
    }
    let second = hub.publish(b"second");
    assert_eq!(tagged.look_up(&mut of_tag).await.unwrap().digest, second);
    hub.fail("HEAD", 405);
    assert_eq!(tagged.look_up(&mut of_tag).await.unwrap().digest, second);
}

#[tokio::test]
async fn the_last_answer_stands_in_an_outage_but_not_once_it_is_known_to_be_wrong() {
    for (moves, failing, status, stands) in [
        (true, "", 429, true),
        (true, "GET", 429, false),
        (true, "/blobs/", 503, false),
        (false, "", 403, false),
        (false, "", 404, false),
    ] {
        let hub = Hub::start().await;
        let (first, repository, mut last) = (hub.publish(b"first"), hub.mock.repository(), LastAnswer::default());
        repository.look_up(&mut last).await.unwrap();
        if moves {
            hub.publish(b"second");
        }
        hub.fail(failing, status);
        repository.look_up(&mut last).await.unwrap_err();
        let asked = hub.mock.seen().len();
        let recalled = repository.recall(&last).await.map(|image| image.digest);
        assert_eq!((recalled, hub.mock.seen().len()), (stands.then_some(first), asked), "{failing} {status}");
    }
}

#[tokio::test]
async fn a_mirror_comes_first_and_the_registry_gives_what_it_does_not() {
    let (hub, mirror) = (Hub::start().await, Hub::start().await);
    let repository = hub.mock.repository().mirrored_by(vec![mirror.mock.repository()]);
    hub.publish(b"layer");
    assert_eq!(tars(&repository.image().await.unwrap()).await.unwrap(), [b"layer"]);

    mirror.publish(b"layer");
    let asked = hub.mock.seen().len();
    let image = repository.image().await.unwrap();
    assert_eq!(tars(&image).await.unwrap(), [b"layer"]);
    assert_eq!(hub.mock.seen().len(), asked);

    mirror.state.lock().blobs.0.get_mut(&image.layers[0].digest.to_string()).unwrap()[0] ^= 1;
    assert_eq!(tars(&image).await.unwrap(), [b"layer"]);
}

#[test]
fn a_mirror_names_the_images_of_its_registry() {
    let at = |mirror: &str, image: &str| {
        mirror.parse::<Mirror>().unwrap().name_of(&image.parse().unwrap()).as_ref().map(Reference::to_string)
    };
    assert_eq!(at("docker.io=Cache:5000", "ubuntu").unwrap(), "cache:5000/library/ubuntu:latest");
    assert_eq!(at("index.docker.io=m.test/hub/a/", "b/c:1").unwrap(), "m.test/hub/a/b/c:1");
    assert_eq!(at("docker.io=m.test", "quay.io/b/c"), None);
    for text in ["m.test", "docker.io=https://m.test", "docker.io=", "docker.io=m.test/../a"] {
        assert_fails(text.parse::<Mirror>(), ErrorKind::Invalid, &["REGISTRY=HOST"]);
    }
}
