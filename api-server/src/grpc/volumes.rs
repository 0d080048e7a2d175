//! The calls about volumes and their content.

use aenv_api_types::{self as api, Operation};
use aenv_proto::public as pb;
use aenv_proto::public::volume_entry::Kind;
use futures_util::{StreamExt, stream};
use tonic::{Status, Streaming};

use super::client::Client;
use super::fields::{exact_time, missing, required};
use super::{Answer, MessageStream, from_items, uploads};
use crate::control::Download;

fn id(volume_id: String) -> Answer<String> {
    required("volume_id", volume_id)
}

fn volume(api::Volume { volume_id, name, token, domain }: api::Volume) -> pb::Volume {
    pb::Volume { volume_id, name, token, domain }
}

fn entry(entry: api::VolumeEntry) -> pb::VolumeEntry {
    let api::VolumeEntry { name, kind, path, size, mode, uid, gid, atime, mtime, ctime, target } = entry;
    let kind = match kind {
        api::VolumeEntryKind::File => Kind::File,
        api::VolumeEntryKind::Directory => Kind::Directory,
        api::VolumeEntryKind::Symlink => Kind::Symlink,
        api::VolumeEntryKind::Unknown => Kind::Other,
    };
    pb::VolumeEntry {
        name,
        path,
        kind: kind.into(),
        size,
        uid,
        gid,
        mode,
        accessed_at: Some(exact_time(atime)),
        modified_at: Some(exact_time(mtime)),
        changed_at: Some(exact_time(ctime)),
        target: target.unwrap_or_default(),
    }
}

/// Returns the volume's id, and the path in it.
fn existing_path(pb::VolumePath { volume_id, path }: pb::VolumePath) -> Answer<(String, api::PathQuery)> {
    Ok((id(volume_id)?, api::PathQuery { path: required("path", path)? }))
}

/// Returns the volume's id, and what to make in it.
fn new_path(request: pb::NewVolumeEntry) -> Answer<(String, api::NewPathQuery)> {
    let pb::NewVolumeEntry { volume_id, path, ownership, force } = request;
    let pb::Ownership { uid, gid, mode } = ownership.unwrap_or_default();
    Ok((id(volume_id)?, api::NewPathQuery { path: required("path", path)?, uid, gid, mode, force: Some(force) }))
}

pub async fn create(client: Client, pb::CreateVolumeRequest { name }: pb::CreateVolumeRequest) -> Answer<pb::Volume> {
    client.call(api::CreateVolume { body: api::NewVolume { name } }).await.map(volume)
}

pub async fn get(client: Client, pb::VolumeRequest { volume_id }: pb::VolumeRequest) -> Answer<pb::Volume> {
    client.call(api::GetVolume { id: id(volume_id)? }).await.map(volume)
}

pub async fn list(
    client: Client,
    pb::ListVolumesRequest {}: pb::ListVolumesRequest,
) -> Answer<pb::ListVolumesResponse> {
    let listed = |api::ListedVolume { volume_id, name }| pb::Volume {
        volume_id,
        name,
        token: String::new(),
        domain: String::new(),
    };
    Ok(pb::ListVolumesResponse { volumes: client.call(api::ListVolumes {}).await?.into_iter().map(listed).collect() })
}

pub async fn delete(client: Client, pb::VolumeRequest { volume_id }: pb::VolumeRequest) -> Answer<()> {
    client.call(api::DeleteVolume { id: id(volume_id)? }).await
}

pub async fn stat(client: Client, request: pb::VolumePath) -> Answer<pb::VolumeEntry> {
    let (id, query) = existing_path(request)?;
    client.call(api::GetVolumePath { id, query }).await.map(entry)
}

pub async fn list_directory(
    client: Client,
    request: pb::ListDirectoryRequest,
) -> Answer<MessageStream<pb::VolumeEntry>> {
    let pb::ListDirectoryRequest { volume_id, path, depth } = request;
    let (id, query) = (id(volume_id)?, api::DirectoryQuery { path: required("path", path)?, depth });
    Ok(from_items(client.call(api::ListVolumeDirectory { id, query }).await?, entry))
}

pub async fn make_directory(client: Client, request: pb::NewVolumeEntry) -> Answer<pb::VolumeEntry> {
    let (id, query) = new_path(request)?;
    client.call(api::MakeVolumeDirectory { id, query }).await.map(entry)
}

pub async fn set_ownership(client: Client, request: pb::SetOwnershipRequest) -> Answer<pb::VolumeEntry> {
    let pb::SetOwnershipRequest { volume_id, path, ownership } = request;
    let (id, query) = existing_path(pb::VolumePath { volume_id, path })?;
    let pb::Ownership { uid, gid, mode } = ownership.ok_or_else(|| missing("ownership"))?;
    client.call(api::UpdateVolumePath { id, query, body: api::PathUpdate { uid, gid, mode } }).await.map(entry)
}

pub async fn remove(client: Client, request: pb::VolumePath) -> Answer<()> {
    let (id, query) = existing_path(request)?;
    client.call(api::RemoveVolumePath { id, query }).await
}

pub async fn upload(client: Client, mut requests: Streaming<pb::VolumeUploadRequest>) -> Answer<pb::VolumeEntry> {
    let Some(pb::VolumeUploadRequest { file: Some(file), data }) = requests.message().await? else {
        return Err(Status::invalid_argument("the first message must have `file`"));
    };
    let (id, query) = new_path(file)?;
    let later = requests.map(|request| match request? {
        pb::VolumeUploadRequest { file: None, data } => Ok(data),
        pb::VolumeUploadRequest { file: Some(_), .. } => {
            Err(Status::invalid_argument("only the first message may have `file`"))
        }
    });
    let (upload, sent) = uploads::upload(data, later);
    let outcome = client
        .observed(api::WriteVolumeFile::SPEC, |plane, caller| async move {
            plane.write_volume_file(&caller, api::WriteVolumeFile { id, query }, upload).await
        })
        .await;
    sent.size().and(outcome).map(entry)
}

pub async fn download(client: Client, request: pb::VolumePath) -> Answer<MessageStream<pb::Chunk>> {
    let (id, query) = existing_path(request)?;
    let reading = client.observed(api::ReadVolumeFile::SPEC, |plane, caller| async move {
        plane.read_volume_file(&caller, api::ReadVolumeFile { id, query }).await
    });
    reading.await.map(chunks)
}

/// The stream ends well only if it has carried the whole file.
fn chunks(Download { size, content }: Download) -> MessageStream<pb::Chunk> {
    let chunks = stream::try_unfold((content, size), |(mut content, left)| async move {
        match content.next().await {
            Some(Ok(data)) => {
                let left = left.saturating_sub(data.len() as u64);
                Ok(Some((pb::Chunk { data }, (content, left))))
            }
            Some(Err(error)) => Err(Status::aborted(format!("the download was cut: {error}"))),
            None if left > 0 => Err(Status::aborted("the file shrank during the download; download it again")),
            None => Ok(None),
        }
    });
    chunks.boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_download_that_falls_short_of_its_size_fails() {
        for (size, expected) in [(3, vec![Ok(3)]), (4, vec![Ok(3), Err(tonic::Code::Aborted)])] {
            let download = chunks(Download { size, content: stream::iter([Ok("abc".into())]).boxed() });
            let sizes = download.map(|chunk| chunk.map(|chunk| chunk.data.len()).map_err(|status| status.code()));
            assert_eq!(sizes.collect::<Vec<_>>().await, expected);
        }
    }
}
