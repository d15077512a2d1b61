//! Models with latent attention.

use baton_check::Scenario;
use baton_fixtures::{LATENT_MODELS, random_checkpoint};
use baton_model::Checkpoint;

use crate::families::{assert_families_conform, assert_kernels_are_right};
use crate::{kit, on_emulator, options, start};

fn with_latents(latent_size: usize, rotated_size: usize) -> Checkpoint {
    let changes = [
        ("model_type", "deepseek_v3".into()),
        ("num_attention_heads", 3.into()),
        ("num_key_value_heads", 3.into()),
        ("q_lora_rank", 32.into()),
        ("kv_lora_rank", latent_size.into()),
        ("qk_rope_head_dim", rotated_size.into()),
    ];
    random_checkpoint(&changes).unwrap()
}

#[test]
fn every_latent_model_matches_transformers_with_the_same_bits_in_any_batch_and_on_two_unfused_ranks() {
    on_emulator(&[], || assert_families_conform(&LATENT_MODELS, 2));
}

/// The crowd has tokens that are not finite, and the pages start with NaNs.
#[test]
fn latents_of_several_splits_are_invariant() {
    on_emulator(&[("MULTIPROCESSORS", "8")], || {
        kit(options(1, true)).is_invariant(Scenario { tokens: 280, ..Scenario::of("deepseek_v3") }).unwrap();
    });
}

/// DeepSeek V3's has four parts. The other has two, of which only one gets a second piece of the rotated key.
#[test]
fn latents_of_several_parts_are_right_on_a_card_with_little_shared_memory() {
    on_emulator(&[("CAPABILITY", "89")], || {
        for (latent_size, rotated_size) in [(512, 64), (160, 48)] {
            assert_kernels_are_right(&with_latents(latent_size, rotated_size));
        }
    });
}

#[test]
fn a_latent_of_too_many_parts_is_refused() {
    on_emulator(&[], || {
        let error = start(options(1, true), &with_latents(176, 16), 16).err().unwrap();
        assert!(error.to_string().contains("the model's latent has 176 values"), "{error}");
    });
}
