//! A layer file, bare or in its tar.
#![no_main]

use std::io::Write;

use aenv_fuzz::{Damage, damaged, read_layer, sound_layer};
use overlaybd::TarWriter;

libfuzzer_sys::fuzz_target!(|input: (bool, Damage)| {
    let mut file = sound_layer();
    if input.0 {
        let mut tar = TarWriter::new(Vec::new(), file.len() as u64).unwrap();
        tar.write_all(&file).unwrap();
        file = tar.finish().unwrap();
    }
    read_layer(damaged(&file, &input.1));
});
