//! Checks a device's kernels one by one, each against the interpreter on the device's own inputs.

mod inspect;
mod trial;
mod weights;

use baton_core::{SlotId, TokenId};
use baton_engine::{Input, Pick, Step};
use baton_model::program::{BufferId, Op, Route};

pub use self::inspect::{Inspect, KernelTrace};
pub use self::trial::Trial;
use self::trial::{OUTPUTS, Trace};
use crate::compare::{INT8_TOLERANCE_FACTOR, KERNEL_TOLERANCE, require_within};
use crate::sampling::{check_draw, random_draw};
use crate::{Finding, Outcome, SeededRng, ensure, require_close, require_same_bits};

impl<D: Inspect> Trial<D> {
    /// Returns a finding for each result that the device exposes. It stops at the first failure, since all later
    /// kernels have wrong inputs.
    pub fn check_kernels(&mut self) -> Vec<Finding> {
        let mut findings = Vec::new();
        if let Err(error) = self.check_all(&mut findings) {
            findings.push(Finding::new("the forward pass", Err(error)));
        }
        let failure = findings.iter().position(|finding| finding.outcome.is_err());
        findings.truncate(failure.map_or(usize::MAX, |index| index + 1));
        findings
    }

    /// After [`Self::check_kernels`]: whether attention still gives the prefill and the decode the same bits.
    pub fn check_attention_again(&mut self) -> Outcome {
        let prefill = self.trace(&self.prefill())?;
        let checked = self.checked_prefill.as_ref().ok_or("the kernels have not been checked")?;
        for output in self.mixer_outputs() {
            let width = self.interpreter.program[output].width;
            require_same_bits(prefill.require(output)?.1, checked.require(output)?.1, width)?;
        }
        for finding in self.check_decode(&prefill)? {
            finding.outcome?;
        }
        Ok(())
    }

    /// After [`Self::check_kernels`]: whether a decode's logits keep their bits when `change` is made.
    pub fn check_decode_across(&mut self, change: impl FnOnce(&mut D)) -> Outcome {
        let expected = self.decode_logits()?;
        // A different step runs in between, so that a decode which did nothing cannot pass with the old results.
        self.trace(&self.short_prefill())?;
        change(&mut self.device);
        require_same_bits(&self.decode_logits()?, &expected, expected.len())
    }

    fn check_all(&mut self, findings: &mut Vec<Finding>) -> Outcome {
        let step = self.prefill();
        let prefill = self.trace(&step)?;
        for op in self.interpreter.program.ops.clone() {
            self.check_op(&op, &step, &prefill, findings)?;
        }
        findings.extend(self.check_decode(&prefill)?);
        findings.extend(self.check_sampler()?);
        self.checked_prefill = Some(prefill);
        Ok(())
    }

    /// Runs `op` on the interpreter, and compares its results with the device's. The interpreter then continues from
    /// the device's values, so that rounding errors do not accumulate.
    fn check_op(&mut self, op: &Op, step: &Step, trace: &Trace, findings: &mut Vec<Finding>) -> Outcome {
        let last_kernel = trace.kernels.len().checked_sub(1).ok_or("the device shows no kernel")?;
        if let Op::Logits(logits) = op {
            let subject = format!("{} (hidden states)", trace.suspect_kernels(last_kernel));
            findings.push(self.check_and_continue_from(
                subject,
                logits.input,
                &trace.hidden,
                KERNEL_TOLERANCE,
            )?);
        }
        self.interpreter.run_op(op, step)?;
        for output in op.outputs() {
            for (kernel, found) in trace.copies_of(output) {
                let subject = format!("{} ({})", trace.suspect_kernels(kernel), self.describe(output));
                findings.push(match op {
                    Op::Route(route) => Finding::new(subject, self.check_expert_choices(route, found)),
                    _ => self.check_and_continue_from(subject, output, found, self.tolerance(op))?,
                });
            }
        }
        if let Op::Logits(_) = op {
            let outcome = compare(
                KERNEL_TOLERANCE,
                &trace.logits,
                &self.interpreter.logits.concat(),
                self.interpreter.program.vocab,
            );
            findings.push(Finding::new(format!("{} (logits)", trace.suspect_kernels(last_kernel)), outcome));
        }
        Ok(())
    }

    /// The tolerance for the results of `op`. Rounding inputs to 8 bits affects a matmul, and any operation that is
    /// fused with it.
    fn tolerance(&self, op: &Op) -> f32 {
        let follows_product =
            matches!(op, Op::MatMul(_) | Op::ExpertMatMul(_) | Op::Activate(_) | Op::Gelu(_) | Op::Add(_));
        let is_coarse =
            D::ROUNDS_TO_BYTES && follows_product && self.interpreter.program.integer_share() > 0.0;
        if is_coarse { INT8_TOLERANCE_FACTOR * KERNEL_TOLERANCE } else { KERNEL_TOLERANCE }
    }

    /// Compares the device's values of `buffer` with the interpreter's. If they agree, the interpreter continues from
    /// the device's.
    fn check_and_continue_from(
        &mut self,
        subject: String,
        buffer: BufferId,
        found: &[f32],
        tolerance: f32,
    ) -> Outcome<Finding> {
        let width = self.interpreter.program[buffer].width;
        let outcome = compare(tolerance, found, &self.interpreter.values(buffer)?, width);
        if outcome.is_ok() {
            self.interpreter.replace(buffer, found)?;
        }
        Ok(Finding::new(subject, outcome))
    }

