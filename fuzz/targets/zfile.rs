//! A compressed layer, with its checksums turned off as a file may ask.
#![no_main]

use std::io::Write;
use std::sync::LazyLock;

use aenv_fuzz::{Damage, damaged, read_layer, sound_layer};
use overlaybd::{Codec, ZFileWriter};

const FLAGS_AT: usize = 32;
const HAS_DIGESTS: u8 = 16;

static SOUND: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    [Codec::Lz4, Codec::Zstd].map(|codec| {
        let mut writer = ZFileWriter::new(Vec::new(), codec, 4096).unwrap();
        writer.write_all(&sound_layer()).unwrap();
        let mut file = writer.finish().unwrap();
        for frame in [0, file.len() - 512] {
            file[frame + FLAGS_AT] &= !HAS_DIGESTS;
        }
        file
    })
});

libfuzzer_sys::fuzz_target!(|input: (bool, Damage)| read_layer(damaged(&SOUND[usize::from(input.0)], &input.1)));
