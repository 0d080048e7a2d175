//! What the targets share. Most damage a sound input, so that none needs a corpus to get past a magic number.

use std::sync::Arc;

use overlaybd::{Layer, LayerWriter, Stack};

/// Each is a place, whether to insert rather than overwrite, and the bytes.
pub type Damage = Vec<(u16, bool, Vec<u8>)>;

pub fn damaged(sound: &[u8], damage: &Damage) -> Vec<u8> {
    let mut bytes = sound.to_vec();
    for (place, inserts, new) in damage {
        let start = usize::from(*place) % bytes.len();
        let end = if *inserts { start } else { bytes.len().min(start + new.len()) };
        bytes.splice(start..end, new.iter().copied());
    }
    bytes
}

pub fn sound_layer() -> Vec<u8> {
    let mut writer = LayerWriter::new(Vec::new(), 1 << 20).unwrap();
    writer.write(0, &[1; 512]).unwrap();
    writer.zero(4096, 8192).unwrap();
    writer.write(1 << 19, &[2; 1024]).unwrap();
    writer.finish().unwrap()
}

/// Stacks the file on a sound layer, and reads both ends of all that the stack has.
pub fn read_layer(file: Vec<u8>) {
    let open = |file| Layer::open("fuzzed", Arc::new(file)).map(Arc::new);
    let Ok(layer) = open(file) else { return };
    let _ = layer.write_to(std::io::sink());
    let Ok(stack) = Stack::new(vec![open(sound_layer()).unwrap(), layer]) else { return };
    for range in stack.data_ranges() {
        assert!(range.start < range.end && range.end <= stack.size());
        let _ = stack.read_at(&mut [0; 8192], range.start);
        let _ = stack.read_at(&mut [0; 512], range.end - 512);
    }
}
