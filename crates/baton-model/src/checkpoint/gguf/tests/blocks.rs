//! Each type of block holds the weights that other readers find in it.

use baton_quant::{BlockType, Packed};
use candle_core::Device::Cpu;
use candle_core::quantized::GgmlDType;
use candle_core::quantized::ggml_file::qtensor_from_ggml;
use serde::Deserialize;

use crate::fixtures;

/// The weights of one row of blocks.
fn unpack(kind: BlockType, stored: &[u8]) -> Vec<f32> {
    let encoding = kind.encoding();
    let inputs = stored.len() / kind.bytes() * kind.weights();
    let mut bytes = vec![0xff; encoding.row_bytes(inputs)];
    kind.repack(stored, &mut bytes);
    Packed { encoding, inputs, bytes: &bytes, order: &[] }.unpack()
}

#[test]
fn random_blocks_hold_the_weights_that_candle_finds() {
    for (kind, theirs) in [
        (BlockType::Q4_0, GgmlDType::Q4_0),
        (BlockType::Q4_1, GgmlDType::Q4_1),
        (BlockType::Q5_0, GgmlDType::Q5_0),
        (BlockType::Q5_1, GgmlDType::Q5_1),
        (BlockType::Q8_0, GgmlDType::Q8_0),
        (BlockType::Q2_K, GgmlDType::Q2K),
        (BlockType::Q3_K, GgmlDType::Q3K),
        (BlockType::Q4_K, GgmlDType::Q4K),
        (BlockType::Q5_K, GgmlDType::Q5K),
        (BlockType::Q6_K, GgmlDType::Q6K),
    ] {
        assert_eq!((kind.weights(), kind.bytes()), (theirs.block_size(), theirs.type_size()));
        let mut stored = vec![0; 32 * kind.bytes()];
        blake3::Hasher::new().finalize_xof().fill(&mut stored);
        let tensor = qtensor_from_ggml(theirs, &stored, vec![32 * kind.weights()], &Cpu).unwrap();
        let wanted: Vec<f32> = tensor.dequantize(&Cpu).unwrap().to_vec1().unwrap();
        assert!(wanted.iter().filter(|weight| weight.is_finite()).count() > wanted.len() / 2);
        for (index, (got, wanted)) in unpack(kind, &stored).into_iter().zip(wanted).enumerate() {
            assert!(got == wanted || !(got.is_finite() || wanted.is_finite()), "{kind:?}, weight {index}");
        }
    }
}

#[test]
fn the_types_that_candle_lacks_hold_the_weights_that_gguf_py_finds() {
    #[derive(Deserialize)]
    struct Case {
        bytes: Vec<u8>,
        weights: Vec<f32>,
    }

    let cases: Vec<Case> = fixtures::expected("gguf-blocks");
    for (index, kind) in [BlockType::IQ4_NL, BlockType::MXFP4, BlockType::IQ4_XS].into_iter().enumerate() {
        assert_eq!(unpack(kind, &cases[index].bytes), cases[index].weights, "{kind:?}");
    }
}
