//! From an OCI image to a disk. The host checks and decompresses its layers, and a builder guest unpacks them.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use aenv_oci::{Config, Image, Layer, Reference, Tar};
use aenv_proto::daemon::Blobs;
use aenv_proto::guest::{ImageSettings, LayerOutcome, Role};
use aenv_service::tasks::{run_blocking, spawn_owned};
use sha2::{Digest, Sha256};
use tokio_util::task::AbortOnDropHandle;

use super::worker::Claim;
use super::{BuildLog, BuildWorker, CHECK_INTERVAL, Disk, Phase, Source, key, require_depth};
use crate::model::{Error, Manifest, Result, VmError, VmSize};
use crate::storage::{RemoteBlob, RemoteBlobs};
use crate::vm::{Agent, Capture};

/// An image with this label set to `true` has its Python kernel started before the snapshot.
pub const INTERPRETER_LABEL: &str = "aenv.interpreter";
/// Enough for a layer of several GiB on an emulated CPU.
const LAYER_LIMIT: Duration = Duration::from_secs(3600);
const DOWNLOADS_AHEAD: usize = 3;
const MAX_DISK_MIB: u32 = 1 << 20;
/// `mke2fs` gives a disk of 512 MiB or more an inode for so many bytes, and growing it keeps that ratio.
const BYTES_PER_INODE: u64 = 16 << 10;

/// What a converted image serves as.
#[derive(Clone, Copy)]
pub enum Mounted {
    AsRoot,
    AsDrive,
}

impl Mounted {
    /// Raise these when the builder's results change, and cached conversions are made again. Those of version 2 may
    /// have a top folder that only root can enter. The agent mends that on a root disk, but cannot on a read-only drive.
    fn conversion_version(self) -> u32 {
        match self {
            Self::AsRoot => 2,
            Self::AsDrive => 3,
        }
    }
}

/// What an image says about its commands.
pub fn settings_of(config: &Config) -> ImageSettings {
    let Config { env, user, workdir, labels, volumes, .. } = config.clone();
    let interpreter = labels.get(INTERPRETER_LABEL).is_some_and(|value| value == "true");
    ImageSettings { env, user, workdir, interpreter, mounts: Vec::new(), volumes }
}

fn short(layer: &Layer) -> String {
    layer.digest.hex()[..12].to_owned()
}

/// Doubles a disk until the data leaves a third of it free, for the file system's own needs and for the sandbox.
fn room_for(data_bytes: u64, mut size_mib: u32, limit_mib: u32) -> u32 {
    while u64::from(size_mib) << 20 < data_bytes + data_bytes / 2 && size_mib < limit_mib {
        size_mib = limit_mib.min(size_mib * 2);
    }
    size_mib
}

/// Reports how much has been read.
struct Watched<R> {
    reader: R,
    build_log: Arc<BuildLog>,
    name: String,
    bytes: (u64, u64),
}

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        self.bytes.0 += length as u64;
        self.build_log.report(&self.name, Phase::Converting, self.bytes.0, self.bytes.1);
        Ok(length)
    }
}

