//! A blob's recipe, a record, and a record's key.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    aenv_store::fuzzing::recipe(bytes);
    aenv_store::fuzzing::record(bytes);
});
