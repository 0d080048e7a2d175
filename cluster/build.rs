fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../proto/cluster.proto");
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .extern_path(".aenv.cluster.Key", "crate::Key")
        .compile_fds(protox::compile(["cluster.proto"], ["../proto"])?)?;
    Ok(())
}
