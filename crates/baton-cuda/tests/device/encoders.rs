//! Encoders of text and of images, and the language models that take features.

use baton_fixtures::{IMAGE_MODELS, TEXT_ENCODERS};

use crate::{kit, on_emulator, options};

#[test]
fn all_encoders() {
    on_emulator(&[], || {
        let only = std::env::var("ONLY").unwrap_or_default();
        for ranks in [1, 2] {
            for model in TEXT_ENCODERS.into_iter().chain(IMAGE_MODELS).filter(|model| model.contains(&only)) {
                let start = std::time::Instant::now();
                let own = kit(options(ranks, true));
                let outcome = if TEXT_ENCODERS.contains(&model) {
                    own.matches_sentence_transformers(model)
                } else {
                    own.matches_transformers_on_images(model, &kit(options(1, true)))
                };
                use std::io::Write;
                writeln!(
                    std::fs::OpenOptions::new().append(true).create(true).open("/tmp/cuda2_all.log").unwrap(),
                    "{model} {ranks} {outcome:?} {:?}",
                    start.elapsed()
                )
                .unwrap();
            }
        }
    });
}
