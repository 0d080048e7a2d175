//! Uploads a blob's pieces.

use std::ops::Range;

use futures_util::future::BoxFuture;
use futures_util::{TryStreamExt, stream};

use crate::announcements::Announced;
use crate::cut::{Blob, Cut, Cutter, MAX_READ};
use crate::envelope::Digest;
use crate::folder::Folder;
use crate::frames::{self, in_background};
use crate::recipe::{Frame, Piece};
use crate::{Error, Result, Store};

/// The pieces that all uploads together hold in memory. A large piece counts twice.
pub const SLOTS: usize = 8;

impl Store {
    /// Stores a range of the blob under names that no collector has announced for deletion.
    pub(crate) async fn send(&self, blob: Blob<'_>, range: Range<u64>, announced: &Announced) -> Result<Vec<Piece>> {
        if !range.is_empty()
            && range == (0..blob.source.size())
            && let Some(piece) = self.send_reflink(blob, announced).await?
        {
            return Ok(vec![piece]);
        }
        self.send_cut(blob, range, announced).await
    }

    fn send_cut<'a>(
        &'a self,
        blob: Blob<'a>,
        range: Range<u64>,
        announced: &'a Announced,
    ) -> BoxFuture<'a, Result<Vec<Piece>>> {
        let sends = stream::try_unfold(Cutter::new(blob, range), move |mut cutter| async move {
            if cutter.is_done() {
                return Ok(None);
            }
            let slots = if blob.cut == Cut::Large { 2 } else { 1 };
            let slots = self.upload_slots.acquire_many(slots).await.map_err(Error::host)?;
            let (raw, bytes) = cutter.next().await?;
            let send = async move {
                let _slots = slots;
                self.send_piece(raw, bytes, announced).await
            };
            Ok(Some((send, cutter)))
        });
        Box::pin(sends.try_buffered(4 * SLOTS).try_collect())
    }

    async fn send_piece(&self, raw: Range<u64>, bytes: Vec<u8>, announced: &Announced) -> Result<Piece> {
        let (stored, frames) = in_background(move || frames::encode(&bytes)).await?;
        let piece = Piece { name: name(&frames, announced), raw, frames };
        if !self.has_piece(&piece).await? {
            self.objects.in_folder(Folder::check_space).await?;
            self.objects.put(&piece.object(), stored).await?;
        }
        Ok(piece)
    }

    async fn send_reflink(&self, blob: Blob<'_>, announced: &Announced) -> Result<Option<Piece>> {
        if self.objects.folder().is_none() {
            return Ok(None);
        }
        let Some(file) = blob.source.file().await else { return Ok(None) };
        let size = blob.source.size();
        let Some(clone) = self.objects.in_folder(move |folder| folder.reflink(&file, size)).await?.flatten() else {
            return Ok(None);
        };
        let mut frames = Vec::new();
        for start in (0..size).step_by(MAX_READ as usize) {
            let bytes = blob.read(start..size.min(start + MAX_READ)).await?;
            frames.extend(in_background(move || Ok(frames::describe(&bytes, start))).await?);
        }
        let piece = Piece { name: name(&frames, announced), raw: 0..size, frames };
        if !self.has_piece(&piece).await? {
            let object = piece.object();
            self.objects.count().await;
            self.objects.in_folder(move |folder| folder.publish(clone, &object)).await?;
        }
        Ok(Some(piece))
    }

    pub(crate) async fn has_piece(&self, piece: &Piece) -> Result<bool> {
        let object = piece.object();
        let whole = self.objects.head(&object).await?.is_some_and(|entry| entry.size == piece.stored_size());
        if whole {
            self.objects.in_folder(move |folder| folder.sync_name(&object)).await?;
        }
        Ok(whole)
    }
}

/// Names a piece by the hash of its frames' digests and of the lowest salt that gives an unannounced name.
fn name(frames: &[Frame], announced: &Announced) -> Digest {
    let mut digests = blake3::Hasher::new();
    for frame in frames {
        digests.update(&frame.digest);
    }
    let mut names = (0u64..).map(|salt| digests.clone().update(&salt.to_le_bytes()).finalize().into());
    names.find(|name| !announced.has_piece(name)).expect("announcements are finite")
}
