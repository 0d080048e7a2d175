//! Streams the files of builds and volumes.

use std::time::Duration;

use aenv_api_types as api;
use aenv_volumes::Ownership;
use futures_util::StreamExt;
use http::StatusCode;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;
use tokio_util::io::{ReaderStream, StreamReader};

use super::volume_content::{Intent, entry_view};
use super::{Local, refuse_node_choice};
use crate::control::{Answer, ApiError, Caller, Download, Transfers, Upload};

const PIECE_BYTES: usize = 512 << 10;
/// An upload reserves space in its volume, so one that has gone silent is ended.
const UPLOAD_IDLE_LIMIT: Duration = Duration::from_secs(300);

#[async_trait::async_trait]
impl Transfers for Local {
    async fn upload_files(&self, _: &Caller, request: api::UploadFiles, upload: Upload) -> Answer<()> {
        refuse_node_choice(&request.query)?;
        let expired = || {
            ApiError::new(StatusCode::FORBIDDEN, "the upload link is unknown or older than an hour; ask for a new one")
        };
        let target = self.upload_links.find(&request.token).ok_or_else(expired)?;
        self.node
            .templates
            .files
            .save(&target.team, &target.template, &target.hash, StreamReader::new(upload.content))
            .await?;
        Ok(())
    }

    async fn read_volume_file(&self, caller: &Caller, request: api::ReadVolumeFile) -> Answer<Download> {
        let target = self.volume_target(caller, &request.id, &request.query.path, Intent::Find)?;
        let (file, size) = target.run(|volume, path| volume.read(&path)).await?;
        let content = ReaderStream::with_capacity(tokio::fs::File::from_std(file).take(size), PIECE_BYTES).boxed();
        Ok(Download { size, content })
    }

    async fn write_volume_file(
        &self,
        caller: &Caller,
        request: api::WriteVolumeFile,
        upload: Upload,
    ) -> Answer<api::VolumeEntry> {
        let (api::NewPathQuery { path, uid, gid, mode, force }, Upload { expected_bytes, mut content }) =
            (request.query, upload);
        let (ownership, force) = (Ownership { uid, gid, mode }, force == Some(true));
        let target = self.volume_target(caller, &request.id, &path, Intent::Create { force })?;
        let mut file = target.run(move |volume, path| volume.upload(path, ownership, force, expected_bytes)).await?;
        let silent = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the upload has sent nothing for 5 minutes");
        let mut piece = Vec::new();
        while let Some(data) = timeout(UPLOAD_IDLE_LIMIT, content.next()).await.map_err(silent)? {
            let data = data.map_err(|error| ApiError::bad_request(format!("cannot read the body: {error}")))?;
            piece.extend_from_slice(&data);
            if piece.len() >= PIECE_BYTES {
                (file, piece) = target.run(move |_, _| file.append(&piece).map(|()| (file, piece))).await?;
                piece.clear();
            }
        }
        target.run(move |_, _| file.append(&piece).and_then(|()| file.finish())).await.map(entry_view)
    }
}
