//! Golden files, which record results that may change only when a version number is raised.
//!
//! With `BATON_REWRITE_GOLDEN=1`, [`GoldenFile::check`] writes what it found. It adds new cases at any time, but
//! changes a recorded case only if the version has risen.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use baton_core::{AdapterSlot, Draw};
use baton_engine::{Executor, Pick, Step};
use baton_fixtures::{self as fixtures, TINY_MODELS};
use baton_model::{Checkpoint, Window};
use baton_quant::{Encoding, KvEncoding};

use super::{Conformance, Scenario};
use crate::compare::digest;
use crate::{Driver, Outcome, SeededRng, digest_bits, ensure};

const REWRITE: &str = "BATON_REWRITE_GOLDEN";
/// How many of a sequence's last blocks are run one block to a step, as in a decode.
const DECODED_BLOCKS: usize = 6;

/// One line of text for each named case.
pub type GoldenCases = BTreeMap<String, String>;

impl Scenario {
    /// Every tiny model, the block mask, windows with sinks, and sequences of several blocks of keys.
    pub fn golden() -> Vec<Self> {
        let llama = Self::of("llama");
        let mut scenarios = TINY_MODELS.map(Self::of).to_vec();
        scenarios.extend([
            Self { block: 4, ..Self::of("sdar") },
            Self { block: 4, ..Self::of("sdar-sort") },
            Self { window: Some(Window { size: 21, sinks: 4 }), ..llama },
            Self { tokens: 800, ..llama },
            Self { tokens: 600, window: Some(Window { size: 263, sinks: 3 }), ..llama },
        ]);
        scenarios
    }

    /// An int8 cache under each kind of mask, and with soft caps, null logits and shared layers.
    pub fn golden_int8() -> Vec<Self> {
        let mut scenarios = vec![
            Self { block: 4, ..Self::of("sdar") },
            Self { tokens: 300, window: Some(Window { size: 263, sinks: 3 }), ..Self::of("llama") },
        ];
        scenarios.extend(["gemma2", "gpt_oss", "gemma4"].map(|model| Self { tokens: 48, ..Self::of(model) }));
        scenarios.into_iter().map(Self::in_int8).collect()
    }

    fn name(&self) -> String {
        let mut name = format!("{}, {} tokens", self.model, self.tokens);
        if let Some(Window { size, sinks }) = self.window {
            name += &format!(", window {size}, {sinks} sinks");
        }
        if self.block > 1 {
            name += &format!(", blocks of {}", self.block);
        }
        if self.kv_encoding != KvEncoding::Bf16 {
            name += &format!(", {} KV", self.kv_encoding.name());
        }
        name
    }
}

impl Conformance<'_> {
    /// Runs each scenario through prefill and then decode. Returns digests of the bits of all its logits and log-probs,
    /// and its last log-prob, which shows how large a change is.
    pub fn golden_bits(&self, scenarios: &[Scenario]) -> Outcome<GoldenCases> {
        let case = |scenario: &Scenario| {
            let checkpoint = scenario.checkpoint()?;
            Ok((scenario.name(), self.bits_of(&checkpoint, scenario.tokens, scenario.block)?))
        };
        scenarios.iter().map(case).collect()
    }

    /// [`Self::golden_bits`] for a tiny model with random weights, in each of [`Encoding::SAMPLES`].
    pub fn golden_bits_of_encodings(&self) -> Outcome<GoldenCases> {
        // Its MLP is wider than the 256 weights that share a factor, and ends in a short group.
        let model = fixtures::random_checkpoint(&[("intermediate_size", 272.into())])?;
        let case = |encoding: Encoding| {
            let checkpoint = model.with_encodings(Some(encoding), KvEncoding::Bf16);
            Ok((format!("random weights in {encoding}"), self.bits_of(&checkpoint, 24, 1)?))
        };
        Encoding::SAMPLES.into_iter().map(case).collect()
    }

    /// [`Self::golden_bits`] for a dense model, and for one with experts and latent attention, each with an adapter
    /// that PEFT wrote.
    pub fn golden_bits_of_adapters(&self) -> Outcome<GoldenCases> {
        let case = |name: &str| {
            let (base, adapter) = fixtures::open_adapter(name)?;
            let driver = self.driver_with(&base, Arc::new(adapter), 24)?;
            Ok((format!("{name}, 24 tokens"), bits(driver, 24, 1, Some(AdapterSlot(0)))?))
        };
        ["lora-llama", "lora-deepseek_v3"].into_iter().map(case).collect()
    }

    fn bits_of(&self, checkpoint: &Checkpoint, tokens: usize, block: u32) -> Outcome<String> {
        bits(self.driver(checkpoint, tokens)?, tokens, block, None)
    }
}

fn bits(mut driver: Driver, tokens: usize, block: u32, adapter: Option<AdapterSlot>) -> Outcome<String> {
    let sequence =
        driver.sequence(SeededRng::new(7).tokens(tokens + 1, driver.vocab), block).with_adapter(adapter);
    let width = block as usize;
    let prefilled = tokens.saturating_sub(DECODED_BLOCKS * width);
    let mut rows = driver.scorable_rows(prefilled, block);
    rows.extend((prefilled..tokens).step_by(width).map(|start| start..start + width));

    let mut logits = Vec::new();
    let mut logprobs = Vec::new();
    for positions in rows {
        let mut step = Step::default();
        step.outputs = sequence.add_row(&mut step, positions.clone()).collect();
        driver.executor.forward(&step)?;
        let mut picks = Vec::new();
        for (output, position) in positions.enumerate() {
            logits.extend(driver.read_logits(output)?);
            let given = Some(sequence.tokens[position + 1]);
            let draw = Draw { given, logprobs: Some(0), ..Draw::default() };
            picks.push(Pick { output: output as u32, slot: None, draw });
        }
        for drawn in driver.draw(&picks)? {
            logprobs.push(drawn.and_then(|drawn| drawn.logprob).ok_or("a token has no log-prob")?);
        }
    }
    let last = logprobs.last().ok_or("the scenario has no tokens")?;
    Ok(format!("logits {}, log-probs {}, last {last:?}", digest_bits(&logits), digest_bits(&logprobs)))
}

