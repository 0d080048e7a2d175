//! Responds to a registry's authentication challenges.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::HeaderValue;
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::challenge::Challenge;
use super::http::Request;
use crate::credentials::IDENTITY_TOKEN;
use crate::error::{Result, printable};
use crate::{Credentials, ErrorKind, Login, Repository};

/// The token protocol's lifetime for a token that states none.
const DEFAULT_TOKEN_SECONDS: u64 = 60;
const MAX_TOKEN_SECONDS: u64 = 24 * 3600;
const RENEWAL_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub enum Scope {
    Pull,
    Push,
}

/// One grant for each scope. Its lock is held while a token is fetched, so that all waiting requests share the token.
#[derive(Default)]
pub struct Grants([Mutex<Option<Grant>>; 2]);

struct Grant {
    challenge: Challenge,
    header: HeaderValue,
    renew_at: Option<Instant>,
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
    expires_in: Option<u64>,
}

fn secret(text: String) -> Option<HeaderValue> {
    let mut header = HeaderValue::try_from(text).ok()?;
    header.set_sensitive(true);
    Some(header)
}

fn basic(credentials: &Credentials) -> Option<HeaderValue> {
    secret(format!("Basic {}", STANDARD.encode(format!("{}:{}", credentials.username, credentials.password))))
}

impl Repository {
    /// Sends the request with the authorization that the registry last accepted, and sends it once more if the registry
    /// answers with a challenge.
    pub(super) async fn send(&self, scope: Scope, request: &Request) -> Result<Response> {
        if !self.is_registry(&request.url) {
            return self.follow(request, None).await;
        }
        let sent = self.authorization(scope).await?;
        let response = self.follow(request, sent.as_ref()).await?;
        // A host that the registry redirects to must not choose where the credentials go.
        if response.status() != StatusCode::UNAUTHORIZED || !self.is_registry(response.url()) {
            return Ok(response);
        }
        let Some(challenge) = Challenge::of(response.headers()) else { return Ok(response) };
        // Reading the body frees the connection for the next request.
        let detail = self.detail(response).await;
        let header = {
            let mut slot = self.session.grants.0[scope as usize].lock().await;
            match slot.as_ref().filter(|grant| Some(&grant.header) != sent.as_ref()) {
                Some(newer) => newer.header.clone(),
                None => match self.answer(scope, challenge).await? {
                    Some(grant) => slot.insert(grant).header.clone(),
                    None => return Err(self.denied(detail)),
                },
            }
        };
        self.follow(request, Some(&header)).await
    }

    async fn authorization(&self, scope: Scope) -> Result<Option<HeaderValue>> {
        let mut slot = self.session.grants.0[scope as usize].lock().await;
        if let Some(old) = slot.take_if(|grant| grant.renew_at.is_some_and(|time| time <= Instant::now())) {
            *slot = match self.answer(scope, old.challenge.clone()).await {
                // The client renews a token before it expires, so the old token may stay valid until the outage is
                // over.
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    Some(Grant { renew_at: Some(Instant::now() + RENEWAL_PAUSE), ..old })
                }
                renewed => renewed?,
            };
        }
        Ok(slot.as_ref().map(|grant| grant.header.clone()))
    }

    /// Answers a challenge. Returns `None` if the challenge needs credentials and there are none.
    async fn answer(&self, scope: Scope, challenge: Challenge) -> Result<Option<Grant>> {
        let (credentials, renew_at) = match &self.login {
            Some(Login::Aws(key)) => self.ecr_password(key).await.map(|(got, time)| (Some(got), Some(time)))?,
            Some(Login::Password(credentials)) => (Some(credentials.clone()), None),
            None => (None, None),
        };
        let Challenge::Bearer { realm, service, scope: asked } = &challenge else {
            return Ok(credentials.as_ref().and_then(basic).map(|header| Grant { challenge, header, renew_at }));
        };
        let actions = match scope {
            Scope::Pull => "pull",
            Scope::Push => "pull,push",
        };
        let own = format!("repository:{}:{actions}", self.reference.repository());
        let scopes = asked.iter().flat_map(|asked| asked.split_whitespace()).chain([own.as_str()]).collect();
        let (request, login) = self.token_request(realm, service.as_deref(), scopes, credentials.as_ref())?;

        let started = Instant::now();
        let response = self.follow(&request, login.as_ref()).await?;
        // OAuth answers a bad refresh token with 400.
        if matches!(response.status().as_u16(), 400 | 401 | 403) {
            return Err(self.denied(self.detail(response).await));
        }
        let what = format!("the token for {}", self.reference);
        let body = self.body(&what, self.success(&what, response).await?).await?;
        let tokenless = || self.protocol("has a token service that answers without a token");
        let token: Token = serde_json::from_slice(&body).map_err(|_| tokenless())?;
        let text = [token.token, token.access_token].into_iter().flatten().find(|text| !text.is_empty());
        let header = text.and_then(|text| secret(format!("Bearer {text}"))).ok_or_else(tokenless)?;
        let seconds = token.expires_in.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_TOKEN_SECONDS);
        let renew_at = started + Duration::from_secs(seconds.min(MAX_TOKEN_SECONDS)).mul_f64(0.9);
        Ok(Some(Grant { challenge, header, renew_at: Some(renew_at) }))
    }

    fn token_request(
        &self,
        realm: &str,
        service: Option<&str>,
        scopes: BTreeSet<&str>,
        credentials: Option<&Credentials>,
    ) -> Result<(Request, Option<HeaderValue>)> {
        let unusable = |cause| self.protocol(format!("names the token service {:?}, {cause}", printable(realm)));
        let mut url = Url::parse(realm).map_err(|_| unusable("which is not a URL"))?;
        if url.scheme() != "https" && url.scheme() != self.base.scheme() {
            return Err(unusable("which does not use HTTPS, so no credentials are sent to it"));
        }
        let service = service.map(|service| ("service", service));
        if let Some(login) = credentials.filter(|login| login.username == IDENTITY_TOKEN) {
            let mut form = url.clone();
            form.query_pairs_mut().clear().extend_pairs(service).extend_pairs([
                ("grant_type", "refresh_token"),
                ("refresh_token", &login.password),
                ("client_id", env!("CARGO_PKG_NAME")),
                ("scope", &Vec::from_iter(scopes).join(" ")),
            ]);
            let form = form.query().unwrap_or_default().to_owned();
            return Ok((Request::new(Method::POST, url).bytes("application/x-www-form-urlencoded", form), None));
        }
        url.query_pairs_mut().extend_pairs(service).extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
        Ok((Request::new(Method::GET, url), credentials.and_then(basic)))
    }
}

#[cfg(test)]
mod tests {
    use crate::Client;

    #[test]
    fn an_https_registry_cannot_name_a_plain_token_service() {
        let client = Client::new(vec!["auth.test".into()]).unwrap();
        let repository = client.repository(&"registry.test/a".parse().unwrap(), None);
        for realm in ["http://auth.test/", "http://127.0.0.1/", "file:///token"] {
            let error = repository.token_request(realm, None, [].into(), None).err().unwrap();
            assert!(error.to_string().contains("does not use HTTPS"), "{error}");
        }
        assert!(repository.token_request("https://auth.test/", None, [].into(), None).is_ok());
    }
}
