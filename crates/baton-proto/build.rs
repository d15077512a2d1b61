//! Generates the wire types from `proto/` with protox, so that no system `protoc` is needed.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;
use tonic_prost_build::Config;

const PUBLIC: [&str; 2] = ["baton/v1/inference.proto", "baton/v1/admin.proto"];
const LINK: [&str; 2] = ["baton/link/v1/link.proto", "baton/link/v1/pages.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto/baton");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let public = protox::compile(PUBLIC, ["proto"])?;
    fs::write(out.join("baton.v1.bin"), public.encode_to_vec())?;
    let mut named = Config::new();
    named.enable_type_names();
    tonic_prost_build::configure()
        .btree_map(".")
        .bytes(".baton.v1.Image")
        .codec_path("crate::codec::BoundedCodec")
        .compile_fds_with_config(public, named)?;
    tonic_prost_build::configure()
        .boxed(".baton.link.v1.Job.task.generate")
        .bytes(".baton.link.v1.ReadPagesResponse.contents")
        .bytes(".baton.link.v1.Media")
        .bytes(".baton.link.v1.FilePiece")
        .compile_fds(protox::compile(LINK, ["proto"])?)?;
    Ok(())
}
