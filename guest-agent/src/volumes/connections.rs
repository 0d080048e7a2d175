//! The connections to the node's volume server, which all mounts share. Each carries one call at a time.

use std::io::{self, BufReader, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use aenv_proto::guest::{VOLUMES_ADDRESS, VOLUMES_PORT};
use aenv_proto::volume::{CONNECTIONS, Call, GREETING, Lengths, Reply};
use rustix::io::Errno;

use crate::sandbox::lock;
use crate::uplink;

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// The node resets connections whose other end has gone. This covers a reset that did not get through.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

pub struct Connections {
    /// The idle connections. The last one used is reused first, so a guest that does one thing at a time needs only
    /// one.
    idle: Mutex<Vec<Connection>>,
    returned: Condvar,
}

impl Default for Connections {
    fn default() -> Self {
        let idle = (0..CONNECTIONS).map(|number| Connection { number, stream: None, next_call: 0 }).collect();
        Self { idle: Mutex::new(idle), returned: Condvar::new() }
    }
}

impl Connections {
    pub fn with<T>(&self, work: impl FnOnce(&mut Connection) -> T) -> T {
        let mut idle = lock(&self.idle);
        let mut connection = loop {
            match idle.pop() {
                Some(connection) => break connection,
                None => idle = self.returned.wait(idle).unwrap_or_else(PoisonError::into_inner),
            }
        };
        drop(idle);
        let outcome = work(&mut connection);
        lock(&self.idle).push(connection);
        self.returned.notify_one();
        outcome
    }
}

pub struct Connection {
    number: u8,
    stream: Option<BufReader<TcpStream>>,
    next_call: u64,
}

impl Connection {
    /// Sends a call until it is answered, or until its volume is `withdrawn`. A call whose number is zero gets one.
    pub fn exchange(
        &mut self,
        call: &mut Call,
        data: &[u8],
        withdrawn: &AtomicBool,
    ) -> Result<(Reply, Vec<u8>), Errno> {
        while !withdrawn.load(Ordering::Relaxed) {
            let was_connected = self.stream.is_some();
            match self.attempt(call, data) {
                Ok(answer) => return Ok(answer),
                Err(_) if was_connected => {}
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        }
        Err(Errno::STALE)
    }

    /// A failure ends the connection.
    fn attempt(&mut self, call: &mut Call, data: &[u8]) -> io::Result<(Reply, Vec<u8>)> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.connect()?,
        };
        while call.number == 0 {
            (call.number, self.next_call) = (self.next_call, self.next_call.wrapping_add(1));
        }
        let mut frame = postcard::to_extend(call, vec![0; Lengths::BYTES]).map_err(io::Error::other)?;
        let lengths = Lengths { message: frame.len() - Lengths::BYTES, data: data.len() };
        frame[..Lengths::BYTES].copy_from_slice(&lengths.to_bytes());
        let mut parts = &mut [IoSlice::new(&frame), IoSlice::new(data)][..];
        while !parts.is_empty() {
            let sent = stream.get_mut().write_vectored(parts)?;
            IoSlice::advance_slices(&mut parts, sent);
        }

        let lengths = Lengths::from_bytes(read_array(&mut stream)?).ok_or(ErrorKind::InvalidData)?;
        let (message, data) = (read_bytes(&mut stream, lengths.message)?, read_bytes(&mut stream, lengths.data)?);
        self.stream = Some(stream);
        Ok((postcard::from_bytes(&message).unwrap_or(Reply::Failed(libc::EPROTO)), data))
    }

    fn connect(&mut self) -> io::Result<BufReader<TcpStream>> {
        let server = (VOLUMES_ADDRESS, VOLUMES_PORT).into();
        let mut stream = uplink::within(|| TcpStream::connect_timeout(&server, CONNECT_LIMIT))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE_LIMIT))?;
        stream.write_all(&[&GREETING[..], &[self.number]].concat())?;
        self.next_call = u64::from_le_bytes(read_array(&mut stream)?);
        Ok(BufReader::new(stream))
    }
}

/// Unlike `read_exact`, this needs no buffer that has been zeroed.
fn read_bytes(stream: &mut impl Read, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(count);
    if stream.take(count as u64).read_to_end(&mut bytes)? < count {
        Err(ErrorKind::UnexpectedEof.into())
    } else {
        Ok(bytes)
    }
}

fn read_array<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}
