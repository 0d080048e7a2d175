//! Who may use a layer that has been converted already.
//!
//! An image only claims its layers' diff ids, so anyone can write one that names a private layer. The cache therefore
//! notes who has supplied each layer's bytes, and a team gets a cached layer only from a supplier that it has access to.

use aenv_oci::{Layer, Reference};
use serde::Serialize;

use super::{BuildWorker, Disk, key};
use crate::model::{Result, Team};

/// Where an image came from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// It has just answered the team's request for the image.
    Registry(&'a Reference),
    Upload,
    ImagesFolder,
}

#[derive(Serialize)]
enum Supplier<'a> {
    Team(&'a Team),
    Repository(&'a str, &'a str),
    ImagesFolder,
}

impl<'a> Source<'a> {
    /// As far as others than the team have access to it.
    fn supplier(self) -> Option<Supplier<'a>> {
        match self {
            Self::Registry(image) => Some(Supplier::Repository(image.registry(), image.repository())),
            Self::Upload => None,
            Self::ImagesFolder => Some(Supplier::ImagesFolder),
        }
    }
}

/// `link` is the key of a layer with all those below it.
fn key_of(link: &str, supplier: &Supplier) -> String {
    key("suppliers", (link, supplier))
}

impl BuildWorker<'_> {
    /// Has the source supply the layer after all, unless the team may use it already. `disk` has that layer.
    pub(super) async fn require_access(
        &mut self,
        layer: &Layer,
        link: &str,
        source: Source<'_>,
        disk: &Disk,
    ) -> Result<()> {
        let (builder, team) = (self.builder, self.team.clone());
        let has_supplied = async |supplier| builder.cached(&key_of(link, &supplier)).await.map(|note| note.is_some());
        let is_the_folder = matches!(source, Source::ImagesFolder);
        let own = if is_the_folder { Supplier::ImagesFolder } else { Supplier::Team(&team) };
        if team.is_operator() && !is_the_folder || has_supplied(own).await? {
            return Ok(());
        }
        // A note lives as long as the disk that it names, which should be no more than this layer's.
        let disk = builder.cached(link).await?.unwrap_or_else(|| disk.clone());
        if is_the_folder {
            return self.note_supply(link, source, &disk).await;
        }
        for supplier in source.supplier().into_iter().chain([Supplier::ImagesFolder]) {
            if has_supplied(supplier).await? {
                return self.note(link, Supplier::Team(&team), &disk).await;
            }
        }
        self.take_permit().await?;
        self.downloaded(self.download(layer.clone())).await?;
        self.note_supply(link, source, &disk).await
    }

    /// The layer's bytes have come from this source, and have been checked.
    pub(super) async fn note_supply(&self, link: &str, source: Source<'_>, disk: &Disk) -> Result<()> {
        let team = (!self.team.is_operator()).then_some(Supplier::Team(&self.team));
        for supplier in source.supplier().into_iter().chain(team) {
            self.note(link, supplier, disk).await?;
        }
        Ok(())
    }

    async fn note(&self, link: &str, supplier: Supplier<'_>, disk: &Disk) -> Result<()> {
        self.builder.remember(&key_of(link, &supplier), disk.manifest_ref.clone(), disk.data_bytes).await.map(drop)
    }
}
