//! A worker with a custom logit processor, which never lets a token follow itself.
//!
//! ```sh
//! cargo run --release --example logit_processor -- HuggingFaceTB/SmolLM2-135M-Instruct &
//! cargo run --release -- router --worker 127.0.0.1:50061 &
//! cargo run --release -- generate "Say ha twenty times."
//! ```

use baton_worker::{LogitProcessor, Logits, ProcessorFactory, TokenId, Worker, WorkerConfig};
use tokio_util::sync::CancellationToken;

struct NoStutter;

impl ProcessorFactory for NoStutter {
    fn start(&self, _prompt: &[TokenId], _choice: u32) -> Option<Box<dyn LogitProcessor>> {
        Some(Box::new(Self))
    }
}

impl LogitProcessor for NoStutter {
    // It reads only the tokens so far, so a generation that moves to another such worker is unchanged.
    fn process(&self, logits: &mut Logits) -> Result<(), String> {
        if let Some(&last) = logits.output().last() {
            logits.mask(last);
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut config = WorkerConfig::default();
    let mut arguments = std::env::args().skip(1);
    config.model = arguments.next().unwrap_or(config.model);
    config.listen = arguments.next().map_or(Ok(config.listen), |address| address.parse())?;
    let worker = Worker::bind(config).await?.with_processor("no-stutter 1", NoStutter);
    println!("listening on {}", worker.address());
    worker.serve(CancellationToken::new(), || println!("ready")).await
}