/// A file of recorded results, and the current version of the code that computes them.
pub struct GoldenFile {
    path: PathBuf,
    version: u32,
}

impl GoldenFile {
    /// The file `tests/fixtures/golden/{name}.txt`. To start a new one, make it empty and rewrite it.
    pub fn new(name: &str, version: u32) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/golden");
        Self { path: folder.join(format!("{name}.txt")), version }
    }

    /// Fails unless the file has this version and records every one of `found`.
    pub fn check(&self, found: &GoldenCases) -> Outcome {
        let rewrite = std::env::var_os(REWRITE).is_some();
        let outcome = if rewrite { self.rewrite(found) } else { self.compare(found) };
        outcome.map_err(|error| format!("{}: {error}", self.path.display()).into())
    }

    fn compare(&self, found: &GoldenCases) -> Outcome {
        let recorded = Record::parse(&fs::read_to_string(&self.path)?)?;
        ensure!(
            recorded.version == self.version,
            "it is at version {} and the code at {}; rewrite it with {REWRITE}=1",
            recorded.version,
            self.version
        );
        recorded.require_unchanged(found)?;
        match found.keys().find(|name| !recorded.cases.contains_key(*name)) {
            Some(name) => Err(format!("it lacks `{name}`; add that with {REWRITE}=1").into()),
            None => Ok(()),
        }
    }

    fn rewrite(&self, found: &GoldenCases) -> Outcome {
        let text = fs::read_to_string(&self.path)?;
        let mut record = if text.is_empty() { Record::default() } else { Record::parse(&text)? };
        ensure!(
            record.version <= self.version,
            "it is at version {}, and versions only rise",
            record.version
        );
        if record.version < self.version {
            record = Record { version: self.version, cases: GoldenCases::new() };
        }
        record.require_unchanged(found)?;
        record.cases.extend(found.clone());
        Ok(fs::write(&self.path, record.render())?)
    }
}

/// What a golden file holds. Its last line is a checksum, so that a case cannot be edited in place.
#[derive(Default)]
struct Record {
    version: u32,
    cases: GoldenCases,
}

impl Record {
    fn parse(text: &str) -> Outcome<Self> {
        let mut lines = text.lines();
        let version =
            lines.next().and_then(|line| line.strip_prefix("version ")).ok_or("it has no version")?;
        let cases = lines.filter_map(|line| line.split_once(": "));
        let cases = cases.map(|(name, result)| (name.to_owned(), result.to_owned())).collect();
        let record = Self { version: version.parse()?, cases };
        ensure!(
            record.render() == text,
            "its checksum is wrong; restore it, and rewrite it with {REWRITE}=1"
        );
        Ok(record)
    }

    fn render(&self) -> String {
        let mut text = format!("version {}\n", self.version);
        for (name, result) in &self.cases {
            text += &format!("{name}: {result}\n");
        }
        format!("{text}checksum {}\n", digest(text.as_bytes()))
    }

    fn require_unchanged(&self, found: &GoldenCases) -> Outcome {
        let mut changes = String::new();
        for (name, result) in found {
            if let Some(recorded) = self.cases.get(name).filter(|recorded| *recorded != result) {
                changes += &format!("\n{name}\n  was {recorded}\n  is  {result}");
            }
        }
        ensure!(
            changes.is_empty(),
            "results moved within version {}. If that is meant, raise the version in the code, and rewrite the \
             file with {REWRITE}=1.{changes}",
            self.version
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_changes_only_with_a_higher_version() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("golden.txt");
        let at = |version| GoldenFile { path: path.clone(), version };
        let case = |name: &str, result: &str| GoldenCases::from([(name.to_owned(), result.to_owned())]);
        let refusal = |outcome: Outcome| outcome.unwrap_err().to_string();

        assert!(at(1).rewrite(&case("a", "1")).is_err(), "a deleted file is not made anew");
        fs::write(&path, "").unwrap();
        at(1).rewrite(&case("a", "1")).unwrap();
        assert!(refusal(at(1).compare(&case("b", "5"))).contains("lacks `b`"));
        at(1).rewrite(&case("b", "5")).unwrap();
        at(1).compare(&case("a", "1")).unwrap();

        assert!(refusal(at(1).compare(&case("a", "2"))).contains("raise the version"));
        assert!(refusal(at(1).rewrite(&case("a", "2"))).contains("raise the version"));
        assert!(refusal(at(2).compare(&case("a", "1"))).contains("at version 1"));
        at(2).rewrite(&case("a", "2")).unwrap();
        at(2).compare(&case("a", "2")).unwrap();
        assert!(refusal(at(1).rewrite(&case("a", "1"))).contains("only rise"));

        fs::write(&path, fs::read_to_string(&path).unwrap().replace("a: 2", "a: 3")).unwrap();
        assert!(refusal(at(2).compare(&case("a", "3"))).contains("checksum"));
    }
}
