//! Reads a tar stream as Go's reader does, because container tools unpack with that reader.
//!
//! The `tar` crate does not support PAX sparse files, and mistakes a newline in an attribute's value for the end of its
//! record.

use std::fs::File;
use std::io::{self, BufRead, ErrorKind, Seek, SeekFrom, Write};

use super::header::{BLOCK_BYTES, Header, Records, text};
use super::sparse::Map;
use super::{Content, Entry, Kind, invalid};

/// The limit on all long names and PAX records of one entry together.
const MAX_EXTENSION_BYTES: u64 = 4 << 20;

pub struct Reader<R> {
    input: R,
    /// The bytes of the current entry's content that have not been read.
    unread: u64,
    padding: u64,
    sparse: Option<Map>,
}

/// The content is that of the current entry.
impl<R: BufRead> Content for Reader<R> {
    fn write_content(&mut self, file: &mut File) -> io::Result<()> {
        let Some(map) = self.sparse.take() else { return self.pass(self.unread, file) };
        for (offset, length) in map.extents {
            file.seek(SeekFrom::Start(offset))?;
            self.pass(length, file)?;
        }
        file.set_len(map.size)
    }
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self { input, unread: 0, padding: 0, sparse: None }
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        self.read_entry().map_err(name_truncation)
    }

    fn read_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut records = Records::default();
        let mut extension_bytes = 0_u64;
        loop {
            let Some(header) = self.read_header()? else {
                return if records.0.is_empty() { Ok(None) } else { Err(ErrorKind::UnexpectedEof.into()) };
            };
            let flag = header.type_flag();
            if !matches!(flag, b'x' | b'g' | b'L' | b'K') {
                let entry = header.entry(&records)?;
                if entry.kind == Kind::File {
                    self.expect(header.size(&records)?);
                    self.sparse = Map::read(&header, &records, &mut self.input, &mut self.unread)?;
                }
                return Ok(Some(entry));
            }

            self.expect(header.size(&Records::default())?);
            extension_bytes = extension_bytes.saturating_add(self.unread);
            if extension_bytes > MAX_EXTENSION_BYTES {
                return Err(invalid(format!("an entry's headers take more than {} MiB", MAX_EXTENSION_BYTES >> 20)));
            }
            let mut content = Vec::new();
            self.pass(self.unread, &mut content)?;
            match flag {
                b'x' => records.add(&content)?,
                b'L' => records.0.push(("path".into(), text(&content).into())),
                b'K' => records.0.push(("linkpath".into(), text(&content).into())),
                _ => {}
            }
        }
    }

    /// Some image tools end a layer with its last file's last byte, so neither padding nor an end mark is required.
    fn read_header(&mut self) -> io::Result<Option<Header>> {
        self.pass(self.unread, &mut io::sink())?;
        self.unread = std::mem::take(&mut self.padding);
        match self.pass(self.unread, &mut io::sink()) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            passed => passed?,
        }
        if self.input.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut header = Header([0; BLOCK_BYTES]);
        self.input.read_exact(&mut header.0)?;
        if header.0 != [0; BLOCK_BYTES] {
            return header.check().map(|()| Some(header));
        }
        match self.input.fill_buf()?.iter().take(BLOCK_BYTES).all(|byte| *byte == 0) {
            true => Ok(None),
            false => Err(invalid("a header is blank, so the tar archive is damaged")),
        }
    }

    fn expect(&mut self, size: u64) {
        (self.unread, self.padding) = (size, size.wrapping_neg() % BLOCK_BYTES as u64);
    }

    fn pass(&mut self, mut length: u64, output: &mut impl Write) -> io::Result<()> {
        while length > 0 {
            let available = self.input.fill_buf()?;
            if available.is_empty() {
                return Err(name_truncation(ErrorKind::UnexpectedEof.into()));
            }
            let step = available.len().min(usize::try_from(length).unwrap_or(usize::MAX));
            output.write_all(&available[..step])?;
            self.input.consume(step);
            length -= step as u64;
            self.unread -= step as u64;
        }
        Ok(())
    }
}

fn name_truncation(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => io::Error::new(ErrorKind::UnexpectedEof, "the tar archive is truncated"),
        _ => error,
    }
}
