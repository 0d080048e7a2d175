fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=daemon.proto");
    #[cfg(feature = "daemon")]
    tonic_prost_build::configure().compile_fds(protox::compile(["daemon.proto"], ["."])?)?;
    Ok(())
}
