//! The links to which SDKs send the files of a build. They send no API key there, so a link's token is its credential.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aenv_orchestrator::Team;
use parking_lot::Mutex;

const VALID_FOR: Duration = Duration::from_secs(3600);

/// What a link is for.
#[derive(Clone)]
pub struct UploadTarget {
    pub team: Team,
    pub template: String,
    pub hash: String,
}

/// Each link's target and the time when it was issued, by its token.
#[derive(Default)]
pub struct UploadLinks(Mutex<HashMap<String, (UploadTarget, Instant)>>);

impl UploadLinks {
    /// Returns the token of a new link.
    pub fn issue(&self, target: UploadTarget) -> String {
        let (token, mut links) = (hex::encode(rand::random::<[u8; 20]>()), self.0.lock());
        if links.len() == links.capacity() {
            links.retain(|_, (_, issued)| issued.elapsed() < VALID_FOR);
        }
        links.insert(token.clone(), (target, Instant::now()));
        token
    }

    pub fn find(&self, token: &str) -> Option<UploadTarget> {
        self.0.lock().get(token).filter(|(_, issued)| issued.elapsed() < VALID_FOR).map(|(target, _)| target.clone())
    }
}
