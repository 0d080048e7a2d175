//! The content of volumes and the files of builds. Each is on one node, and its bytes stream through the gateway.

use std::io;
use std::sync::Arc;

use aenv_api_types::{GetUploadLink, GetVolume, NodeChoice, Operation, ReadVolumeFile, UploadFiles, UploadLink};
use aenv_cluster::Key;
use axum::body::{Body, HttpBody};
use axum::http::{StatusCode, header};
use futures_util::{StreamExt, TryStreamExt};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::client::{NodeClient, decode};
use super::cluster::Cluster;
use crate::control::{Answer, ApiError, Caller, Credential, Download, Upload};

pub struct Files(pub Arc<Cluster>);

/// Sends an operation whose body is a stream. It uses the connection for traffic, so that it cannot hold up other calls.
async fn send<O: Operation>(node: &NodeClient, caller: &Caller, operation: &O, upload: Upload) -> Answer<O::Response> {
    let mut request = node.request(caller, O::SPEC, operation.encode())?.map(|_| Body::from_stream(upload.content));
    if upload.expected_bytes > 0 {
        request.headers_mut().insert(header::CONTENT_LENGTH, upload.expected_bytes.into());
    }
    decode::<O>(node.read(node.channel.send_traffic(request).await?).await?)
}

impl Files {
    /// Finds a volume's node, and the caller as that node needs it. Its routes take only the volume's token, so for a
    /// caller with an API key this fetches the token.
    async fn open_volume(&self, caller: &Caller, id: &str) -> Answer<(NodeClient, Caller)> {
        let (node, mut caller) = (self.0.home_node(Key::volume(id)).await?, caller.clone());
        if let Credential::Key(_) = caller.credential {
            let volume = node.call(&caller, &GetVolume { id: id.to_owned() }).await?;
            caller.credential = Credential::VolumeToken(volume.token);
        }
        Ok((node, caller))
    }

    pub async fn call_volume<O: Operation>(&self, caller: &Caller, id: &str, operation: &O) -> Answer<O::Response> {
        let (node, caller) = self.open_volume(caller, id).await?;
        node.call(&caller, operation).await
    }

    pub async fn write_volume<O: Operation>(
        &self,
        caller: &Caller,
        id: &str,
        operation: &O,
        upload: Upload,
    ) -> Answer<O::Response> {
        let (node, caller) = self.open_volume(caller, id).await?;
        send(&node, &caller, operation, upload).await
    }

    pub async fn read_volume(&self, caller: &Caller, request: &ReadVolumeFile) -> Answer<Download> {
        let (node, caller) = self.open_volume(caller, &request.id).await?;
        let response =
            node.channel.send_traffic(node.request(&caller, ReadVolumeFile::SPEC, request.encode())?).await?;
        let body = Body::new(node.check(response).await?.into_body());
        let size =
            body.size_hint().exact().ok_or_else(|| node.channel.disconnected("it did not give the file's size"))?;
        Ok(Download { size, content: body.into_data_stream().map_err(io::Error::other).boxed() })
    }

    /// The link leads through the gateway, and names the node that builds the template so that the upload finds it.
    pub async fn upload_link(&self, caller: &Caller, request: &GetUploadLink) -> Answer<UploadLink> {
        let node = self.0.node_for_name(caller.team()?.as_str(), &request.id).await?;
        let link = node.call(caller, request).await?;
        let (token, _) = link.parts().ok_or_else(|| node.channel.disconnected("its upload link has no token"))?;
        let url =
            format!("{}/uploads/{token}?node={}", caller.base_url()?, utf8_percent_encode(&node.id, NON_ALPHANUMERIC));
        Ok(UploadLink { url, ..link })
    }

    pub async fn upload(
        &self,
        caller: &Caller,
        UploadFiles { token, query }: UploadFiles,
        upload: Upload,
    ) -> Answer<()> {
        let incomplete = || ApiError::new(StatusCode::FORBIDDEN, "this link is not whole; ask for it again");
        let node = self.0.named_node(&query.node.ok_or_else(incomplete)?)?;
        send(&node, caller, &UploadFiles { token, query: NodeChoice::default() }, upload).await
    }
}
