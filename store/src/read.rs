//! Reading ranges of a blob.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::recipe::{self, FRAME, Recipe};
use crate::{Error, Result, Store, concurrently, frames};

/// Fetching this many unwanted bytes is cheaper than another request.
pub const MAX_GAP: u64 = 128 << 10;
pub const MAX_REQUEST: u64 = 16 << 20;
/// Up to this many frames take less time to decode than to hand to another thread.
const INLINE_FRAMES: usize = 2;

/// Ascending frames of one piece, and the stored bytes that cover them.
#[derive(Clone)]
struct Request {
    piece: usize,
    frames: Vec<usize>,
    stored: Range<u64>,
}

impl Store {
    /// Returns verified bytes for ascending, disjoint ranges. Nearby frames share a request, and requests are
    /// concurrent.
    pub async fn read(&self, id: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let recipe = self.recipe(id).await?;
        let missing = match self.read_by(id, &recipe, ranges).await {
            Err(error @ Error::Missing { .. }) => error,
            result => return result,
        };
        // A later upload of this blob may have put the same bytes under other names.
        let object = recipe::object(id)?;
        let (main, spares) = tokio::try_join!(self.fetch_recipe(&object, id), self.spare_recipes(id))?;
        for other in main.into_iter().chain(spares).map(Arc::new) {
            if other != recipe {
                match self.read_by(id, &other, ranges).await {
                    Err(Error::Missing { .. }) => {}
                    result => return result.inspect(|_| self.recipes.insert(id, other)),
                }
            }
        }
        Err(missing)
    }

    pub(crate) async fn read_by(&self, id: &str, recipe: &Arc<Recipe>, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        check(id, recipe.size(), ranges)?;
        let requests = plan(recipe, ranges);
        let fetched = concurrently(requests.iter().map(|request| async move {
            match self.fetch(recipe, request).await {
                Err(error @ (Error::Corrupt { .. } | Error::Truncated { .. })) => {
                    tracing::warn!(id, %error, "fetching a piece once more");
                    self.fetch(recipe, request).await
                }
                result => result,
            }
        }))
        .await?;
        let places = requests
            .iter()
            .flat_map(|request| request.frames.iter().map(|&frame| recipe.pieces[request.piece].raw_range(frame)));
        let frames = Vec::from_iter(places.zip(fetched.into_iter().flatten()));
        Ok(ranges.iter().map(|range| assemble(&frames, range)).collect())
    }

    async fn fetch(&self, recipe: &Arc<Recipe>, request: &Request) -> Result<Vec<Bytes>> {
        let piece = &recipe.pieces[request.piece];
        let stored = match self.sharing.get() {
            Some(sharing) => self.through_peers(sharing, piece, &request.frames).await?,
            None => self.objects.get_range(&piece.object(), request.stored.clone()).await?,
        };
        let inline = request.frames.len() <= INLINE_FRAMES;
        let (recipe, request) = (recipe.clone(), request.clone());
        let decode = move || frames::decode(&recipe.pieces[request.piece], &request.frames, &stored);
        if inline { decode() } else { tokio::task::spawn_blocking(decode).await.map_err(Error::host)? }
    }
}

fn check(id: &str, size: u64, ranges: &[Range<u64>]) -> Result<()> {
    let mut next = 0;
    for range in ranges {
        if range.start < next || range.end < range.start || range.end > size {
            return Err(Error::Invalid(format!(
                "cannot read {range:?} of blob {id}; ranges must be ascending, disjoint and within its {size} bytes"
            )));
        }
        next = range.end;
    }
    Ok(())
}

fn plan(recipe: &Recipe, ranges: &[Range<u64>]) -> Vec<Request> {
    let mut requests: Vec<Request> = Vec::new();
    let mut covered = 0;
    for range in ranges.iter().filter(|range| !range.is_empty()) {
        while covered < range.end {
            let offset = covered.max(range.start);
            let index = recipe.pieces.partition_point(|piece| piece.raw.end <= offset);
            let piece = &recipe.pieces[index];
            let frame = ((offset - piece.raw.start) / FRAME) as usize;
            let stored = piece.stored_range(frame);
            covered = piece.raw_range(frame).end;
            match requests.last_mut() {
                Some(last)
                    if last.piece == index
                        && stored.start - last.stored.end <= MAX_GAP
                        && stored.end - last.stored.start <= MAX_REQUEST =>
                {
                    last.frames.push(frame);
                    last.stored.end = stored.end;
                }
                _ => requests.push(Request { piece: index, frames: vec![frame], stored }),
            }
        }
    }
    requests
}

fn assemble(frames: &[(Range<u64>, Bytes)], range: &Range<u64>) -> Bytes {
    let first = frames.partition_point(|(place, _)| place.end <= range.start);
    let mut output = Vec::with_capacity((range.end - range.start) as usize);
    for (place, bytes) in frames[first..].iter().take_while(|(place, _)| place.start < range.end) {
        let (start, end) = (range.start.max(place.start), range.end.min(place.end));
        output.extend_from_slice(&bytes[(start - place.start) as usize..(end - place.start) as usize]);
    }
    output.into()
}
