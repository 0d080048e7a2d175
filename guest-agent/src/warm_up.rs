//! Sends the agent real requests: before a template's snapshot, so that every page they touch is already in memory, and
//! after it, so that the host sees which pages those are or maps them ahead of use.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::connect::STREAM_TYPE;
use aenv_proto::guest::{ENVD_PORT, INTERPRETER_PORT};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::Request;
use hyper::http::request::Builder;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpSocket;

use crate::accounts::{AccountError, Accounts};
use crate::envd::{connect, process_log};
use crate::error::{Context, OsError, blocking};
use crate::sandbox::Settings;
use crate::{paths, shell, uplink};

const MAX_ANSWER_BYTES: usize = 16 << 20;
/// Ends a login script that never returns, with room for a slow one under emulation.
const COMMAND_TIMEOUT_MS: u32 = 60_000;
const EXERCISE_TIMEOUT: Duration = Duration::from_secs(90);

/// Uses the parts of bash that login files do, and then gives back the pids that it has taken.
const REHEARSAL: &str = r#"
    f() { case $1 in /*) [[ -r $1 ]] && text=$(<"$1") ;; esac; }
    for file in /.aenv/*.sh /etc/profile /etc/profile.d/*; do f "$file"; done </dev/null &>/dev/null
    trap : DEBUG; eval 'words=("${text#* }" "$PWD")'; trap - DEBUG
    (exec "$BASH" --norc -c :)
    echo rehearsed
    echo $(($$ - 1)) >/proc/sys/kernel/ns_last_pid"#;
/// The user `0`, as the `Authorization` header names one.
const AS_ROOT: &str = "Basic MDo=";

const JSON: &str = "application/json";
const FILE: &str = "/files?path=/tmp/.aenv-exercise";
const FORM_TYPE: &str = "multipart/form-data; boundary=b";
const FORM: &str = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"f\"\r\n\r\ntext\r\n--b--\r\n";

#[derive(Debug, thiserror::Error)]
pub enum WarmUpError {
    #[error(transparent)]
    Os(#[from] OsError),
    #[error("the image's USER cannot run commands: {0}")]
    User(#[from] AccountError),
}

pub async fn envd(settings: Arc<Settings>) -> Result<(), WarmUpError> {
    let image = settings.clone();
    let has_bash = blocking(move || -> Result<bool, WarmUpError> {
        Accounts::read()?.user(image.default_user())?;
        // An image may name a WORKDIR that none of its layers holds. Container runtimes create it.
        if let Some(workdir) = image.workdir().filter(|workdir| workdir.starts_with('/')) {
            paths::make_folder(workdir, None).context(format_args!("create the image's WORKDIR {workdir}"))?;
        }
        for volume in image.volumes() {
            // The image still runs commands if it has a file there.
            if let Err(error) = paths::make_folder(volume, None) {
                eprintln!("aenv-guest-agent: cannot create the image's VOLUME {volume}: {error}");
            }
        }
        Ok(shell::image_has_bash())
    })
    .await?;

    let client = Client(settings.access_token.as_deref().unwrap_or_default());
    // Login scripts written for another shell are left for a user's first command to run.
    let arguments: &[&str] = if has_bash { &["-l", "-c", "true"] } else { &["-c", "true"] };
    // The first round loads code and data, and the second runs the paths that find them loaded. The responses do not
    // matter.
    for _ in 0..2 {
        client.bash(arguments).await?;
        client.send(ENVD_PORT, Request::post("/filesystem.Filesystem/Stat"), JSON, r#"{"path":"/"}"#).await?;
    }
    Ok(())
}

/// What the image's programs answer does not matter, and neither does running out of time.
pub async fn exercise(settings: &Settings) -> Result<(), OsError> {
    let client = Client(settings.access_token.as_deref().unwrap_or_default());
    let first_uses = async {
        client.send(ENVD_PORT, Request::post(FILE), FORM_TYPE, FORM).await?;
        client.send(ENVD_PORT, Request::get(FILE), JSON, "").await?;
        client.bash(&["-l", "-c", "true"]).await?;
        client.bash(&["-l", "-c", "python3 -c pass"]).await?;
        if settings.has_interpreter() {
            client.send(INTERPRETER_PORT, Request::post("/execute"), JSON, r#"{"code":"print(1); 1 + 1"}"#).await?;
        }
        Ok(())
    };
    tokio::time::timeout(EXERCISE_TIMEOUT, first_uses).await.unwrap_or(Ok(()))
}

/// Runs none of the image's login files, because those may change anything.
pub async fn rehearse(settings: &Settings) -> Result<(), OsError> {
    let (client, log) = (Client(settings.access_token.as_deref().unwrap_or_default()), process_log::log());
    let process =
        json!({"cmd": shell::BASH, "args": ["--norc", "-c", REHEARSAL], "envs": {"BASH_ENV": ""}, "cwd": "/"});
    let request = Request::post("/process.Process/Start").header("authorization", AS_ROOT);
    client
        .send(ENVD_PORT, request, STREAM_TYPE, connect::message(&json!({"process": process, "stdin": false})))
        .await?;
    process_log::reset_to(log);
    Ok(())
}

/// Holds the access token.
struct Client<'a>(&'a str);

impl Client<'_> {
    async fn bash(&self, arguments: &[&str]) -> Result<(), OsError> {
        let start = connect::message(&json!({"process": {"cmd": shell::BASH, "args": arguments}, "stdin": false}));
        self.send(ENVD_PORT, Request::post("/process.Process/Start"), STREAM_TYPE, start).await
    }

    /// Returns once the connection has closed. An answer that is too long or breaks off is not a failure.
    async fn send(&self, port: u16, request: Builder, kind: &str, body: impl Into<Bytes>) -> Result<(), OsError> {
        let action = format!("warm up {}", request.uri_ref().map_or("", |uri| uri.path()));
        let request = request
            .header("host", "localhost")
            .header("content-type", kind)
            .header("connect-timeout-ms", COMMAND_TIMEOUT_MS)
            .header("x-access-token", self.0)
            .body(Full::new(body.into()));
        let exchange = async {
            let stream = uplink::within(TcpSocket::new_v4)?.connect((Ipv4Addr::LOCALHOST, port).into()).await?;
            let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            let answer = async move {
                let response = sender.send_request(request?).await?;
                let _ = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
                Ok::<(), axum::BoxError>(())
            };
            tokio::join!(answer, connection).0
        };
        exchange.await.map_err(io::Error::other).context(action)
    }
}
