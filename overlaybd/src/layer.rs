use std::fmt;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use crate::error::{Named, unsupported};
use crate::lsmt::{self, Mapping};
use crate::zfile::{self, ZFile};
use crate::{Error, LayerWriter, Result, Source, tar_wrapper};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const COPY_BYTES: u64 = 1 << 20;

/// One immutable layer with its index in memory. Read it through a [`Stack`](crate::Stack).
pub struct Layer {
    name: String,
    /// The LSMT file, with any wrapping already taken off.
    file: Arc<dyn Source>,
    size: u64,
    mappings: Vec<Mapping>,
}

impl Layer {
    /// Opens an LSMT file that may be inside a ZFile, a tar wrapper or both. `name` appears in its errors.
    ///
    /// The bytes may be hostile: all structure is validated here, and memory use follows the source's size.
    pub fn open(name: impl Into<String>, source: Arc<dyn Source>) -> Result<Self> {
        let name = name.into();
        let load = || {
            let file = unwrap(Arc::clone(&source))?;
            Ok((lsmt::load(&*file, source.size())?, file))
        };
        let ((size, mappings), file) = load().named(&name).inspect_err(|error| report_damage(&*source, error))?;
        Ok(Self { name, file, size, mappings })
    }

    pub(crate) fn from_parts(name: String, file: Arc<dyn Source>, size: u64, mappings: Vec<Mapping>) -> Self {
        Self { name, file, size, mappings }
    }

    /// The name given to [`open`](Self::open), or the file's path for a sealed top.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of the disk that this layer is part of. Zero defers to the layers below.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The ranges in which it hides the layers below, with data or with zeros, ascending.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.mappings.iter().map(|mapping| mapping.start..mapping.end)
    }

    /// How much data the layer holds. Ranges of zeros count for nothing.
    pub fn data_bytes(&self) -> u64 {
        self.mappings.iter().filter(|mapping| !mapping.is_zeroed()).map(|mapping| mapping.end - mapping.start).sum()
    }

    /// Streams the layer as a bare LSMT file with live data only, in disk order. Equal content gives equal bytes.
    pub fn write_to(&self, out: impl Write) -> Result<()> {
        copy(self.mappings.iter().map(|&mapping| (self, mapping)), self.size, format!("the copy of {}", self.name), out)
    }

    pub(crate) fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    pub(crate) fn read_file(&self, buf: &mut [u8], position: u64) -> Result<()> {
        self.file.read_exact_at(buf, position).named(&self.name).inspect_err(|error| report_damage(&*self.file, error))
    }

    pub(crate) fn file(&self) -> &dyn Source {
        &*self.file
    }
}

fn report_damage(source: &dyn Source, error: &Error) {
    if matches!(error, Error::Damaged { .. }) {
        source.distrust();
    }
}

/// Writes ascending parts of layers as one new layer.
pub(crate) fn copy<'a>(
    parts: impl Iterator<Item = (&'a Layer, Mapping)>,
    size: u64,
    name: String,
    out: impl Write,
) -> Result<()> {
    let mut writer = LayerWriter::start(out, size, name)?;
    if size == 0 {
        writer.allow_any_offset();
    }
    let mut buf = Vec::new();
    for (layer, mapping) in parts {
        let Some(position) = mapping.position_of(mapping.start) else {
            writer.zero(mapping.start, mapping.end - mapping.start)?;
            continue;
        };
        for offset in (mapping.start..mapping.end).step_by(COPY_BYTES as usize) {
            let len = (mapping.end - offset).min(COPY_BYTES) as usize;
            buf.resize(buf.len().max(len), 0);
            layer.read_file(&mut buf[..len], position + (offset - mapping.start))?;
            writer.write(offset, &buf[..len])?;
        }
    }
    writer.finish().map(drop)
}

/// Takes off the tar wrapper and the compression, where present.
fn unwrap(mut source: Arc<dyn Source>) -> io::Result<Arc<dyn Source>> {
    let mut head = first_block(&*source)?;
    if tar_wrapper::is_header(&head) {
        source = tar_wrapper::payload(source, &head)?;
        head = first_block(&*source)?;
    }
    if head.starts_with(GZIP_MAGIC) {
        return Err(unsupported("gzip, as an ordinary OCI layer or a turboOCI layer does"));
    }
    if head.starts_with(zfile::MAGIC) {
        source = Arc::new(ZFile::open(source)?);
    }
    Ok(source)
}

/// The first 512 bytes, filled up with zeros if the source is shorter.
fn first_block(source: &dyn Source) -> io::Result<[u8; 512]> {
    let mut block = [0; 512];
    source.read_exact_at(&mut block[..source.size().min(512) as usize], 0)?;
    Ok(block)
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer").field("name", &self.name).field("size", &self.size).finish_non_exhaustive()
    }
}
