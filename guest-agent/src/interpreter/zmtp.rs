//! The small part of ZeroMQ's wire protocol (ZMTP 3.0, no security) that one client of one kernel needs.
//!
//! A socket library would queue or drop on the agent's behalf, and take frames of any size. Reading the stream directly
//! gives back-pressure and a bound on memory.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The limit on all frames of a message together.
pub const MAX_MESSAGE_BYTES: u64 = 32 << 20;
const MAX_FRAMES: usize = 64;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;
const GREETING_BYTES: usize = 64;

pub struct Received {
    pub frames: Vec<Vec<u8>>,
    /// False when later frames were skipped for their size or number.
    pub whole: bool,
}

pub async fn handshake(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), socket_type: &str) -> io::Result<()> {
    let mut greeting = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL".to_vec();
    greeting.resize(GREETING_BYTES, 0);
    stream.write_all(&greeting).await?;
    let mut theirs = [0; GREETING_BYTES];
    stream.read_exact(&mut theirs).await?;

    let length = (socket_type.len() as u32).to_be_bytes();
    let mut ready = Vec::new();
    put_frame(&mut ready, COMMAND, &[b"\x05READY\x0bSocket-Type", &length[..], socket_type.as_bytes()].concat());
    stream.write_all(&ready).await?;
    match receive(stream).await?.frames.first() {
        Some(command) if theirs[0] == 0xff && command.starts_with(b"\x05READY") => Ok(()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "the peer refused the ZeroMQ handshake")),
    }
}

pub async fn subscribe_to_all(stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    send(stream, &[b"\x01"]).await
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), frames: &[&[u8]]) -> io::Result<()> {
    let mut bytes = Vec::new();
    for (index, frame) in frames.iter().enumerate() {
        put_frame(&mut bytes, if index + 1 < frames.len() { MORE } else { 0 }, frame);
    }
    stream.write_all(&bytes).await
}

fn put_frame(bytes: &mut Vec<u8>, flags: u8, body: &[u8]) {
    match u8::try_from(body.len()) {
        Ok(length) => bytes.extend([flags, length]),
        Err(_) => {
            bytes.push(flags | LONG);
            bytes.extend((body.len() as u64).to_be_bytes());
        }
    }
    bytes.extend(body);
}

pub async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Received> {
    let mut message = Received { frames: Vec::new(), whole: true };
    let mut room = MAX_MESSAGE_BYTES;
    loop {
        let flags = stream.read_u8().await?;
        let length = if flags & LONG == 0 { stream.read_u8().await?.into() } else { stream.read_u64().await? };
        message.whole &= length <= room && message.frames.len() < MAX_FRAMES;
        if message.whole {
            room -= length;
            let mut frame = vec![0; length as usize];
            stream.read_exact(&mut frame).await?;
            message.frames.push(frame);
        } else if tokio::io::copy(&mut stream.take(length), &mut tokio::io::sink()).await? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if flags & MORE == 0 {
            return Ok(message);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_oversized_message_is_flagged_and_the_next_is_intact() {
        let mut wire = Vec::new();
        send(&mut wire, &[b"head", &vec![1; MAX_MESSAGE_BYTES as usize], b"tail"]).await.unwrap();
        send(&mut wire, &[b"", &[2; 256]]).await.unwrap();

        let mut wire = wire.as_slice();
        let (first, second) = (receive(&mut wire).await.unwrap(), receive(&mut wire).await.unwrap());
        assert_eq!((first.whole, first.frames), (false, vec![b"head".to_vec()]));
        assert_eq!((second.whole, second.frames), (true, vec![vec![], vec![2; 256]]));
        assert!(receive(&mut wire).await.is_err());
    }
}
