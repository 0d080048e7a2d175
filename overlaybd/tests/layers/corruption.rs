//! Damaged and hostile files: an error that names the layer, never wrong data and never a panic.

use overlaybd::{Checked, Codec, Error, Result, Stack};
use rand::prelude::*;

use crate::seeds::seeds;
use crate::{NAME, contents, open, random_layer, sidecar, tar, u64_at, upstream_slots, zfile};

/// A small layer with several mappings, and the disk that it describes.
fn sample() -> (Vec<u8>, Vec<u8>) {
    let candidate = |seed| {
        let mut image = vec![0; 32 << 10];
        (random_layer(&mut SmallRng::seed_from_u64(seed), &mut image), image)
    };
    let varied = |file: &[u8]| upstream_slots(file).iter().map(|slot| slot.3).take(3).eq([false, true, false]);
    (0..).map(candidate).find(|(file, _)| varied(file)).unwrap()
}

fn flipped(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[at] ^= 1 << (at % 7);
    bytes
}

fn assert_blames_layer(error: &Error) {
    assert!(matches!(error, Error::Damaged { .. } | Error::Unsupported { .. }), "{error}");
    assert!(error.to_string().contains(NAME), "{error}");
    assert_eq!(error.errno(), rustix::io::Errno::IO.raw_os_error());
}

#[test]
fn a_sidecar_catches_a_flip_of_any_byte() {
    let (raw, _) = sample();
    let sums = sidecar(&raw);
    for at in 0..raw.len() {
        let source = Checked::new(flipped(&raw, at), &sums).unwrap();
        assert_blames_layer(&open(source).and_then(|layer| contents(vec![layer])).unwrap_err());
    }
    for at in 0..sums.len() {
        assert!(Checked::new(raw.clone(), &flipped(&sums, at)).is_err());
        assert!(Checked::new(raw.clone(), &sums[..at]).is_err());
    }
    assert!(Checked::new(raw[1..].to_vec(), &sums).is_err());
}

#[test]
fn damage_in_one_block_spares_the_others_and_stops_a_commit() {
    let (raw, image) = sample();
    let slots = upstream_slots(&raw);
    let layer = open(Checked::new(flipped(&raw, slots[2].2 as usize * 512), &sidecar(&raw)).unwrap()).unwrap();
    assert_blames_layer(&layer.write_to(Vec::new()).unwrap_err());
    let (stack, mut sector) = (Stack::new(vec![layer]).unwrap(), [0; 512]);
    assert_blames_layer(&stack.read_at(&mut sector, slots[2].0 * 512).unwrap_err());
    stack.read_at(&mut sector, slots[0].0 * 512).unwrap();
    assert_eq!(sector, image[slots[0].0 as usize * 512..][..512]);
}

#[test]
fn a_flip_in_a_wrapped_zfile_is_harmless_or_an_error() {
    let (raw, image) = sample();
    for codec in [Codec::Lz4, Codec::Zstd] {
        let compressed = zfile(&raw, codec, 4096);
        let blob = tar(&compressed);
        let blocks_and_table = 1536 + 512..1536 + compressed.len() - 512;
        for at in 0..blob.len() {
            match open(flipped(&blob, at)).and_then(|layer| contents(vec![layer])) {
                Ok(read) => assert!(read == image && !blocks_and_table.contains(&at), "{codec:?}, byte {at}"),
                Err(error) => assert_blames_layer(&error),
            }
        }
    }
}

#[test]
fn a_file_cut_anywhere_does_not_open() {
    let (raw, _) = sample();
    let compressed = zfile(&raw, Codec::Lz4, 4096);
    let wrapped = tar(&compressed)[..1536 + compressed.len()].to_vec();
    for blob in [raw, compressed, wrapped] {
        for len in 0..blob.len() {
            assert_blames_layer(&open(blob[..len].to_vec()).unwrap_err());
        }
    }
}

#[test]
fn each_broken_rule_of_the_index_is_refused() {
    let (raw, _) = sample();
    let trailer = raw.len() - 4096;
    let index = u64_at(&raw, trailer + 32) as usize;
    let first = u64_at(&raw, index);
    let cases = [
        ("not sealed", trailer + 28, 2),
        ("index in the header", trailer + 32, 0),
        ("index past the end", trailer + 32, u64::MAX),
        ("too many slots", trailer + 40, u64::MAX / 8),
        ("size is not whole sectors", trailer + 48, (32 << 10) + 1),
        ("size below the mappings", trailer + 48, 512),
        ("empty mapping", index, first % (1 << 50)),
        ("overlap", index + 16, first),
        ("data in the header", index + 8, 7),
        ("data in the index", index + 8, index as u64 / 512),
        ("data far away", index + 8, (1 << 55) - 1),
        ("zeroed with no position", index + 24, 1 << 55),
    ];
    for (case, at, value) in cases {
        let mut broken = raw.clone();
        broken[at..at + 8].copy_from_slice(&value.to_le_bytes());
        assert_blames_layer(&open(broken).expect_err(case));
    }
}

#[test]
fn tags_and_padding_slots_are_ignored() {
    let (mut raw, image) = sample();
    let index = u64_at(&raw, raw.len() - 4096 + 32) as usize;
    raw[index + 15] = 0xFF;
    raw[index + 16..index + 4096].rotate_right(16);
    assert!(contents(vec![open(raw).unwrap()]).unwrap() == image);
}

/// Without checksums the content is anyone's guess, but nothing may panic or exhaust memory.
#[test]
fn hostile_fields_never_panic() {
    fn exercise(blob: Vec<u8>) -> Result<()> {
        let layer = open(blob)?;
        let stack = Stack::new(vec![layer.clone()])?;
        stack.read_at(&mut vec![0; stack.size().min(64 << 10) as usize], 0)?;
        layer.write_to(std::io::sink())
    }

    let (raw, _) = sample();
    let index = u64_at(&raw, raw.len() - 4096 + 32) as usize;
    let mut targets = vec![(raw.clone(), [raw.len() - 4096 + 24, index])];
    for codec in [Codec::Lz4, Codec::Zstd] {
        let mut blob = zfile(&raw, codec, 4096);
        let trailer = blob.len() - 512;
        // An attacker would recompute the digests; turning them off reaches the same code.
        blob[trailer + 32] &= !16;
        targets.push((blob.clone(), [trailer + 32, u64_at(&blob, trailer + 40) as usize]));
        blob[trailer + 88] = 0;
        targets.push((blob, [trailer + 32, 512]));
    }
    for seed in seeds(20) {
        let mut rng = SmallRng::seed_from_u64(seed);
        for _ in 0..1000 {
            let (mut blob, regions) = targets.choose(&mut rng).unwrap().clone();
            for _ in 0..rng.random_range(1..4) {
                let at = regions.choose(&mut rng).unwrap() + 4 * rng.random_range(0..14);
                let power = 1u64 << rng.random_range(0..64);
                let near = u64_at(&blob, at).wrapping_add_signed(rng.random_range(-9..9));
                let value = *[0, power, power - 1, u64::MAX, near, rng.random()].choose(&mut rng).unwrap();
                blob[at..at + 8].copy_from_slice(&value.to_le_bytes());
            }
            if let Err(error) = exercise(blob) {
                assert_blames_layer(&error);
            }
        }
    }
}
