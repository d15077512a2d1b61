//! A device's speed as the doctor's stage `steps` measures it.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::deserialize_whole;

/// The weights of a smaller model stay in a processor's caches, so its rates say nothing of other models.
const MIN_REPRESENTATIVE_BYTES: f64 = 64e6;

/// What a worker takes as `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    /// The processor.
    Cpu,
    /// NVIDIA GPUs.
    Cuda,
}

/// The size and speed of one worker's device. The rates are those of all its ranks together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeasuredRates {
    /// What was measured.
    pub device: DeviceKind,
    /// The doctor's `--tensor-parallel`.
    #[serde(deserialize_with = "deserialize_whole")]
    pub ranks: usize,
    /// The processor threads that the doctor could use.
    #[serde(deserialize_with = "deserialize_whole")]
    pub threads: usize,
    /// The free memory of one GPU, or of the host if the device is the processor.
    #[serde(deserialize_with = "deserialize_whole")]
    pub memory_bytes: u64,
    /// The most sequences in a step.
    #[serde(deserialize_with = "deserialize_whole")]
    pub slots: u32,
    /// The most tokens in a step.
    #[serde(deserialize_with = "deserialize_whole")]
    pub step_tokens: u32,
    /// The weights that a step of one token read, in the model that was timed.
    pub weight_bytes: f64,
    /// The time of steps without their attention, by rising arithmetic.
    pub matmuls: Vec<MatmulPoint>,
    /// How fast decoding reads cached keys and values.
    pub kv_bytes_per_second: f64,
    /// How fast attention computes in a long prompt.
    pub attention_flops_per_second: f64,
}

/// The time of one size of step. Both figures are per byte of weights read, so that they apply to other models.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MatmulPoint {
    /// The step's arithmetic.
    pub flops_per_byte: f64,
    /// The step's time.
    pub seconds_per_byte: f64,
}

impl MeasuredRates {
    /// The name of the doctor's check whose figures these are.
    pub const CHECK: &str = "step rates";

    /// Reads a report of `baton doctor --json`. It returns the rates of the model called `wanted`, or else
    /// those of the largest model, with that model's name.
    pub(crate) fn read(path: &Path, wanted: Option<&str>) -> Result<(String, Self)> {
        let text = baton_core::read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::choose(&text, wanted).with_context(|| {
            format!(
                "{} has no usable rates; write it with `baton doctor --stage steps --model MODEL --json`",
                path.display()
            )
        })
    }

    fn choose(report: &str, wanted: Option<&str>) -> Result<(String, Self)> {
        let report: Value = serde_json::from_str(report)?;
        let stages = report["stages"].as_array().context("it is not a doctor's report")?;
        let checks = stages.iter().filter_map(|stage| stage["checks"].as_array()).flatten();
        let mut found = Vec::new();
        for check in checks.filter(|check| check["name"] == Self::CHECK && check["outcome"] == "passed") {
            let model = check["model"].as_str().context("a check names no model")?;
            found.push((model, Self::deserialize(&check["figures"])?));
        }
        let largest =
            found.iter().max_by(|(_, one), (_, other)| one.weight_bytes.total_cmp(&other.weight_bytes));
        let named = found.iter().find(|(model, _)| Some(*model) == wanted);
        let (model, rates) = named.or(largest).context("the stage `steps` has not passed in it")?;
        ensure!(
            named.is_some() || rates.weight_bytes >= MIN_REPRESENTATIVE_BYTES,
            "it timed only {model}, which is too small to say how fast another model runs"
        );
        rates.validate()?;
        Ok(((*model).to_owned(), rates.clone()))
    }

    fn validate(&self) -> Result<()> {
        let sizes = [self.ranks, self.threads, self.slots as usize, self.step_tokens as usize];
        ensure!(
            sizes.iter().all(|size| (1..=1 << 20).contains(size)) && self.slots <= self.step_tokens,
            "ranks, threads, slots or step_tokens is out of range"
        );
        let attention = [self.kv_bytes_per_second, self.attention_flops_per_second];
        ensure!(attention.iter().all(|&rate| rate >= 1e3), "a rate of attention is below 1000 a second");
        let is_sound = |point: &MatmulPoint| {
            point.flops_per_byte > 1e-3 && (1e-18..1e-3).contains(&point.seconds_per_byte)
        };
        ensure!(
            !self.matmuls.is_empty()
                && self.matmuls.iter().all(is_sound)
                && self.matmuls.is_sorted_by(|one, next| one.flops_per_byte <= next.flops_per_byte),
            "matmuls must list positive times, by rising flops_per_byte"
        );
        Ok(())
    }

