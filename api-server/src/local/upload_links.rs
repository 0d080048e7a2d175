//! The links to which SDKs send the files of a build. They send no API key there, so a link's token is its credential.
//!
//! A token holds its target and its time, with a message authentication code over both. The server therefore remembers
//! no link, however many a client asks for.

use std::time::Duration;

use aenv_orchestrator::{Team, likely_template_id};
use tokio::time::Instant;

const VALID_FOR: Duration = Duration::from_secs(3600);

/// What a link is for.
#[derive(Debug, PartialEq)]
pub struct UploadTarget {
    pub team: Team,
    pub template: String,
    /// This must be hex digits.
    pub hash: String,
}

/// The key is random, so a restart of the server ends all links.
pub struct UploadLinks {
    key: [u8; 32],
    started: Instant,
}

impl Default for UploadLinks {
    fn default() -> Self {
        Self { key: rand::random(), started: Instant::now() }
    }
}

impl UploadLinks {
    /// Returns the token of a new link.
    pub fn issue(&self, UploadTarget { team, template, hash }: &UploadTarget) -> String {
        let expires = (self.started.elapsed() + VALID_FOR).as_secs();
        let claims = format!("{expires}-{}-{hash}-{team}", likely_template_id(template));
        format!("{}-{claims}", self.code_of(&claims))
    }

    /// Returns `None` unless this server has issued the token, and the link is still valid.
    pub fn find(&self, token: &str) -> Option<UploadTarget> {
        let (code, claims) = token.split_once('-')?;
        // Hashes compare in constant time.
        if code.parse::<blake3::Hash>().ok()? != self.code_of(claims) {
            return None;
        }
        let [expires, template, hash, team] =
            Vec::from_iter(claims.splitn(4, '-').map(str::to_owned)).try_into().ok()?;
        let is_valid = self.started.elapsed().as_secs() < expires.parse().ok()?;
        is_valid.then(|| UploadTarget { team: team.into(), template, hash })
    }

    fn code_of(&self, claims: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.key, claims.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use aenv_orchestrator::template_id;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_link_opens_only_its_target_on_its_server_for_an_hour() {
        for team in [Team::Operator, Team::named("red-1").unwrap()] {
            let (links, name) = (UploadLinks::default(), "long-name".repeat(100_000));
            let target = |template| UploadTarget { team: team.clone(), template, hash: "0".repeat(64) };
            let token = links.issue(&target(name.clone()));
            assert!(token.len() < 256);
            assert_eq!(links.find(&token), Some(target(template_id(&name))));
            assert_eq!(links.find(&format!("{token}x")), None);
            assert_eq!(UploadLinks::default().find(&token), None);
            tokio::time::advance(VALID_FOR).await;
            assert_eq!(links.find(&token), None);
        }
    }
}
