//! Compressing and checking the frames of a piece.

use std::io;

use bytes::Bytes;

use crate::recipe::{FRAME, Frame, Piece};
use crate::{Error, Result};

const LEVEL: i32 = 1;
const NICENESS: i32 = 10;

/// Returns a piece's stored bytes and its frames. A frame is compressed only if that makes it shorter.
pub fn encode(raw: &[u8]) -> io::Result<(Bytes, Vec<Frame>)> {
    let mut compressor = zstd::bulk::Compressor::new(LEVEL)?;
    let (mut stored, mut frames) = (Vec::with_capacity(raw.len()), Vec::new());
    for chunk in raw.chunks(FRAME as usize) {
        let packed = compressor.compress(chunk)?;
        let bytes = if packed.len() < chunk.len() { &packed } else { chunk };
        stored.extend_from_slice(bytes);
        frames.push(Frame { end: stored.len() as u64, digest: blake3::hash(bytes).into() });
    }
    Ok((stored.into(), frames))
}

/// Describes the frames of uncompressed bytes that start `offset` bytes into their piece.
pub fn describe(raw: &[u8], mut offset: u64) -> Vec<Frame> {
    Vec::from_iter(raw.chunks(FRAME as usize).map(|chunk| {
        offset += chunk.len() as u64;
        Frame { end: offset, digest: blake3::hash(chunk).into() }
    }))
}

/// Decodes the frames `wanted` from `stored`, which starts with the first of them.
pub fn decode(piece: &Piece, wanted: &[usize], stored: &Bytes) -> Result<Vec<Bytes>> {
    let mut decompressor = zstd::bulk::Decompressor::new().map_err(Error::host)?;
    let base = piece.stored_range(wanted[0]).start;
    let decode = |&index: &usize| {
        let (place, raw) = (piece.stored_range(index), piece.raw_range(index));
        let corrupt = |defect| Error::corrupt(&piece.object(), format!("the frame at byte {} {defect}", place.start));
        let bytes = stored.slice((place.start - base) as usize..(place.end - base) as usize);
        if blake3::hash(&bytes) != piece.frames[index].digest {
            return Err(corrupt("does not match its digest"));
        }
        let size = (raw.end - raw.start) as usize;
        if bytes.len() == size {
            return Ok(bytes);
        }
        let mut raw = vec![0; size];
        match decompressor.decompress_to_buffer(&bytes, &mut raw[..]) {
            Ok(written) if written == size => Ok(raw.into()),
            _ => Err(corrupt("does not decompress to its length")),
        }
    };
    wanted.iter().map(decode).collect()
}

/// Runs `work` at a priority below the guests'. It gets a new thread, because no thread may raise its priority again.
pub async fn in_background<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("store-pack".to_owned());
    thread
        .spawn(move || {
            // Linux keeps a nice value for each thread. The call fails only if the thread's priority is already lower.
            _ = rustix::process::setpriority_process(None, NICENESS);
            _ = sender.send(work());
        })
        .map_err(Error::host)?;
    receiver.await.map_err(Error::host)?.map_err(Error::host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_with_a_good_digest_must_still_have_its_length() {
        for size in [100, 64 << 20] {
            let stored = Bytes::from(zstd::bulk::compress(&vec![0; size], LEVEL).unwrap());
            let piece = Piece { name: [0; 32], raw: 0..FRAME, frames: describe(&stored, 0) };
            let error = decode(&piece, &[0], &stored).unwrap_err();
            assert!(error.to_string().contains("does not decompress to its length"), "{error}");
        }
    }
}
