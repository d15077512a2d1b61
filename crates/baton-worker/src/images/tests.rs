//! Images on a real driver.

use baton_core::{Reason, Report};

use crate::WorkerConfig;
use crate::testing::{Running, fixture, tiny_config};

#[tokio::test]
async fn features_are_cached_within_their_bound_and_a_broken_file_fails_alone() {
    let file = std::fs::read(fixture("images/wide.png")).unwrap();
    let mut broken = file.clone();
    broken[file.len() / 2..][..16].fill(0);
    let mut results = Vec::new();
    for (image_cache_mib, encoded, reused) in [(None, 3, 3), (Some(0), 6, 0)] {
        let mut worker = Running::start(&WorkerConfig { image_cache_mib, ..tiny_config("idefics3") }).await;
        assert!(worker.link.hello.load.encoder_cost.of_tile(4) > 0.0);
        let Report::Failed(error) = worker.score_image(10, &broken).await.result else { panic!() };
        assert_eq!(error.reason, Reason::InvalidRequest);
        assert!(error.message.starts_with("image 1 of the prompt: the image"), "{error}");

        results.push([worker.score_image(10, &file).await, worker.score_image(20, &file).await]);
        let images = &worker.metrics.images;
        assert_eq!((images.encoded_tiles.get(), images.reused_tiles.get()), (encoded, reused));
        assert_eq!(images.decodings.failed.get(), 1);
        worker.stop().await;
    }
    assert!(matches!(results[0][1].result, Report::Scored(_)));
    assert_eq!(results[0], results[1]);
}
