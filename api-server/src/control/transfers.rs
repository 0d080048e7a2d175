//! The operations that carry files, whose bytes are streamed rather than held in a request or a response.

use std::io;

use aenv_api_types::{ReadVolumeFile, UploadFiles, VolumeEntry, WriteVolumeFile};
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::{Answer, Caller};

pub type ByteStream = BoxStream<'static, io::Result<Bytes>>;

pub struct Upload {
    /// The length that the caller has announced, or 0.
    pub expected_bytes: u64,
    pub content: ByteStream,
}

pub struct Download {
    /// If a guest shortens the file meanwhile, the content falls short of this, which a client notices.
    pub size: u64,
    pub content: ByteStream,
}

/// The link's token authorizes an upload. A volume takes its token, or the API key of its owner.
#[async_trait::async_trait]
pub trait Transfers: Send + Sync {
    async fn upload_files(&self, caller: &Caller, request: UploadFiles, upload: Upload) -> Answer<()>;

    async fn read_volume_file(&self, caller: &Caller, request: ReadVolumeFile) -> Answer<Download>;

    async fn write_volume_file(&self, caller: &Caller, request: WriteVolumeFile, upload: Upload)
    -> Answer<VolumeEntry>;
}
