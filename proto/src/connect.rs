//! The frames of a Connect stream, in which a guest's agent exchanges messages with its clients.
//!
//! A frame has one byte of flags, the payload's length as four big-endian bytes, and the payload. To read a body, give
//! a [`FrameDecoder`] to `tokio_util::codec::FramedRead`, or call [`Decoder::decode`] on a buffer that you fill.

use std::io;

use bytes::{Bytes, BytesMut};
pub use tokio_util::codec::Decoder;
use tokio_util::codec::LengthDelimitedCodec;

/// The content type of a stream whose payloads are JSON.
pub const STREAM_TYPE: &str = "application/connect+json";
pub const HEADER_BYTES: usize = 5;
/// The flags of a frame that holds an uncompressed message.
pub const MESSAGE: u8 = 0;
/// The flag of the last frame of a response, which holds the call's error if it has one.
pub const END_OF_STREAM: u8 = 2;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a frame has more than {limit} bytes")]
    TooLarge { limit: usize },
    #[error("the stream ends inside a message")]
    Truncated,
    /// The stream under the frames has failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// One whole frame, with its header.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame(Bytes);

impl Frame {
    pub fn flags(&self) -> u8 {
        self.0[0]
    }

    pub fn is_end_of_stream(&self) -> bool {
        self.flags() & END_OF_STREAM != 0
    }

    pub fn payload(&self) -> &[u8] {
        &self.0[HEADER_BYTES..]
    }

    /// Returns the frame as it was received, so that a proxy can forward it.
    pub fn into_bytes(self) -> Bytes {
        self.0
    }
}

/// Splits whole frames off the front of a buffer. The bytes of an incomplete or refused frame all stay in the buffer.
#[derive(Debug)]
pub struct FrameDecoder(LengthDelimitedCodec);

impl FrameDecoder {
    /// A frame whose payload is longer than `limit` bytes is refused as soon as its header has arrived.
    pub fn new(limit: usize) -> Self {
        let codec = LengthDelimitedCodec::builder()
            .length_field_offset(1)
            .length_field_type::<u32>()
            // The length leaves out the header, and the header is kept for its flags.
            .length_adjustment(HEADER_BYTES as isize)
            .num_skip(0)
            .max_frame_length(limit)
            .new_codec();
        Self(codec)
    }
}

impl Decoder for FrameDecoder {
    type Item = Frame;
    type Error = FrameError;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>, FrameError> {
        // The codec does no I/O, so it can fail only on a length.
        let frame = self.0.decode(buffer).map_err(|_| FrameError::TooLarge { limit: self.0.max_frame_length() })?;
        Ok(frame.map(|bytes| Frame(bytes.freeze())))
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>, FrameError> {
        match self.decode(buffer)? {
            None if !buffer.is_empty() => Err(FrameError::Truncated),
            frame => Ok(frame),
        }
    }
}

/// Returns a frame with these flags and this payload.
pub fn encode(flags: u8, payload: &[u8]) -> Bytes {
    encode_with(flags, |frame| frame.extend_from_slice(payload))
}

/// Returns a frame whose payload `append` adds to the buffer, which saves a serializer one copy.
pub fn encode_with(flags: u8, append: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut frame = vec![flags; HEADER_BYTES];
    append(&mut frame);
    let length = u32::try_from(frame.len() - HEADER_BYTES).expect("messages are far below 4 GiB");
    frame[1..HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
    frame.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: &[u8] = b"\0\0\0\0\x03abc\0\0\0\0\0\x02\0\0\0\x02{}";

    #[test]
    fn frames_are_encoded_as_the_protocol_specifies() {
        assert_eq!([encode(MESSAGE, b"abc"), encode(MESSAGE, b""), encode(END_OF_STREAM, b"{}")].concat(), STREAM);
    }

    #[test]
    fn frames_are_reassembled_from_chunks_of_any_size() {
        for size in 1..=STREAM.len() {
            let (mut decoder, mut buffer, mut frames) = (FrameDecoder::new(3), BytesMut::new(), Vec::new());
            for chunk in STREAM.chunks(size) {
                buffer.extend_from_slice(chunk);
                frames.extend(std::iter::from_fn(|| decoder.decode(&mut buffer).unwrap()));
            }
            let found = Vec::from_iter(frames.iter().map(|frame| (frame.is_end_of_stream(), frame.payload())));
            assert_eq!(found, [(false, &b"abc"[..]), (false, b""), (true, b"{}")]);
            assert_eq!(Vec::from_iter(frames.into_iter().flat_map(Frame::into_bytes)), STREAM);
            assert!(decoder.decode_eof(&mut buffer).unwrap().is_none());
        }
    }

    #[test]
    fn a_truncated_or_oversized_frame_is_refused_and_stays_in_the_buffer() {
        for length in 1..8 {
            let mut buffer = BytesMut::from(&STREAM[..length]);
            assert!(matches!(FrameDecoder::new(3).decode_eof(&mut buffer), Err(FrameError::Truncated)));
            assert_eq!(buffer, STREAM[..length]);
        }
        for header in [&STREAM[..HEADER_BYTES], &[0, 255, 255, 255, 255]] {
            let mut buffer = BytesMut::from(header);
            assert!(matches!(FrameDecoder::new(2).decode(&mut buffer), Err(FrameError::TooLarge { limit: 2 })));
            assert_eq!(buffer, header);
        }
    }
}
