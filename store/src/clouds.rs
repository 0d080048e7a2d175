//! Clients for the clouds' object stores, each set up from its cloud's variables.

use std::str::FromStr;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};

use crate::location::{is_host_label, plain_url};
use crate::{Error, Result};

const CONNECT_LIMIT: Duration = Duration::from_millis(2500);
/// Callers have their own retries, so a store that is down should be reported at once.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(50),
        max_backoff: Duration::from_millis(400),
        base: 3.0,
    },
    max_retries: 3,
    retry_timeout: Duration::from_secs(2),
};

#[derive(Clone, Copy)]
pub enum Cloud {
    Amazon,
    Google,
    Azure,
}

/// How the client uses a variable's value. object_store panics on a value that is not valid in a URL or a header.
#[derive(Clone, Copy)]
enum Use {
    Endpoint,
    HostName,
    Header,
}

impl Cloud {
    pub fn of_scheme(scheme: &str) -> Option<Self> {
        match scheme {
            "s3" => Some(Self::Amazon),
            "gs" => Some(Self::Google),
            "az" => Some(Self::Azure),
            _ => None,
        }
    }

    /// The prefix of this cloud's variables.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Amazon => "AWS_",
            Self::Google => "GOOGLE_",
            Self::Azure => "AZURE_",
        }
    }

    pub fn client(self, bucket: &str, variables: Vec<(String, String)>) -> Result<Box<dyn ObjectStore>> {
        let unusable = |error| Error::Invalid(format!("the {}* variables are not usable: {error}", self.prefix()));
        Ok(match self {
            Self::Amazon => {
                let (options, settings) = self.settings(variables, amazon_use)?;
                let builder = AmazonS3Builder::new().with_retry(RETRIES).with_client_options(options);
                let builder =
                    settings.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
                Box::new(builder.with_bucket_name(bucket).build().map_err(unusable)?)
            }
            Self::Google => {
                let (options, settings) = self.settings(variables, google_use)?;
                let builder = GoogleCloudStorageBuilder::new().with_retry(RETRIES).with_client_options(options);
                let builder =
                    settings.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
                Box::new(builder.with_bucket_name(bucket).build().map_err(unusable)?)
            }
            Self::Azure => {
                let (options, settings) = self.settings(variables, azure_use)?;
                let builder = MicrosoftAzureBuilder::new().with_retry(RETRIES).with_client_options(options);
                let builder =
                    settings.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
                Box::new(builder.with_container_name(bucket).build().map_err(unusable)?)
            }
        })
    }

    /// Validates and returns the variables that this cloud's client knows. Errors quote no value.
    fn settings<Key: FromStr>(
        self,
        variables: Vec<(String, String)>,
        use_of: fn(&Key) -> Option<Use>,
    ) -> Result<(ClientOptions, Vec<(Key, String)>)> {
        let (mut options, mut settings) = (ClientOptions::new().with_connect_timeout(CONNECT_LIMIT), Vec::new());
        for (name, value) in variables.into_iter().filter(|(name, _)| name.starts_with(self.prefix())) {
            let Ok(key) = name.to_ascii_lowercase().parse() else { continue };
            let must_be = |rule: &str| Error::Invalid(format!("{name} must be {rule}"));
            let mut value = value.trim().to_owned();
            match use_of(&key) {
                Some(_) if value.is_empty() => continue,
                Some(Use::Endpoint) => {
                    let url = plain_url(&value).filter(|url| matches!(url.scheme(), "http" | "https"));
                    let url =
                        url.ok_or_else(|| must_be("an http:// or https:// URL without credentials or a query"))?;
                    if url.scheme() == "http" {
                        options = options.with_allow_http(true);
                    }
                    value = url.as_str().trim_end_matches('/').to_owned();
                }
                Some(Use::HostName) if !is_host_label(&value) => {
                    return Err(must_be("a name that can be part of a host's"));
                }
                Some(Use::Header) if !value.bytes().all(|byte| byte.is_ascii_graphic()) => {
                    return Err(must_be("printable ASCII without spaces"));
                }
                _ => {}
            }
            settings.push((key, value));
        }
        Ok((options, settings))
    }
}

fn amazon_use(key: &AmazonS3ConfigKey) -> Option<Use> {
    match key {
        AmazonS3ConfigKey::Endpoint | AmazonS3ConfigKey::S3Endpoint => Some(Use::Endpoint),
        AmazonS3ConfigKey::Region | AmazonS3ConfigKey::DefaultRegion => Some(Use::HostName),
        AmazonS3ConfigKey::AccessKeyId | AmazonS3ConfigKey::Token => Some(Use::Header),
        _ => None,
    }
}

fn google_use(key: &GoogleConfigKey) -> Option<Use> {
    match key {
        GoogleConfigKey::BaseUrl => Some(Use::Endpoint),
        GoogleConfigKey::BearerToken => Some(Use::Header),
        _ => None,
    }
}

fn azure_use(key: &AzureConfigKey) -> Option<Use> {
    match key {
        AzureConfigKey::Endpoint => Some(Use::Endpoint),
        AzureConfigKey::AccountName => Some(Use::HostName),
        AzureConfigKey::Token => Some(Use::Header),
        _ => None,
    }
}
