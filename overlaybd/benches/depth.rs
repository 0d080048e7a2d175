//! The cost of a random 4 KiB read at several depths, as a ratio to plain `pread` in the same run.
//!
//! Each stack holds the same 256 MiB, dealt out to its layers page by page, with a gap after every page so that the
//! index has as many entries at each depth. Everything is in the page cache: the figures show overhead, not storage.

use std::error::Error;
use std::fs::File;
use std::hint::black_box;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use overlaybd::{Checked, ChecksumWriter, Disk, FileSource, Layer, LayerWriter, Source, Stack};
use rand::prelude::*;

const PAGE: usize = 4096;
const PAGES: u64 = 65_536;
const STRIDE: u64 = 2 * PAGE as u64;
const READS: usize = 20_000;
/// Short rounds taken in turn, and their median, keep a busy host from favouring one case.
const ROUNDS: usize = 41;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type ReadPage = Box<dyn Fn(&mut [u8], u64)>;

/// The same files as a plain stack and as one verified against sidecars.
fn stacks(dir: &Path, depth: u64) -> Result<(Arc<Stack>, Stack)> {
    let (mut raw, mut checked) = (Vec::new(), Vec::new());
    let open = |source: Arc<dyn Source>| Layer::open("bench", source).map(Arc::new);
    for number in 0..depth {
        let path = dir.join(format!("{depth}-{number}"));
        let mut writer = LayerWriter::new(ChecksumWriter::new(BufWriter::new(File::create(&path)?)), PAGES * STRIDE)?;
        for page in (number..PAGES).step_by(depth as usize) {
            writer.write(page * STRIDE, &[page as u8; PAGE])?;
        }
        let (_, sidecar) = writer.finish()?.finish()?;
        raw.push(open(Arc::new(FileSource::open(&path)?))?);
        checked.push(open(Arc::new(Checked::new(FileSource::open(&path)?, &sidecar)?))?);
    }
    Ok((Arc::new(Stack::new(raw)?), Stack::new(checked)?))
}

fn main() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let mut plain = BufWriter::new(tempfile::tempfile_in(&dir)?);
    (0..PAGES).try_for_each(|page| plain.write_all(&[page as u8; PAGE]))?;
    let plain = plain.into_inner()?;

    let mut cases: Vec<(String, ReadPage)> = Vec::new();
    cases.push(("pread".into(), Box::new(move |buf, page| plain.read_exact_at(buf, page * PAGE as u64).unwrap())));
    for depth in [1, 16, 255] {
        let (raw, checked) = stacks(dir.path(), depth)?;
        let top = dir.path().join(format!("disk-{depth}"));
        std::fs::create_dir(&top)?;
        let disk = Disk::create(Arc::clone(&raw), &top, raw.size())?;
        let mut add = |kind: &str, read: ReadPage| cases.push((format!("{kind}, depth {depth}"), read));
        add("stack", Box::new(move |buf, page| raw.read_at(buf, page * STRIDE).unwrap()));
        add("disk", Box::new(move |buf, page| disk.read_at(buf, page * STRIDE).unwrap()));
        add("stack with sidecars", Box::new(move |buf, page| checked.read_at(buf, page * STRIDE).unwrap()));
    }
    rustix::fs::syncfs(File::open(&dir)?)?;

    let (mut rng, mut buf) = (SmallRng::seed_from_u64(0), vec![0; PAGE]);
    let mut samples = vec![Vec::new(); cases.len()];
    for _ in 0..ROUNDS {
        for ((_, read), samples) in cases.iter().zip(&mut samples) {
            let start = Instant::now();
            for _ in 0..READS {
                let page = rng.random_range(0..PAGES);
                read(black_box(&mut buf), page);
                assert_eq!(buf[0], page as u8);
            }
            samples.push(start.elapsed().as_nanos() as f64 / READS as f64);
        }
    }
    samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
    for ((name, _), times) in cases.iter().zip(&samples) {
        let median = times[ROUNDS / 2];
        println!("{name:<32}{median:>7.0} ns {:>6.2} x pread", median / samples[0][ROUNDS / 2]);
    }
    Ok(())
}
