//! Exchanges an AWS key for a password to Amazon's registries, which lasts 12 hours.

use std::time::{Duration, Instant, SystemTime};

use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequest;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Method, Url};
use serde::Deserialize;

use super::http::Request;
use crate::credentials::decode;
use crate::error::{Error, Result, printable};
use crate::{AwsKey, Credentials, Repository};

const MEDIA_TYPE: &str = "application/x-amz-json-1.1";
const ACTION: &str = "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken";
const NO_PARAMETERS: &str = "{}";
const MAX_LIFETIME: Duration = Duration::from_secs(12 * 3600);

#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase", default)]
struct Answer {
    authorization_data: Vec<Authorization>,
    /// The type of a refusal. Its message is left out, because that may quote the request.
    #[serde(rename = "__type")]
    exception: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Authorization {
    authorization_token: String,
    /// The expiry, in seconds since 1970.
    expires_at: Option<f64>,
}

impl Authorization {
    fn life(&self) -> Duration {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let left = self.expires_at.and_then(|end| Duration::try_from_secs_f64((end - now).max(0.0)).ok());
        left.unwrap_or(MAX_LIFETIME).min(MAX_LIFETIME)
    }
}

/// Returns ECR's URL. Also validates the key, because parts of it go into a host name and a header.
fn endpoint(key: &AwsKey) -> Result<Url> {
    let is_word =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let domain = if key.region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let url = Url::parse(&format!("https://api.ecr.{}.{domain}/", key.region)).ok();
    url.filter(|_| is_word(&key.region) && is_word(&key.access_key_id)).ok_or_else(|| {
        Error::format("the AWS credentials", "they need a key's id, and a region's name such as us-east-1")
    })
}

fn signed_request(key: &AwsKey, url: &Url) -> Result<(Request, Option<HeaderValue>)> {
    let unsigned = |cause: String| Error::format("the AWS credentials", cause);
    let mut draft = HttpRequest::new(NO_PARAMETERS.to_owned().into());
    *draft.method_mut() = Method::POST;
    *draft.uri_mut() = url.as_str().parse().map_err(|_| unsigned(format!("{url} is no endpoint")))?;
    draft.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
    draft.headers_mut().insert("x-amz-target", HeaderValue::from_static(ACTION));
    let credential =
        AwsCredential { key_id: key.access_key_id.clone(), secret_key: key.secret_access_key.clone(), token: None };
    let signer = AwsAuthorizer::new(&credential, "ecr", &key.region);
    signer.try_authorize(&mut draft, None).map_err(|error| unsigned(error.to_string()))?;

    let signature = draft.headers_mut().remove(AUTHORIZATION);
    let mut request = Request::new(Method::POST, url.clone()).bytes(MEDIA_TYPE, NO_PARAMETERS);
    for (name, value) in draft.headers().iter().filter(|(name, _)| **name != CONTENT_TYPE) {
        request = request.header(name.clone(), String::from_utf8_lossy(value.as_bytes()));
    }
    Ok((request, signature))
}

impl Repository {
    /// Returns a password, and the time at which to get the next one.
    pub(super) async fn ecr_password(&self, key: &AwsKey) -> Result<(Credentials, Instant)> {
        let usual = endpoint(key)?;
        let (request, signature) = signed_request(key, self.client.ecr_endpoint.as_ref().unwrap_or(&usual))?;
        // The host is Amazon's or the operator's choice, and within a VPC it has a private address.
        let unconfined = Self { client: self.client.unconfined(), ..self.clone() };
        let (started, response) = (Instant::now(), unconfined.follow(&request, signature.as_ref()).await?);
        let status = response.status();
        let answer: Answer = serde_json::from_slice(&self.body("ECR's answer", response).await?).unwrap_or_default();
        let refusal = format!("{status} {}", printable(&answer.exception));
        if status.is_server_error() || status.as_u16() == 429 || answer.exception.contains("Throttling") {
            let registry = self.reference.registry().to_owned();
            return Err(Error::Busy { registry, answer: format!("{refusal} for a password"), retry_after: None });
        }
        if !status.is_success() {
            return Err(self.denied(format!(" (ECR answered {refusal})")));
        }
        let password =
            |found: &Authorization| Some((decode(&found.authorization_token)?, started + found.life().mul_f64(0.9)));
        answer.authorization_data.first().and_then(password).ok_or_else(|| self.protocol("got no password from ECR"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_names_a_host_of_amazons_or_none() {
        let host = |region: &str, id: &str| {
            let key = AwsKey { access_key_id: id.into(), secret_access_key: "secret".into(), region: region.into() };
            endpoint(&key).ok().map(String::from)
        };
        assert_eq!(host("eu-west-1", "AKID").unwrap(), "https://api.ecr.eu-west-1.amazonaws.com/");
        assert_eq!(host("cn-north-1", "AKID").unwrap(), "https://api.ecr.cn-north-1.amazonaws.com.cn/");
        for (region, id) in [("", "AKID"), ("a.test/", "AKID"), ("a@b", "AKID"), ("eu-west-1", "A\nB")] {
            assert_eq!(host(region, id), None, "{region}");
        }
    }
}
