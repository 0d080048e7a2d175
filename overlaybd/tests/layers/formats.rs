//! What the writers produce and the readers accept.

use std::io::{self, Read, Write};

use overlaybd::{Checked, Codec, Error, FileSource, LayerWriter, Source, TarWriter, ZFileWriter};
use rand::prelude::*;

use crate::seeds::seeds;
use crate::{checked, commit, contents, open, random_layer, sidecar, tar, upstream_slots, zfile};

#[test]
fn every_wrapping_gives_the_same_disk_and_the_same_commit() {
    for seed in seeds(10) {
        let mut image = vec![0; 300 << 10];
        let raw = random_layer(&mut SmallRng::seed_from_u64(seed), &mut image);
        assert!(upstream_slots(&raw).iter().all(|&(offset, _, position, zeroed)| zeroed || offset % 8 == position % 8));
        let (lz4, zstd) = (zfile(&raw, Codec::Lz4, 4096), zfile(&raw, Codec::Zstd, 65536));
        for blob in [tar(&raw), tar(&lz4), tar(&zstd), lz4, zstd, raw.clone()] {
            let layer = open(checked(&blob)).unwrap();
            assert!(commit(&layer) == raw);
            assert!(contents(vec![layer]).unwrap() == image);
        }
    }
}

#[test]
fn long_ranges_split_on_the_page_grid_however_they_were_written() {
    let data: Vec<u8> = (0..20 << 20).map(|at: u32| (at / 512 % 251) as u8).collect();
    let build = |piece: usize| {
        let mut writer = LayerWriter::new(Vec::new(), 64 << 20).unwrap();
        for (chunk, offset) in data.chunks(piece).zip((1536..).step_by(piece)) {
            writer.write(offset, chunk).unwrap();
        }
        writer.zero(24 << 20, 40 << 20).unwrap();
        writer.finish().unwrap()
    };
    let file = build(data.len());
    assert!(file == build(1536));
    let slots = upstream_slots(&file);
    assert_eq!(slots[..2], [(3, 16381, 11, false), (16384, 16376, 16392, false)]);
    assert!(slots[1..].iter().all(|slot| slot.0 % 8 == 0 && slot.2 % 8 == 0));
    assert!(contents(vec![open(file).unwrap()]).unwrap()[1536..][..data.len()] == data);
}

#[test]
fn an_empty_layer_is_valid() {
    let file = LayerWriter::new(Vec::new(), 4096).unwrap().finish().unwrap();
    assert!(upstream_slots(&file).is_empty());
    assert_eq!(contents(vec![open(file).unwrap()]).unwrap(), [0; 4096]);
}

#[test]
fn writers_refuse_bad_arguments() {
    assert!(matches!(LayerWriter::new(Vec::new(), 100), Err(Error::InvalidSize { .. })));
    assert!(matches!(LayerWriter::new(Vec::new(), 1 << 63), Err(Error::InvalidSize { .. })));
    let mut writer = LayerWriter::new(Vec::new(), 4096).unwrap();
    writer.write(1024, &[1; 512]).unwrap();
    assert!(matches!(writer.zero(1024, 512), Err(Error::OutOfOrder { .. })));
    assert!(matches!(writer.write(2048, &[1; 100]), Err(Error::Unaligned { .. })));
    assert!(matches!(writer.zero(u64::MAX - 511, 512), Err(Error::OutOfRange { .. })));
    assert_eq!(upstream_slots(&writer.finish().unwrap()).len(), 1);

    assert!(ZFileWriter::new(Vec::new(), Codec::Lz4, 5000).is_err());
    assert!(TarWriter::new(Vec::new(), 1).unwrap().write_all(&[0; 2]).is_err());
    assert!(TarWriter::new(Vec::new(), 1).unwrap().finish().is_err());
}

/// Fails its second write and no other.
struct Hiccup(u32);

impl Write for Hiccup {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0 += 1;
        if self.0 == 2 { Err(io::ErrorKind::QuotaExceeded.into()) } else { Ok(data.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_writer_cannot_finish_after_a_failed_write() {
    let mut layer = LayerWriter::new(Hiccup(0), 4096).unwrap();
    assert_eq!(layer.write(0, &[1; 512]).unwrap_err().errno(), rustix::io::Errno::DQUOT.raw_os_error());
    assert!(layer.finish().is_err());

    let mut compressed = ZFileWriter::new(Hiccup(0), Codec::Lz4, 4096).unwrap();
    assert!(compressed.write_all(&[1; 5000]).is_err());
    assert!(compressed.finish().is_err());
}

#[test]
fn tar_wrappers_agree_with_the_tar_crate() {
    let raw = random_layer(&mut SmallRng::seed_from_u64(1), &mut [0; 65536]);
    for payload in [&raw[..0], &raw[..7], &raw[..1000], &raw] {
        let blob = tar(payload);
        let mut archive = tar::Archive::new(&blob[..]);
        let mut member = archive.entries().unwrap().next().unwrap().unwrap();
        assert_eq!((&*member.path_bytes(), member.raw_file_position()), (&b"overlaybd.commit"[..], 1536));
        let mut read = Vec::new();
        member.read_to_end(&mut read).unwrap();
        assert!(read == payload);
    }

    let mut header = tar::Header::new_ustar();
    header.set_size(raw.len() as u64);
    let mut without_pax = tar::Builder::new(Vec::new());
    without_pax.append_data(&mut header, "overlaybd.commit", &raw[..]).unwrap();
    assert!(commit(&open(without_pax.into_inner().unwrap()).unwrap()) == raw);
}

#[test]
fn gzip_is_refused_by_name() {
    let error = open(b"\x1f\x8b\x08 and so on".to_vec()).unwrap_err();
    assert!(matches!(error, Error::Unsupported { .. }) && error.to_string().contains("turboOCI"), "{error}");
}

#[test]
fn checked_and_file_sources_read_any_range() {
    let mut rng = SmallRng::seed_from_u64(2);
    for len in [0, 1, 4095, 4096, 4097, 30_000] {
        let bytes: Vec<u8> = (0..len).map(|_| rng.random()).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &bytes).unwrap();
        for source in [FileSource::open(file.path()), FileSource::open_uncached(file.path())] {
            let source = Checked::new(source.unwrap(), &sidecar(&bytes)).unwrap();
            assert!(source.read_exact_at(&mut [0], len as u64).is_err());
            for _ in 0..100 {
                let start = rng.random_range(0..=len);
                let mut buf = vec![0; rng.random_range(0..=len - start)];
                source.read_exact_at(&mut buf, start as u64).unwrap();
                assert!(buf == bytes[start..][..buf.len()]);
            }
        }
    }
}
