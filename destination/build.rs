//! Compiles the gRPC definitions, with no `protoc`.

use std::{env, error::Error, fs, path::Path};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["destination.proto"], ["proto"])?;
    fs::write(
        Path::new(&env::var("OUT_DIR")?).join("descriptors.bin"),
        descriptors.encode_to_vec(),
    )?;
    tonic_prost_build::configure()
        .btree_map(".")
        .extern_path(".rhumb.destination.v1.Explanation", "::rhumb_destination_core::Explanation")
        .compile_fds(descriptors)?;
    Ok(())
}
