//! Made-up traces of common shapes, with Poisson arrivals.

use rand::prelude::*;

use super::{Record, Trace};

const BLOCK_TOKENS: u32 = 128;
const REQUESTS_PER_SECOND: f64 = 10.0;
const DOCUMENTS: usize = 200;

/// A kind of traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Shape {
    /// Conversations that grow turn by turn, after one system prompt.
    Chat,
    /// Short questions on 200 long documents, a few of which get most of them.
    Documents,
    /// One 8,000-token prefix before every prompt.
    HotPrefix,
    /// Prompts of widely varying length that share nothing.
    Unshared,
}

/// A prefix that later prompts can extend.
#[derive(Clone, Default)]
struct Prefix {
    tokens: u32,
    blocks: Vec<u64>,
}

/// A distribution of lengths in tokens.
#[derive(Clone, Copy)]
struct LogNormal {
    median: f64,
    /// The standard deviation of the length's logarithm.
    sigma: f64,
}

/// Draws lengths, and gives each new block an id of its own.
struct Generator {
    random: StdRng,
    last_block: u64,
}

impl Generator {
    /// Draws a length of at most 20 medians.
    fn length(&mut self, LogNormal { median, sigma }: LogNormal) -> u32 {
        let normal =
            (2.0 * self.exponential()).sqrt() * (std::f64::consts::TAU * self.random.random::<f64>()).cos();
        (median * (sigma * normal).exp()).clamp(1.0, 20.0 * median) as u32
    }

    fn exponential(&mut self) -> f64 {
        -(1.0 - self.random.random::<f64>()).ln()
    }

    /// Adds `more` new tokens. The prefix's last, partial block gets a new id, since its content changes.
    fn extend(&mut self, prefix: &Prefix, more: u32) -> Prefix {
        let tokens = prefix.tokens + more;
        let mut blocks = prefix.blocks[..(prefix.tokens / BLOCK_TOKENS) as usize].to_vec();
        blocks.resize_with(tokens.div_ceil(BLOCK_TOKENS) as usize, || {
            self.last_block += 1;
            self.last_block
        });
        Prefix { tokens, blocks }
    }

    fn extend_by_about(&mut self, prefix: &Prefix, length: LogNormal) -> Prefix {
        let more = self.length(length);
        self.extend(prefix, more)
    }
}

impl Trace {
    /// Makes up a trace with ten requests a second. The same arguments always give the same trace.
    pub(crate) fn synthetic(shape: Shape, requests: usize) -> Self {
        let generator = &mut Generator { random: StdRng::seed_from_u64(1), last_block: 0 };
        let empty = Prefix::default();
        let prefixes: Vec<_> = match shape {
            Shape::Chat => vec![generator.extend(&empty, 1000)],
            Shape::Documents => (0..DOCUMENTS)
                .map(|_| generator.extend_by_about(&empty, LogNormal { median: 16_000.0, sigma: 0.6 }))
                .collect(),
            Shape::HotPrefix => vec![generator.extend(&empty, 8000)],
            Shape::Unshared => vec![empty],
        };
        // Conversations that wait for their next turn.
        let mut conversations: Vec<Prefix> = Vec::new();
        let mut seconds = 0.0;
        let record = |_| {
            seconds += generator.exponential() / REQUESTS_PER_SECOND;
            let (prompt, output_tokens) = match shape {
                Shape::Chat => {
                    let turn = generator.random.random_range(0..400);
                    let history = if turn < conversations.len() {
                        conversations.swap_remove(turn)
                    } else {
                        prefixes[0].clone()
                    };
                    let prompt = generator.extend_by_about(&history, LogNormal { median: 300.0, sigma: 1.2 });
                    let output = generator.length(LogNormal { median: 200.0, sigma: 0.7 });
                    if generator.random.random_bool(0.85) {
                        conversations.push(generator.extend(&prompt, output));
                    }
                    (prompt, output)
                }
                Shape::Documents => {
                    // The chance of a document falls as one over its rank.
                    let rank = (DOCUMENTS as f64 + 1.0).powf(generator.random.random()) as usize - 1;
                    (
                        generator.extend_by_about(&prefixes[rank], LogNormal { median: 100.0, sigma: 0.5 }),
                        generator.length(LogNormal { median: 80.0, sigma: 0.6 }),
                    )
                }
                Shape::HotPrefix => (
                    generator.extend_by_about(&prefixes[0], LogNormal { median: 500.0, sigma: 0.8 }),
                    generator.length(LogNormal { median: 100.0, sigma: 0.6 }),
                ),
                Shape::Unshared => (
                    generator.extend_by_about(&prefixes[0], LogNormal { median: 2000.0, sigma: 1.0 }),
                    generator.length(LogNormal { median: 150.0, sigma: 0.8 }),
                ),
            };
            Record { seconds, prompt_tokens: prompt.tokens, output_tokens, blocks: prompt.blocks, copy: 0 }
        };
        Self::new(BLOCK_TOKENS, (0..requests).map(record).collect())
    }
}