    /// The time of a step's matmuls, interpolated between the measured sizes of step. Beyond the largest, it
    /// grows in proportion to the arithmetic.
    pub(crate) fn matmul_seconds(&self, weight_bytes: f64, flops: f64) -> f64 {
        let flops_per_byte = flops / weight_bytes;
        let (below, above) = self
            .matmuls
            .split_at(self.matmuls.partition_point(|point| point.flops_per_byte < flops_per_byte));
        let seconds_per_byte = match (below.last(), above.first()) {
            (Some(low), Some(high)) => {
                let share =
                    (flops_per_byte - low.flops_per_byte) / (high.flops_per_byte - low.flops_per_byte);
                low.seconds_per_byte + share * (high.seconds_per_byte - low.seconds_per_byte)
            }
            (Some(largest), None) => largest.seconds_per_byte * flops_per_byte / largest.flops_per_byte,
            (None, _) => self.matmuls[0].seconds_per_byte,
        };
        seconds_per_byte * weight_bytes
    }
}

impl fmt::Display for MeasuredRates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let matmul_flops =
            self.matmuls.last().map_or(0.0, |point| point.flops_per_byte / point.seconds_per_byte);
        write!(
            f,
            "steps read weights at {:.1} GB/s and KV at {:.1} GB/s, and compute {:.0} GFLOP/s in matmuls and \
             {:.0} GFLOP/s in attention",
            self.matmuls.first().map_or(0.0, |point| 1e-9 / point.seconds_per_byte),
            self.kv_bytes_per_second / 1e9,
            matmul_flops / 1e9,
            self.attention_flops_per_second / 1e9
        )
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

    use super::*;

    /// A report on a processor that reads 10 GB/s and computes 100 GFLOP/s, for models of these sizes.
    pub(crate) fn report(models: &[(&str, f64)]) -> String {
        let check = |(model, weight_bytes): &(&str, f64)| {
            let figures = json!({
                "device": "cpu", "ranks": 1, "threads": 4.0, "memory_bytes": 64u64 << 30, "slots": 256,
                "step_tokens": 512, "weight_bytes": weight_bytes,
                "matmuls": [
                    {"flops_per_byte": 1, "seconds_per_byte": 1e-10},
                    {"flops_per_byte": 21, "seconds_per_byte": 2.1e-10},
                ],
                "kv_bytes_per_second": 1e10, "attention_flops_per_second": 1e11,
            });
            json!({"name": MeasuredRates::CHECK, "model": model, "outcome": "passed", "figures": figures})
        };
        json!({"stages": [{"name": "steps", "checks": models.iter().map(check).collect::<Vec<_>>()}]})
            .to_string()
    }

    #[test]
    fn matmul_times_are_interpolated_and_then_grow_with_the_arithmetic() {
        let (_, rates) = MeasuredRates::choose(&report(&[("1b", 1e9)]), None).unwrap();
        for (flops, seconds) in [(0.5e9, 0.1), (1e9, 0.1), (11e9, 0.155), (21e9, 0.21), (100e9, 1.0)] {
            assert!((rates.matmul_seconds(1e9, flops) - seconds).abs() < 1e-9, "{flops}");
        }
    }

    #[test]
    fn the_named_model_or_else_the_largest_gives_the_rates() {
        let report = report(&[("small", 1e6), ("8b", 8e9), ("1b", 1e9)]);
        for (wanted, chosen) in
            [(Some("1b"), "1b"), (Some("small"), "small"), (Some("70b"), "8b"), (None, "8b")]
        {
            assert_eq!(MeasuredRates::choose(&report, wanted).unwrap().0, chosen);
        }
    }

    #[test]
    fn a_report_without_usable_rates_is_refused_with_the_cause() {
        let sound = report(&[("1b", 1e9)]);
        for (report, cause) in [
            ("[]".to_owned(), "not a doctor's report"),
            (sound.replace("passed", "failed"), "has not passed"),
            (report(&[("small", 1e6)]), "too small"),
            (sound.replace("256", "0"), "out of range"),
            (sound.replace(":21,", ":0.5,"), "by rising flops_per_byte"),
        ] {
            let message = MeasuredRates::choose(&report, None).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
