fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=daemon.proto");
    println!("cargo:rerun-if-changed=aenv.proto");
    #[cfg(feature = "daemon")]
    tonic_prost_build::configure().compile_fds(protox::compile(["daemon.proto"], ["."])?)?;
    #[cfg(feature = "public")]
    {
        let mut compiler = protox::Compiler::new(["."])?;
        compiler.include_imports(true).include_source_info(true).open_file("aenv.proto")?;
        let descriptors = std::path::Path::new(&std::env::var("OUT_DIR")?).join("aenv.v1.bin");
        std::fs::write(descriptors, compiler.encode_file_descriptor_set())?;
        tonic_prost_build::configure().build_client(false).bytes(".").compile_fds(compiler.file_descriptor_set())?;
    }
    Ok(())
}
