//! Who makes a call, and what comes with it besides the operation.

use aenv_api_types::{Access, IDEMPOTENCY_HEADER};
use aenv_orchestrator::Team;
use http::{HeaderMap, StatusCode, header};

use super::{Answer, ApiError};

#[derive(Clone)]
pub enum Credential {
    None,
    /// A valid API key of this team, or of the operator.
    Key(Team),
    /// A bearer token, which has not been checked against any volume yet.
    VolumeToken(String),
}

#[derive(Clone)]
pub struct Caller {
    pub credential: Credential,
    /// It is checked by the operations that use it.
    pub idempotency_key: Option<String>,
    /// The request's headers. A gateway passes on the key, the request's id and the trace context from them.
    pub headers: HeaderMap,
    /// Whether the request came over TLS.
    pub is_encrypted: bool,
    /// Narrows a listing of sandboxes to this one. Only a gateway asks for that.
    pub only_sandbox: Option<String>,
}

/// The request extension from which REST fills [`Caller::only_sandbox`].
#[derive(Clone)]
pub struct OnlySandbox(pub String);

/// The request extension that marks a call from a gateway.
#[derive(Clone)]
pub struct Forwarded;

impl Caller {
    pub fn new(credential: Credential, headers: HeaderMap) -> Self {
        let key = headers.get(IDEMPOTENCY_HEADER).map(|key| String::from_utf8_lossy(key.as_bytes()).into_owned());
        Self { credential, idempotency_key: key, headers, is_encrypted: false, only_sandbox: None }
    }

    pub fn team(&self) -> Answer<&Team> {
        match &self.credential {
            Credential::Key(team) => Ok(team),
            Credential::None | Credential::VolumeToken(_) => {
                Err(ApiError::new(StatusCode::UNAUTHORIZED, "this needs an API key"))
            }
        }
    }

    /// Refuses a caller who may not make such a call. Only the node that has a volume can check access to its content.
    pub fn require(&self, access: Access) -> Answer<()> {
        match access {
            Access::Anyone | Access::VolumeToken => Ok(()),
            Access::Team => self.team().map(drop),
            Access::Operator => match self.team()? {
                team if team.is_operator() => Ok(()),
                team => Err(ApiError::new(
                    StatusCode::FORBIDDEN,
                    format!("this needs the operator's key, not team {team}'s"),
                )),
            },
        }
    }

    /// The scheme and host at which the caller has reached this server.
    pub fn base_url(&self) -> Answer<String> {
        let text = |name: &str| self.headers.get(name).and_then(|value| value.to_str().ok());
        let host = text(header::HOST.as_str()).ok_or_else(|| ApiError::bad_request("the Host header is missing"))?;
        let scheme = if self.is_encrypted || text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
        Ok(format!("{scheme}://{host}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_credential_opens_only_its_operations() {
        let opens = |credential: Credential| {
            let caller = Caller::new(credential, HeaderMap::new());
            [Access::Anyone, Access::Team, Access::Operator].map(|access| caller.require(access).is_ok())
        };
        assert_eq!(opens(Credential::None), [true, false, false]);
        assert_eq!(opens(Credential::VolumeToken("token".into())), [true, false, false]);
        assert_eq!(opens(Credential::Key(Team::named("red").unwrap())), [true, true, false]);
        assert_eq!(opens(Credential::Key(Team::Operator)), [true, true, true]);
    }
}
