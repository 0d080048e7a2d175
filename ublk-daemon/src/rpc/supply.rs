//! The gRPC service `Supply`, through which the server delivers chunks.

use std::pin::Pin;
use std::sync::Arc;

use aenv_proto::daemon::supply_server::{Supply, SupplyServer};
use aenv_proto::daemon::{self as wire, BlobChunks, Chunks, Empty, SUPPLY_SOCKET};
use aenv_service::tasks;
use futures_util::{Stream, StreamExt};
use tonic::{Request, Response, Status};

use super::socket::listen;
use super::status::{RpcResult, blocking};
use crate::error::{Context, Error, Result};
use crate::ids::BlobId;
use crate::settings::Folders;
use crate::storage::cache::Key;
use crate::storage::store::BlobStore;

/// This is twice the largest delivery.
const MAX_MESSAGE: u32 = 32 << 20;
const CONNECTION_WINDOW: u32 = 256 << 20;
const THREADS: usize = 2;
const WRITERS: usize = 16;
/// The most queued requests that go into one message.
const BATCH: usize = 256;

/// Serves until the process exits. The service has its own runtime, as every thread of the main one may be waiting for
/// a chunk.
pub fn start(store: Arc<BlobStore>, folders: &Folders, server_uid: u32) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(THREADS)
        .max_blocking_threads(WRITERS)
        .thread_name("supply")
        // Memory reclaim in these threads must not wait for a disk that waits for them.
        .on_thread_start(|| _ = rustix::process::configure_io_flusher_behavior(true))
        .enable_all()
        .build()
        .context(|| "start the runtime of the supply service")?;
    let runtime = Box::leak(Box::new(runtime));
    let _entered = runtime.enter();
    let service = SupplyServer::new(Service(store)).max_decoding_message_size(MAX_MESSAGE as usize);
    let serving = super::grpc_server()
        .initial_stream_window_size(MAX_MESSAGE)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(1 << 20)
        .serve_with_incoming(service, listen(folders, server_uid, SUPPLY_SOCKET)?.map(Ok::<_, Error>));
    tasks::spawn_essential("supply", async move {
        if let Err(error) = serving.await {
            tracing::error!("no chunk can be supplied any more: {error}");
        }
    });
    Ok(())
}

struct Service(Arc<BlobStore>);

fn by_blob(mut keys: Vec<Key>) -> Chunks {
    keys.sort_unstable();
    keys.dedup();
    let of_blob = |keys: &[Key]| BlobChunks {
        id: hex::encode(keys[0].blob),
        numbers: keys.iter().map(|key| key.number).collect(),
    };
    Chunks { blobs: keys.chunk_by(|a, b| a.blob == b.blob).map(of_blob).collect() }
}

fn parse(chunks: Option<BlobChunks>) -> Result<(BlobId, Vec<u32>)> {
    let BlobChunks { id, numbers } = chunks.unwrap_or_default();
    Ok((id.try_into()?, numbers))
}

impl Service {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&BlobStore) -> Result<T> + Send + 'static,
    ) -> RpcResult<T> {
        let store = self.0.clone();
        blocking(move || work(&store)).await
    }
}

#[tonic::async_trait]
impl Supply for Service {
    type WantsStream = Pin<Box<dyn Stream<Item = std::result::Result<Chunks, Status>> + Send>>;

    async fn wants(&self, _: Request<Empty>) -> RpcResult<Self::WantsStream> {
        let stream = futures_util::stream::unfold(self.0.cache.subscribe(), |mut wants| async move {
            let mut batch = Vec::new();
            (wants.recv_many(&mut batch, BATCH).await > 0).then(|| (Ok(by_blob(batch.concat())), wants))
        });
        Ok(Response::new(Box::pin(stream)))
    }

    async fn deliver(&self, request: Request<wire::Delivery>) -> RpcResult<Empty> {
        let wire::Delivery { chunks, data } = request.into_inner();
        let (id, numbers) = parse(chunks)?;
        let size = move |store: &BlobStore, id: &BlobId| store.remote(id).map(|blob| blob.size());
        self.blocking(move |store| store.cache.deliver(&id, size(store, &id), &numbers, &data).map(|()| Empty {})).await
    }

    async fn report(&self, request: Request<wire::Failure>) -> RpcResult<Empty> {
        let wire::Failure { chunks, cause, permanent } = request.into_inner();
        let (id, numbers) = parse(chunks)?;
        self.0.cache.report(&id, &numbers, &cause, permanent);
        Ok(Response::new(Empty {}))
    }

    async fn lacking(&self, request: Request<Chunks>) -> RpcResult<Chunks> {
        self.blocking(|store| {
            let mut blobs = Vec::new();
            for BlobChunks { id, mut numbers } in request.into_inner().blobs {
                let Some(blob) = store.remote(&id.clone().try_into()?) else { continue };
                store.cache.retain_missing(blob, &mut numbers);
                blobs.extend((!numbers.is_empty()).then_some(BlobChunks { id, numbers }));
            }
            Ok(Chunks { blobs })
        })
        .await
    }

    async fn describe_cache(&self, _: Request<Empty>) -> RpcResult<wire::Cache> {
        Ok(Response::new(self.0.cache.describe()))
    }
}

#[cfg(test)]
mod tests {
    use aenv_proto::daemon::supply_client::SupplyClient;

    use super::*;
    use crate::storage::cache::tests::noise;

    #[tokio::test]
    async fn a_read_is_asked_for_on_the_socket_and_served_by_the_largest_delivery() {
        let (dir, id, data) = (tempfile::tempdir().unwrap(), BlobId::fresh(), noise(16 << 20));
        let store = Arc::new(BlobStore::for_test(dir.path()));
        store.mark_remote(&[(id.clone(), data.len() as u64)]).unwrap();
        let folders = Folders { state_dir: dir.path().into(), run_dir: dir.path().into() };
        start(store.clone(), &folders, rustix::process::geteuid().as_raw()).unwrap();
        let mut client =
            SupplyClient::connect(format!("unix://{}/{SUPPLY_SOCKET}", dir.path().display())).await.unwrap();
        let chunks = |numbers: std::ops::Range<u32>| BlobChunks { id: id.to_string(), numbers: numbers.collect() };
        let last = || Chunks { blobs: vec![chunks(255..256)] };

        let (mut wants, wanted) = (client.wants(Empty {}).await.unwrap().into_inner(), id.clone());
        let read = tokio::task::spawn_blocking(move || store.read_range(&wanted, 255 << 16, 100).unwrap().data);
        assert_eq!(wants.message().await.unwrap().unwrap(), last());
        assert_eq!(client.lacking(last()).await.unwrap().into_inner(), last());
        client.deliver(wire::Delivery { chunks: Some(chunks(0..256)), data: data.clone() }).await.unwrap();
        assert_eq!(read.await.unwrap(), data[255 << 16..][..100]);
        assert_eq!(client.lacking(last()).await.unwrap().into_inner(), Chunks::default());
        let cache = client.describe_cache(Empty {}).await.unwrap().into_inner();
        assert!((15 << 20..=cache.limit_bytes).contains(&cache.used_bytes));
    }
}
