use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use overlaybd::{Error, Layer, LayerWriter, Source, Stack};
use rand::prelude::*;

use crate::seeds::seeds;
use crate::{checked, commit, contents, open, random_layer};

fn layer_of(size: u64, pages: impl IntoIterator<Item = u64>, fill: u8) -> Vec<u8> {
    let mut writer = LayerWriter::new(Vec::new(), size).unwrap();
    pages.into_iter().for_each(|page| writer.write(page * 4096, &[fill; 4096]).unwrap());
    writer.finish().unwrap()
}

#[test]
fn random_stacks_match_a_flat_image() {
    for seed in seeds(100) {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut image = vec![0; 128 << 10];
        let depth = *[1, 2, 3, 7, 30].choose(&mut rng).unwrap();
        let stack =
            Stack::new((0..depth).map(|_| open(random_layer(&mut rng, &mut image)).unwrap()).collect()).unwrap();
        for _ in 0..50 {
            let start = rng.random_range(0..=image.len());
            let mut buf = vec![0xEE; rng.random_range(0..=image.len() - start)];
            stack.read_at(&mut buf, start as u64).unwrap();
            assert!(buf == image[start..][..buf.len()]);
        }
        let ranges: Vec<_> = stack.data_ranges().collect();
        assert!(ranges.windows(2).all(|pair| pair[0].end < pair[1].start));
        for (sector, offset) in image.chunks(512).zip((0..).step_by(512)) {
            assert_eq!(ranges.iter().any(|range| range.contains(&offset)), sector != [0; 512]);
        }
    }
}

struct Counting(Vec<u8>, Arc<AtomicU64>);

impl Source for Counting {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.read_exact_at(buf, offset)
    }
}

#[test]
fn a_page_costs_one_source_read_at_any_depth() {
    for depth in [1, 16, 255] {
        let reads = Arc::new(AtomicU64::new(0));
        // Each layer shows through at its own pages, and hides the page that every layer holds.
        let layer = |number: u64| {
            let pages = (0..510).filter(|page| page % depth == number).chain([510]);
            open(Counting(layer_of(512 * 4096, pages, number as u8), Arc::clone(&reads))).unwrap()
        };
        let stack = Stack::new((0..depth).map(layer).collect()).unwrap();
        for page in 0..512 {
            let (fill, cost) = match page {
                510 => (depth - 1, 1),
                511 => (0, 0),
                _ => (page % depth, 1),
            };
            reads.store(0, Ordering::Relaxed);
            let mut buf = [0xEE; 4096];
            stack.read_at(&mut buf, page * 4096).unwrap();
            assert!(buf == [fill as u8; 4096]);
            assert_eq!(reads.load(Ordering::Relaxed), cost);
        }
    }
}

#[test]
fn the_highest_stated_size_wins() {
    let big = open(checked(&layer_of(16384, 0..4, 1))).unwrap();
    let small = open(layer_of(6144, [], 0)).unwrap();
    let mut sizeless = layer_of(16384, [0], 2);
    let size_at = sizeless.len() - 4096 + 48;
    sizeless[size_at..size_at + 8].fill(0);
    let sizeless = open(commit(&open(sizeless).unwrap())).unwrap();

    let layers = vec![big, small, sizeless];
    assert!(Stack::new(layers.clone()).unwrap().data_ranges().eq(std::iter::once(0..6144)));
    assert!(contents(layers).unwrap() == [&[2; 4096][..], &[1; 2048]].concat());
}

#[test]
fn limits_are_errors() {
    let layer: Arc<Layer> = open(layer_of(4096, [], 0)).unwrap();
    assert!(matches!(Stack::new(vec![layer; 256]), Err(Error::TooDeep { layers: 256 })));
    let empty = Stack::new(Vec::new()).unwrap();
    assert_eq!((empty.size(), empty.data_ranges().count()), (0, 0));
    assert!(matches!(empty.read_at(&mut [0], u64::MAX), Err(Error::OutOfRange { .. })));
}