impl BuildWorker<'_> {
    /// The disk has the node's default size, or less if `limit_mib` is less, or more if the image needs more. So images
    /// share their layers whatever larger size is asked for later.
    pub async fn convert(
        &mut self,
        image: &Image,
        source: Source<'_>,
        mounted: Mounted,
        limit_mib: Option<u32>,
    ) -> Result<Disk> {
        require_depth(image.layers.len() + 1)?;
        if image.layers.iter().any(|layer| layer.overlaybd) {
            let rule = "in a registry, where its layers stay; push it to one";
            return match source {
                Source::Registry(origin) => self.link(image, origin).await,
                _ => Err(Error::Invalid { what: "an image in overlaybd format", rule }),
            };
        }
        let ((empty, size), limit_mib) = (self.empty_key(mounted, limit_mib), limit_mib.unwrap_or(MAX_DISK_MIB));
        // A key for the empty file system, then one for each layer with all those below it.
        let mut chain = vec![empty];
        for layer in &image.layers {
            chain.push(key("layers", (&chain[chain.len() - 1], &layer.diff_id)));
        }
        let (mut done, mut disk) = (0, None);
        for (link, key) in chain.iter().enumerate().rev() {
            if let Some(cached) = self.builder.cached(key).await? {
                (done, disk) = (link, Some(cached));
                break;
            }
        }
        for layer in &image.layers {
            self.build_log.report(&short(layer), Phase::Waiting, 0, layer.size);
        }
        if let Some(disk) = &disk {
            for (layer, link) in image.layers[..done].iter().zip(&chain[1..]) {
                self.reuse(layer, link, source, disk).await?;
            }
        }
        let outcome = self.convert_rest(&image.layers[done..], &chain[done..], source, disk, size, limit_mib).await;
        let disk = self.or_dismiss(outcome).await?;
        self.leave().await;
        Ok(disk)
    }

    /// Returns a file system with nothing in it.
    pub async fn empty_disk(&mut self, limit_mib: Option<u32>) -> Result<Disk> {
        let (key, size) = self.empty_key(Mounted::AsRoot, limit_mib);
        let outcome = self.format(&key, size).await;
        let disk = self.or_dismiss(outcome).await?;
        self.leave().await;
        Ok(disk)
    }

    fn empty_key(&self, mounted: Mounted, limit_mib: Option<u32>) -> (String, VmSize) {
        let disk_mib = self.builder.size.disk_mib.min(limit_mib.unwrap_or(MAX_DISK_MIB));
        (key("layers", (mounted.conversion_version(), disk_mib)), VmSize { disk_mib, ..self.builder.size })
    }

    /// `chain` starts with the key of `disk`, which is missing only if it is the empty one.
    async fn convert_rest(
        &mut self,
        layers: &[Layer],
        chain: &[String],
        source: Source<'_>,
        disk: Option<Disk>,
        size: VmSize,
        limit_mib: u32,
    ) -> Result<Disk> {
        let mut disk = match disk {
            Some(disk) => disk,
            None => self.format(&chain[0], size).await?,
        };
        let mut downloads: Vec<Option<AbortOnDropHandle<Result<Tar>>>> = layers.iter().map(|_| None).collect();
        for (number, (layer, key)) in layers.iter().zip(&chain[1..]).enumerate() {
            let _making = match self.claim(key, Some(CHECK_INTERVAL)).await? {
                Claim::Cached(cached) => {
                    (disk, downloads[number]) = (cached, None);
                    self.reuse(layer, key, source, &disk).await?;
                    continue;
                }
                Claim::Missing(making) => making,
            };
            for (download, layer) in downloads.iter_mut().zip(layers).skip(number).take(DOWNLOADS_AHEAD) {
                download.get_or_insert_with(|| self.download(layer.clone()));
            }
            self.build_log.say(format!(
                "[base] Converting layer {} ({} of {})",
                short(layer),
                number + 1,
                layers.len()
            ));
            let tar = self.downloaded(downloads[number].take().expect("it was just started")).await?;
            let captured = self.apply(layer, &tar, &disk, size, limit_mib).await.map_err(|error| match error {
                Error::Vm(VmError::Refused { step, cause }) => {
                    VmError::Refused { step, cause: format!("layer {}: {cause}", layer.digest) }.into()
                }
                _ => error,
            })?;
            disk = self.builder.remember(key, captured.manifest_ref, disk.data_bytes + captured.added_bytes).await?;
            self.note_supply(key, source, &disk).await?;
            self.build_log.report(&short(layer), Phase::Done, layer.size, layer.size);
        }
        Ok(disk)
    }

    async fn reuse(&mut self, layer: &Layer, link: &str, source: Source<'_>, disk: &Disk) -> Result<()> {
        self.require_access(layer, link, source, disk).await?;
        self.build_log.report(&short(layer), Phase::Cached, 0, layer.size);
        Ok(())
    }

    /// The disk grows for the layer's bytes and for its inodes. Only the guest learns for sure what those come to.
    async fn apply(&mut self, layer: &Layer, tar: &Tar, disk: &Disk, size: VmSize, limit_mib: u32) -> Result<Capture> {
        let outline = |disk_mib| Manifest::new(VmSize { disk_mib, ..size }, ImageSettings::default());
        let expected_bytes = (disk.data_bytes + tar.bytes()).max(tar.estimated_files() * BYTES_PER_INODE);
        let mut disk_mib = room_for(expected_bytes, disk.size_mib(), limit_mib);
        loop {
            if disk_mib > disk.size_mib() {
                self.dismiss().await;
            }
            let vm = self.guest(&Manifest { disk_layers: disk.layers(), ..outline(disk_mib) }, Role::Builder).await?;
            let (reader, build_log) = (tar.reader().map_err(Error::io("read a layer"))?, self.build_log.clone());
            let reader = Watched { reader, build_log, name: short(layer), bytes: (0, tar.bytes()) };
            let apply = async { Agent::connect(&vm.connector).await?.apply_layer(reader).await };
            match vm.while_alive(LAYER_LIMIT, apply).await? {
                LayerOutcome::Applied { inodes_used, inodes } => {
                    let bytes_per_inode = (u64::from(disk_mib) << 20) / u64::from(inodes.max(1));
                    let next_mib = room_for(bytes_per_inode * u64::from(inodes_used.min(inodes)), disk_mib, limit_mib);
                    let captured = vm.capture_disk(&outline(next_mib)).await?;
                    if next_mib > disk_mib {
                        self.dismiss().await;
                    }
                    return Ok(captured);
                }
                LayerOutcome::DiskFull(cause) if disk_mib >= limit_mib => {
                    return Err(VmError::Refused { step: "/layer", cause }.into());
                }
                LayerOutcome::DiskFull(_) => disk_mib = limit_mib.min(disk_mib * 2),
            }
            self.build_log.say(format!("[base] The layer does not fit, and is converted again on {disk_mib} MiB"));
        }
    }

    async fn format(&mut self, key: &str, size: VmSize) -> Result<Disk> {
        let _making = match self.claim(key, Some(CHECK_INTERVAL)).await? {
            Claim::Cached(cached) => return Ok(cached),
            Claim::Missing(making) => making,
        };
        let outline = Manifest::new(size, ImageSettings::default());
        let vm = self.guest(&outline, Role::Builder).await?;
        vm.while_alive(LAYER_LIMIT, async { Agent::connect(&vm.connector).await?.format().await }).await?;
        self.builder.remember(key, vm.capture_disk(&outline).await?.manifest_ref, 0).await
    }

    /// No byte of a layer reaches a guest before all of it has been checked.
    pub(super) fn download(&self, layer: Layer) -> AbortOnDropHandle<Result<Tar>> {
        let (build_log, scratch) = (self.build_log.clone(), self.builder.scratch.clone());
        spawn_owned(async move {
            let progress = |bytes| build_log.report(&short(&layer), Phase::Downloading, bytes, layer.size);
            let fetched = layer.fetch(&scratch, progress).await?;
            Ok(run_blocking(move || fetched.measure()).await?)
        })
    }

    pub(super) async fn downloaded(&self, download: AbortOnDropHandle<Result<Tar>>) -> Result<Tar> {
        self.cancel.run_until_cancelled(download).await.and_then(std::result::Result::ok).ok_or(VmError::Stopped)?
    }

    /// An image in overlaybd format is a disk already. Only its indexes are read now.
    async fn link(&mut self, image: &Image, origin: &Reference) -> Result<Disk> {
        let id = |layer: &Layer| {
            hex::encode(
                &Sha256::digest(format!("{}/{}@{}", origin.registry(), origin.repository(), layer.digest))[..16],
            )
        };
        let ids: Vec<String> = image.layers.iter().map(id).collect();
        let (key, context) = (key("overlaybd", &ids), &self.builder.context);
        let _making = self.builder.making.lock(&key).await;
        if let Some(cached) = self.builder.cached(&key).await? {
            return Ok(cached);
        }
        self.build_log.say("[base] The image is in overlaybd format, and is read from its registry on demand");
        let remote = |layer: &Layer| {
            (
                id(layer),
                RemoteBlob {
                    bytes: layer.size,
                    fixed: true,
                    registry: Some((origin.clone(), layer.digest.clone())),
                    confined: layer.is_confined(),
                },
            )
        };
        let blobs: RemoteBlobs = image.layers.iter().map(remote).collect();
        let mut manifest =
            Manifest { disk_layers: ids.clone(), ..Manifest::new(self.builder.size, ImageSettings::default()) };
        let _readable = context.storage.adopt(manifest.clone(), &blobs).await?;
        let bytes = context.daemon.rpc().measure_stack(Blobs { ids }).await?.into_inner().bytes;
        manifest.size.disk_mib = u32::try_from(bytes.div_ceil(1 << 20)).unwrap_or(u32::MAX);
        let data_bytes = image.layers.iter().map(|layer| layer.size).sum();
        self.builder.remember(&key, context.storage.keep(manifest), data_bytes).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_doubles_only_for_an_image_that_needs_it_and_never_beyond_its_limit() {
        assert_eq!(room_for(6 << 30, 10240, MAX_DISK_MIB), 10240);
        assert_eq!(room_for(17 << 30, 10240, MAX_DISK_MIB), 40960);
        assert_eq!(room_for(17 << 30, 10240, 24000), 24000);
    }
}
