//! Sends the agent real requests before a template's snapshot, so that every page they touch is already in memory.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use aenv_proto::guest::ENVD_PORT;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::Request;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;

use crate::accounts::{AccountError, Accounts};
use crate::envd::connect;
use crate::error::{Context, OsError, blocking};
use crate::sandbox::Settings;

const MAX_ANSWER_BYTES: usize = 16 << 20;
/// Ends a login script that never returns, with room for a slow one under emulation.
const COMMAND_TIMEOUT_MS: u32 = 60_000;

#[derive(Debug, thiserror::Error)]
pub enum WarmUpError {
    #[error(transparent)]
    Os(#[from] OsError),
    #[error("the image's USER cannot run commands: {0}")]
    User(#[from] AccountError),
}

pub async fn envd(settings: Arc<Settings>) -> Result<(), WarmUpError> {
    let image = settings.clone();
    blocking(move || -> Result<(), WarmUpError> {
        Accounts::read()?.user(image.default_user())?;
        // An image may name a WORKDIR that none of its layers holds. Container runtimes create it.
        if let Some(workdir) = image.workdir().filter(|workdir| workdir.starts_with('/')) {
            std::fs::create_dir_all(workdir).context(format_args!("create the image's WORKDIR {workdir}"))?;
        }
        Ok(())
    })
    .await?;

    let token = settings.access_token.as_deref();
    let start = json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", "true"]}, "stdin": false});
    // The first round loads things and the second takes the paths that find them loaded. The answers do not matter:
    // an image without bash is still a usable one.
    for _ in 0..2 {
        post("/process.Process/Start", connect::STREAM_TYPE, token, connect::message(&start)).await?;
        post("/filesystem.Filesystem/Stat", "application/json", token, r#"{"path":"/"}"#.into()).await?;
    }
    Ok(())
}

/// Returns once the connection has closed.
async fn post(path: &str, content_type: &str, token: Option<&str>, body: Bytes) -> Result<(), OsError> {
    let exchange = async {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, ENVD_PORT)).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let request = Request::post(path)
            .header("host", "localhost")
            .header("content-type", content_type)
            .header("connect-timeout-ms", COMMAND_TIMEOUT_MS)
            .header("x-access-token", token.unwrap_or_default())
            .body(Full::new(body))?;
        let answer = async move {
            let response = sender.send_request(request).await?;
            Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await
        };
        tokio::join!(answer, connection).0.map(drop)
    };
    exchange.await.map_err(io::Error::other).context(format_args!("warm up {path}"))
}
