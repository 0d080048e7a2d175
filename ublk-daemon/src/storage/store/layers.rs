//! Blobs opened as layers and stacks.

use std::sync::Arc;

use overlaybd::{Layer, Stack};

use super::{BlobStore, Trace};
use crate::error::Result;
use crate::ids::BlobId;
use crate::storage::cache::PageCache;

const RECENT_STACKS: usize = 64;

impl BlobStore {
    pub fn layer(&self, id: &BlobId) -> Result<Arc<Layer>> {
        if let Some(layer) = self.index.lock().entries.get(id).and_then(|entry| entry.open.upgrade()) {
            return Ok(layer);
        }
        let (location, source) = self.source(id, PageCache::Keep)?;
        let mut layer = Arc::new(Layer::open(id.as_str(), source)?);
        if let Some(entry) =
            self.index.lock().entries.get_mut(id).filter(|entry| entry.location.is_stored() == location.is_stored())
        {
            // All threads that waited for a remote index arrive here together, and share the first one's layer.
            layer = entry.open.upgrade().unwrap_or(layer);
            entry.open = Arc::downgrade(&layer);
        }
        Ok(layer)
    }

    /// Opens a stack. Its data is cached in the layer files or the chunk cache, where all stacks on those layers share
    /// it.
    pub fn stack(&self, layers: &[BlobId]) -> Result<Arc<Stack>> {
        if let Some(stack) = self.index.lock().recent_stack(layers) {
            return Ok(stack);
        }
        let stack = self.stack_of(layers, |id| self.layer(id))?;
        let mut index = self.index.lock();
        if let Some(stack) = index.recent_stack(layers) {
            return Ok(stack);
        }
        let is_current =
            |(id, layer)| index.entries.get(id).is_some_and(|entry| entry.open.as_ptr() == Arc::as_ptr(layer));
        if layers.iter().zip(stack.layers()).all(is_current) {
            if index.stacks.len() == RECENT_STACKS {
                index.stacks.pop_front();
            }
            index.stacks.push_back((layers.to_vec(), stack.clone()));
        }
        Ok(stack)
    }

    /// Opens a stack that leaves nothing in the page cache, for an image whose view is cached whole.
    pub fn uncached_stack(&self, layers: &[BlobId]) -> Result<Arc<Stack>> {
        self.stack_of(layers, |id| Ok(Layer::open(id.as_str(), self.source(id, PageCache::Evict)?.1)?.into()))
    }

    /// Opens a stack that records its reads in `trace`. It shares no layer, so that the reads of indexes are recorded
    /// too.
    pub fn traced_stack(&self, layers: &[BlobId], trace: Option<&Arc<Trace>>) -> Result<Arc<Stack>> {
        match trace {
            Some(_) => self.stack_of(layers, |id| Ok(Layer::open(id.as_str(), self.traced_source(id, trace)?)?.into())),
            None => self.stack(layers),
        }
    }

    pub(super) fn stack_of(
        &self,
        layers: &[BlobId],
        open: impl Fn(&BlobId) -> Result<Arc<Layer>>,
    ) -> Result<Arc<Stack>> {
        self.prefetch_ends(layers);
        Ok(Stack::new(layers.iter().map(open).collect::<Result<_>>()?)?.into())
    }
}
