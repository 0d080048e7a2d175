//! Registry logins, and reading them from Docker's configuration.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::documents::without_bom;
use crate::error::{Error, Result, printable};
use crate::reference::{DOCKER_HUB, canonical_registry};

/// Docker's user name for a password that is an OAuth refresh token.
pub(crate) const IDENTITY_TOKEN: &str = "<token>";
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// An access key of AWS, which gets passwords for the ECR registries of one region.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AwsKey {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub region: String,
}

impl fmt::Debug for AwsKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("AwsKey").field("access_key_id", &self.access_key_id).finish_non_exhaustive()
    }
}

/// The credentials with which a client authenticates.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Login {
    Password(Credentials),
    Aws(AwsKey),
}

impl Login {
    /// The part of the login that an error message may show.
    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Password(credentials) => &credentials.username,
            Self::Aws(key) => &key.access_key_id,
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, Auth>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Auth {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// The path of Docker's configuration: `$DOCKER_CONFIG/config.json`, or else `~/.docker/config.json`.
pub fn default_docker_config() -> Option<PathBuf> {
    let chosen = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json"))
}

/// Looks up a registry's login as Docker does. It asks the helper in `credHelpers`, or else the one in `credsStore`,
/// and then looks in `auths`. A missing file gives `None`. This call blocks.
pub fn docker_credentials(config: &Path, registry: &str) -> Result<Option<Credentials>> {
    look_up(config, registry, "docker-credential-")
}

pub(crate) fn look_up(path: &Path, registry: &str, helper_prefix: &str) -> Result<Option<Credentials>> {
    let unreadable = |cause| Error::DockerConfig { path: path.to_owned(), cause };
    let registry = canonical_registry(registry).ok_or_else(|| Error::NotARegistry(printable(registry)))?;
    let text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| unreadable(error.to_string()))?,
    };
    if without_bom(&text).trim_ascii().is_empty() {
        return Ok(None);
    }
    // The error omits the parser's own message, because that may quote a secret.
    let config: DockerConfig = serde_json::from_slice(without_bom(&text)).map_err(|error| {
        unreadable(format!("it is not Docker's JSON at line {}, column {}", error.line(), error.column()))
    })?;

    let helper = entry(config.cred_helpers, &registry).or(config.creds_store).filter(|name| !name.is_empty());
    if let Some(helper) = helper {
        let program = format!("{helper_prefix}{helper}");
        let server = if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { &registry };
        let found = ask(&program, server).map_err(|cause| unreadable(format!("{program} failed: {cause}")))?;
        if found.is_some() {
            return Ok(found);
        }
    }

    let login = entry(config.auths, &registry).unwrap_or_default();
    if !login.identitytoken.is_empty() {
        return Ok(Some(Credentials { username: IDENTITY_TOKEN.to_owned(), password: login.identitytoken }));
    }
    if !login.auth.is_empty() {
        let malformed = || unreadable(format!("the auth of {registry} is not user:password in base64"));
        return decode(&login.auth).map(Some).ok_or_else(malformed);
    }
    Ok((!login.username.is_empty()).then_some(Credentials { username: login.username, password: login.password }))
}

fn entry<T>(entries: Option<BTreeMap<String, T>>, registry: &str) -> Option<T> {
    let mut entries = entries?;
    let host = |key: &str| canonical_registry(key.split_once("://").map_or(key, |(_, rest)| rest).split('/').next()?);
    let exact = entries.remove(if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry });
    exact.or_else(|| Some(entries.into_iter().find(|(key, _)| host(key).as_deref() == Some(registry))?.1))
}

/// Decodes `user:password` from base64.
pub(crate) fn decode(auth: &str) -> Option<Credentials> {
    let pair = String::from_utf8(STANDARD_NO_PAD.decode(auth.trim().trim_end_matches('=')).ok()?).ok()?;
    let (username, password) = pair.split_once(':')?;
    Some(Credentials { username: username.to_owned(), password: password.to_owned() })
}

fn ask(program: &str, server: &str) -> io::Result<Option<Credentials>> {
    // The name is far smaller than a pipe's buffer, so writing it before the helper runs cannot block.
    let (input, mut writer) = io::pipe()?;
    writer.write_all(server.as_bytes())?;
    drop(writer);
    let output = Command::new(program).arg("get").stdin(Stdio::from(input)).output()?;
    if !output.status.success() {
        let said = printable(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        return if said.contains("credentials not found") { Ok(None) } else { Err(io::Error::other(said)) };
    }
    let answer: HelperAnswer = serde_json::from_slice(&output.stdout)
        .map_err(|_| io::Error::other("its answer has no Username and Secret"))?;
    Ok((!answer.secret.is_empty()).then_some(Credentials { username: answer.username, password: answer.secret }))
}
