//! The calls that build a template.

use std::fs::File;

use aenv_api_types::{
    BuildLogQuery, BuildStatus, GetBuildStatus, GetUploadLink, NewBuild, Recipe, RequestBuild, ReservedBuild,
    StartBuild, UploadLink,
};
use reqwest::header::CONTENT_LENGTH;
use tokio::io::AsyncReadExt;

use super::{Api, WORK_LIMIT, send};
use crate::error::Result;

const UPLOAD_CHUNK: usize = 256 << 10;
pub const LOG_PAGE: usize = 100;

impl Api {
    pub async fn new_build(&self, body: NewBuild) -> Result<ReservedBuild> {
        self.call(RequestBuild { body }).await
    }

    pub async fn upload_link(&self, build: &ReservedBuild, hash: &str) -> Result<UploadLink> {
        self.call(GetUploadLink { id: build.template_id.clone(), hash: hash.to_owned() }).await
    }

    /// Uploads a file, and calls `progress` with the bytes sent so far. The link itself authorizes the upload, so the
    /// client does not send the API key.
    pub async fn upload(&self, url: &str, file: File, progress: impl Fn(u64) + Send + 'static) -> Result<()> {
        let length = file.metadata()?.len();
        let start = (tokio::fs::File::from_std(file), 0, progress);
        let chunks = futures_util::stream::try_unfold(start, async |(mut file, sent, progress)| {
            progress(sent);
            let mut chunk = Vec::with_capacity(UPLOAD_CHUNK);
            let count = file.read_buf(&mut chunk).await? as u64;
            std::io::Result::Ok((count > 0).then_some((chunk, (file, sent + count, progress))))
        });
        let request = self.client.put(url).header(CONTENT_LENGTH, length);
        send(request.body(reqwest::Body::wrap_stream(chunks))).await.map(drop)
    }

    pub async fn start_build(&self, build: &ReservedBuild, body: Recipe) -> Result<()> {
        let start = StartBuild { id: build.template_id.clone(), build: build.build_id.clone(), body };
        self.call_within(WORK_LIMIT, start).await
    }

    /// Returns the build's status with up to [`LOG_PAGE`] log entries, skipping the first `logs_offset`.
    pub async fn build_status(&self, build: &ReservedBuild, logs_offset: usize) -> Result<BuildStatus> {
        let query = BuildLogQuery { logs_offset: Some(logs_offset), limit: Some(LOG_PAGE) };
        self.call(GetBuildStatus { id: build.template_id.clone(), build: build.build_id.clone(), query }).await
    }
}
