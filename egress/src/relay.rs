//! Copies bytes between a guest and a server. Each gets all that the other has sent, and then the same kind of end.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::time::timeout;

use crate::socket::Socket;

const BUFFER_BYTES: usize = 32 << 10;
/// How long a reset waits for a peer that does not take the bytes before it.
const DRAIN_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum End {
    /// A FIN, which under TLS follows a `close_notify`.
    Orderly,
    /// A FIN under TLS without `close_notify`. The other peer decides whether that is acceptable.
    Unannounced,
    Reset,
}

/// What one peer sends.
pub struct Incoming {
    reader: Box<dyn AsyncRead + Send + Unpin>,
    /// The bytes that have been read and not yet passed on.
    pub buffer: BytesMut,
    end: Option<End>,
}

/// What one peer is sent.
pub struct Outgoing {
    writer: BufWriter<Box<dyn AsyncWrite + Send + Unpin>>,
    socket: Socket,
}

pub struct Peer {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

/// One direction of a connection.
pub struct Pipe {
    pub from: Incoming,
    pub to: Outgoing,
}

impl Peer {
    /// `read` is what has been taken from the socket already.
    pub fn plain(socket: Socket, read: &[u8]) -> Self {
        Self::new(Box::new(socket.clone()), Box::new(socket.clone()), socket, read)
    }

    /// `session` runs over `socket`.
    pub fn tls(socket: Socket, session: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(session);
        Self::new(Box::new(reader), Box::new(writer), socket, &[])
    }

    fn new(
        reader: Box<dyn AsyncRead + Send + Unpin>,
        writer: Box<dyn AsyncWrite + Send + Unpin>,
        socket: Socket,
        read: &[u8],
    ) -> Self {
        let incoming = Incoming { reader, buffer: read.into(), end: None };
        Self { incoming, outgoing: Outgoing { writer: BufWriter::new(writer), socket } }
    }
}

impl Incoming {
    /// Adds to the buffer, and returns `false` once the peer has ended. Nothing is lost if this is cancelled.
    async fn read_more(&mut self) -> bool {
        if self.end.is_none() {
            self.buffer.reserve(BUFFER_BYTES);
            self.end = match self.reader.read_buf(&mut self.buffer).await {
                Ok(0) => Some(End::Orderly),
                Ok(_) => None,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => Some(End::Unannounced),
                Err(_) => Some(End::Reset),
            };
        }
        self.end.is_none()
    }

    /// Returns once the buffer has a byte, or the peer has ended.
    pub async fn readable(&mut self) {
        if self.buffer.is_empty() {
            self.read_more().await;
        }
    }

    /// Reads to the end and keeps nothing.
    pub async fn discard_rest(&mut self) {
        self.buffer.clear();
        while self.read_more().await {
            self.buffer.clear();
        }
    }
}

impl Outgoing {
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.writer.flush().await
    }

    /// Writes the last bytes, and ends this direction with a FIN.
    pub async fn close_with(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write(bytes).await?;
        self.writer.shutdown().await?;
        self.socket.close_orderly()
    }
}

impl Pipe {
    /// Flushes the destination and adds to the source's buffer. Returns `false` once the source has ended.
    pub async fn read_more(&mut self) -> io::Result<bool> {
        self.to.flush().await?;
        Ok(self.from.read_more().await)
    }

    /// Passes `count` bytes, and returns whether the source had that many.
    pub async fn pass(&mut self, mut count: u64) -> io::Result<bool> {
        while count > 0 {
            if self.from.buffer.is_empty() && !self.read_more().await? {
                return Ok(false);
            }
            let length = count.min(self.from.buffer.len() as u64) as usize;
            self.to.write(&self.from.buffer[..length]).await?;
            self.from.buffer.advance(length);
            count -= length as u64;
        }
        Ok(true)
    }

    /// Passes all that is still to come, and then its end. A reset is an error.
    pub async fn pass_rest(mut self) -> io::Result<()> {
        self.pass(u64::MAX).await?;
        match self.from.end {
            Some(End::Orderly) => self.to.writer.shutdown().await,
            Some(End::Unannounced) => self.to.socket.shutdown().await,
            Some(End::Reset) | None => Err(ErrorKind::ConnectionReset.into()),
        }
    }
}

/// Passes all bytes as they are.
pub async fn relay(guest: Peer, server: Peer) -> io::Result<()> {
    both_ways(guest, server, Pipe::pass_rest, Pipe::pass_rest).await
}

/// Runs both directions to their ends. If either fails, both peers are reset after the bytes that were on their way.
pub async fn both_ways<Up, Down>(
    guest: Peer,
    server: Peer,
    to_server: impl FnOnce(Pipe) -> Up,
    to_guest: impl FnOnce(Pipe) -> Down,
) -> io::Result<()>
where
    Up: Future<Output = io::Result<()>>,
    Down: Future<Output = io::Result<()>>,
{
    let sockets = [guest.outgoing.socket.clone(), server.outgoing.socket.clone()];
    let mut up = pin!(to_server(Pipe { from: guest.incoming, to: server.outgoing }));
    let mut down = pin!(to_guest(Pipe { from: server.incoming, to: guest.outgoing }));
    let (first, was_up) = tokio::select! {
        outcome = &mut up => (outcome, true),
        outcome = &mut down => (outcome, false),
    };
    let second = async { if was_up { down.await } else { up.await } };
    let outcome = match first {
        Ok(()) => second.await,
        // A peer that takes no more may have said why, as a server does that refuses an upload.
        Err(error) if sockets.iter().any(Socket::write_failed) => {
            _ = timeout(DRAIN_LIMIT, second).await;
            Err(error)
        }
        Err(error) => Err(error),
    };
    if outcome.is_err() {
        _ = timeout(DRAIN_LIMIT, async { tokio::join!(sockets[0].delivered(), sockets[1].delivered()) }).await;
    }
    outcome.and_then(|()| sockets.iter().try_for_each(Socket::close_orderly))
}
