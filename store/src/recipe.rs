//! A recipe lists the pieces that make up a blob, and the frames that make up each piece.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use crate::envelope::{self, Digest};
use crate::{Error, Result};

pub const BLOBS: &str = "blobs";
pub const SPARES: &str = "spares";
pub const PIECES: &str = "pieces";
/// The raw size of every frame but a piece's last.
pub const FRAME: u64 = 64 << 10;
const MAGIC: &[u8; 8] = b"aenvblob";

#[derive(Clone, PartialEq)]
pub struct Frame {
    /// The offset in the piece at which the frame's stored bytes end.
    pub end: u64,
    pub digest: Digest,
}

#[derive(Clone, PartialEq)]
pub struct Piece {
    pub name: Digest,
    /// The piece's range in the blob.
    pub raw: Range<u64>,
    pub frames: Vec<Frame>,
}

#[derive(PartialEq)]
pub struct Recipe {
    pub pieces: Vec<Piece>,
}

impl Piece {
    pub fn object(&self) -> String {
        piece_object(&self.name)
    }

    pub fn stored_size(&self) -> u64 {
        self.frames.last().map_or(0, |frame| frame.end)
    }

    pub fn stored_range(&self, frame: usize) -> Range<u64> {
        frame.checked_sub(1).map_or(0, |before| self.frames[before].end)..self.frames[frame].end
    }

    pub fn raw_range(&self, frame: usize) -> Range<u64> {
        let start = self.raw.start + frame as u64 * FRAME;
        start..start + FRAME.min(self.raw.end - start)
    }
}

impl Recipe {
    pub fn size(&self) -> u64 {
        self.pieces.last().map_or(0, |piece| piece.raw.end)
    }

    pub fn memory(&self) -> usize {
        let pieces = self.pieces.iter().map(|piece| size_of::<Piece>() + size_of_val(&piece.frames[..]));
        256 + pieces.sum::<usize>()
    }

    pub fn encode(&self, id: &str) -> Bytes {
        let mut body = vec![id.len() as u8];
        body.put_slice(id.as_bytes());
        for piece in &self.pieces {
            body.put_slice(&piece.name);
            body.put_u64_le(piece.raw.end - piece.raw.start);
            for (index, frame) in piece.frames.iter().enumerate() {
                body.put_u32_le((frame.end - piece.stored_range(index).start) as u32);
                body.put_slice(&frame.digest);
            }
        }
        envelope::seal(MAGIC, &body)
    }

    pub fn decode(object: &str, id: &str, bytes: &[u8]) -> Result<Self> {
        let body = envelope::unseal(MAGIC, object, bytes)?;
        let body = body.strip_prefix(&[id.len() as u8]).and_then(|rest| rest.strip_prefix(id.as_bytes()));
        let mut body = body.ok_or_else(|| Error::corrupt(object, "it describes another blob"))?;
        let mut recipe = Self { pieces: Vec::new() };
        while !body.is_empty() {
            let piece = decode_piece(&mut body, recipe.size());
            recipe.pieces.push(piece.ok_or_else(|| Error::corrupt(object, "its lengths do not add up"))?);
        }
        Ok(recipe)
    }
}

fn decode_piece(body: &mut &[u8], start: u64) -> Option<Piece> {
    let name = take_digest(body)?;
    let size = body.try_get_u64_le().ok().filter(|&size| size != 0)?;
    let (mut frames, mut end) = (Vec::new(), 0);
    for offset in (0..size).step_by(FRAME as usize) {
        let stored = u64::from(body.try_get_u32_le().ok()?);
        if stored == 0 || stored > FRAME.min(size - offset) {
            return None;
        }
        end += stored;
        frames.push(Frame { end, digest: take_digest(body)? });
    }
    frames.shrink_to_fit();
    Some(Piece { name, raw: start..start.checked_add(size)?, frames })
}

fn take_digest(body: &mut &[u8]) -> Option<Digest> {
    body.split_off(..32)?.try_into().ok()
}

/// The name of a blob's main recipe.
pub fn object(id: &str) -> Result<String> {
    if !is_id(id) {
        return Err(Error::Invalid(format!("{id:?} cannot name a blob; use 1 to 128 letters, digits, `-` and `_`")));
    }
    Ok(format!("{BLOBS}/{id}"))
}

/// The blob that a main or spare recipe belongs to.
pub fn blob_of(object: &str) -> Option<&str> {
    object.split('/').nth(1).filter(|id| is_id(id))
}

pub fn piece_object(name: &Digest) -> String {
    let name = hex::encode(name);
    format!("{PIECES}/{}/{name}", &name[..2])
}

pub fn piece_name(object: &str) -> Option<Digest> {
    hex::FromHex::from_hex(object.rsplit('/').next()?).ok()
}

fn is_id(id: &str) -> bool {
    (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}