    /// The device must choose the interpreter's experts, and give them about the same weights. One token may
    /// differ, since the last bit of an exponential can decide a near-tie.
    fn check_expert_choices(&mut self, route: &Route, found: &[f32]) -> Outcome<String> {
        let expected = self.interpreter.values(route.choices)?;
        ensure!(found.len() == expected.len(), "there are {} values, not {}", found.len(), expected.len());
        let count = route.per_token;
        let width = self.interpreter.program[route.choices].width;
        let mut found_weights = Vec::new();
        let mut expected_weights = Vec::new();
        let mut has_differed = false;
        for (token, (found, expected)) in found.chunks(width).zip(expected.chunks(width)).enumerate() {
            let experts = &found[..count];
            let wanted = &expected[..count];
            if experts == wanted {
                found_weights.extend(&found[count..2 * count]);
                expected_weights.extend(&expected[count..2 * count]);
                continue;
            }
            let exist = experts.iter().all(|expert| (0.0..route.experts as f32).contains(expert));
            ensure!(exist && !has_differed, "token {token} has the experts {experts:?}, not {wanted:?}");
            has_differed = true;
        }
        self.interpreter.replace(route.choices, found)?;
        compare(KERNEL_TOLERANCE, &found_weights, &expected_weights, count)
    }

    fn describe(&self, buffer: BufferId) -> String {
        let program = &self.interpreter.program;
        let is_windowed = |op: &Op| matches!(op, Op::Attend(attend) if attend.output == buffer && program[attend.layer].window.is_some());
        let suffix = if program.ops.iter().any(is_windowed) { ", windowed" } else { "" };
        format!("{}{suffix}", program[buffer].name)
    }

    /// The results of the operations that read earlier tokens.
    fn mixer_outputs(&self) -> Vec<BufferId> {
        let ops = self.interpreter.program.ops.iter();
        ops.filter(|op| matches!(op, Op::Attend(_) | Op::AttendLatent(_) | Op::Scan(_)))
            .flat_map(Op::outputs)
            .collect()
    }

    /// Whether attention and scans give the last token of the `prefill` the same bits when it runs alone.
    fn check_decode(&mut self, prefill: &Trace) -> Outcome<Vec<Finding>> {
        let mut findings = Vec::new();
        // An encoder never decodes. Its layer norm also makes the next matmul inexact, so a library's matmul could give
        // other bits in a smaller step.
        if self.interpreter.program.ops.iter().any(|op| matches!(op, Op::LayerNorm(_))) {
            return Ok(findings);
        }
        let decode = self.trace(&self.decode())?;
        for output in self.mixer_outputs() {
            let (kernel, alone) = decode.require(output)?;
            let (_, together) = prefill.require(output)?;
            let outcome = require_same_bits(alone, &together[together.len() - alone.len()..], alone.len())
                .map(|()| "the bits of the prefill".into())
                .map_err(|error| format!("a decode has other bits than the prefill: {error}"));
            let subject = format!("{} (decode, {})", decode.suspect_kernels(kernel), self.describe(output));
            findings.push(Finding::new(subject, outcome));
        }
        Ok(findings)
    }

    /// Checks draws from some logits, and then that the drawn tokens are embedded from their slots.
    fn check_sampler(&mut self) -> Outcome<[Finding; 2]> {
        let mut step = self.short_prefill();
        let logits = self.trace(&step)?.logits;
        let vocab = self.interpreter.program.vocab;
        let mut rng = SeededRng::new(5);
        let rows = logits.chunks(vocab);
        let pick =
            |(output, row)| Pick { output, slot: Some(SlotId(output)), draw: random_draw(&mut rng, row) };
        let picks: Vec<Pick> = (0..).zip(rows.clone()).map(pick).collect();
        let drawn = self.draw(&picks)?;
        let mut cases = picks.iter().zip(rows).zip(&drawn);
        let draws = cases.try_for_each(|((pick, row), drawn)| check_draw(row, &pick.draw, drawn.as_ref()));

        for (slot, drawn) in drawn.iter().enumerate() {
            step.inputs[slot] = Input::Slot(SlotId(slot as u32));
            self.interpreter.slots[slot] = drawn.as_ref().map_or(TokenId(0), |drawn| drawn.token);
        }
        let embed = self.interpreter.program.ops[0].clone();
        let embedding = embed.outputs()[0];
        self.interpreter.run_op(&embed, &step)?;
        let trace = self.trace(&step)?;
        let (kernel, embedded) = trace.require(embedding)?;
        let program = &self.interpreter.program;
        let expected = self.interpreter.values(embedding)?;
        // A device may round the weights of a quantized table.
        let slots = if matches!(&embed, Op::Embed(embed) if program[embed.table].encoding.is_some()) {
            require_close(embedded, &expected, program.hidden).map(drop)
        } else {
            require_same_bits(embedded, &expected, program.hidden)
        };
        Ok([
            Finding::new(
                format!("{} (draws)", D::SAMPLER),
                draws.map(|()| format!("{OUTPUTS} × {vocab}, as the plain sampler")),
            ),
            Finding::new(
                format!("{} (from slots)", trace.suspect_kernels(kernel)),
                slots.map(|()| "the tokens that were drawn".into()),
            ),
        ])
    }
}

fn compare(tolerance: f32, found: &[f32], expected: &[f32], width: usize) -> Outcome<String> {
    let error = require_within(tolerance, found, expected, width)?;
    Ok(format!("{} × {width}, within {:.2}%", expected.len() / width, 100.0 * error))
}
