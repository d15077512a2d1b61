//! Checks a device's kernels one by one, each against plain arithmetic on the device's own inputs.

mod inspect;
mod plain;
mod trial;
mod weights;

use baton_core::{SlotId, TokenId};
use baton_engine::{Input, Pick, Step};
use baton_model::Window;

pub use self::inspect::{Activation, Inspect};
use self::plain::Place;
pub use self::trial::Trial;
use self::trial::{Activations, OUTPUTS};
use crate::sampling::{check_draw, random_draw};
use crate::{Dice, Finding, Outcome, require_close, require_same_bits};

impl<D: Inspect> Trial<D> {
    /// Gives a finding for each kernel. A failure is the last, as all that follows it has wrong inputs.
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
        for layer in 0..self.shape.layers() {
            let found = self.attend(layer, &self.prefill())?;
            require_same_bits(&found, &self.attended[layer], self.shape.heads * self.shape.head_size)?;
            self.check_decode(layer, &found)?.outcome?;
        }
        Ok(())
    }

    /// After [`Self::check_kernels`]: whether a decode's logits keep their bits when `change` is made.
    pub fn check_decode_across(&mut self, change: impl FnOnce(&mut D)) -> Outcome {
        let expected = self.decode_logits()?;
        // Another step in between keeps a decode that did nothing from passing on the old results.
        self.inspect(0, &self.short_prefill())?;
        change(&mut self.device);
        require_same_bits(&self.decode_logits()?, &expected, expected.len())
    }

    fn check_all(&mut self, findings: &mut Vec<Finding>) -> Outcome {
        let prefill = self.prefill();
        for layer in 0..self.shape.layers() {
            let shown = self.inspect(layer, &prefill)?;
            let mut comparison =
                Comparison { trial: self, step: &prefill, shown, unseen: Vec::new(), findings };
            let attended = comparison.check_attention(layer);
            if layer == 0 {
                comparison.check_rest(&attended);
            }
            findings.push(self.check_decode(layer, &attended)?);
            self.attended.push(attended);
        }
        findings.extend(self.check_sampler()?);
        Ok(())
    }

    /// Draws from some logits, and embeds the tokens from the slots where that leaves them.
    fn check_sampler(&mut self) -> Outcome<[Finding; 2]> {
        let mut step = self.short_prefill();
        let logits = self.inspect(0, &step)?.remove(&Activation::Logits).unwrap_or_default();
        let (mut dice, rows) = (Dice::new(5), logits.chunks(self.shape.vocab));
        let pick =
            |(output, row)| Pick { output, slot: Some(SlotId(output)), draw: random_draw(&mut dice, row) };
        let picks: Vec<Pick> = (0..).zip(rows.clone()).map(pick).collect();
        let drawn = self.draw(&picks)?;
        let mut cases = picks.iter().zip(rows).zip(&drawn);
        let draws = cases.try_for_each(|((pick, row), drawn)| check_draw(row, &pick.draw, drawn.as_ref()));

        for slot in 0..OUTPUTS {
            step.inputs[slot as usize] = Input::Slot(SlotId(slot));
        }
        let embedded = self.inspect(0, &step)?.remove(&Activation::Embedded).unwrap_or_default();
        let tokens = drawn.iter().map(|drawn| drawn.as_ref().map_or(TokenId(0), |drawn| drawn.token));
        let expected: Vec<f32> = tokens.flat_map(|token| self.host.embedding.row(token.index())).collect();
        let slots = require_same_bits(&embedded, &expected, self.shape.hidden);

        let [sampler, embed] =
            [Activation::Drawn, Activation::Embedded].map(|each| self.device.kernel_name(each));
        let vocab = self.shape.vocab;
        Ok([
            Finding::new(
                format!("{sampler} (draws)"),
                draws.map(|()| format!("{OUTPUTS} × {vocab}, as the plain sampler")),
            ),
            Finding::new(
                format!("{embed} (from slots)"),
                slots.map(|()| "the tokens that were drawn".into()),
            ),
        ])
    }

    /// Whether the last token of the prefill, which gave `attended`, gets the same bits alone.
    fn check_decode(&mut self, layer: usize, attended: &[f32]) -> Outcome<Finding> {
        let alone = self.attend(layer, &self.decode())?;
        let outcome = require_same_bits(&alone, &attended[attended.len() - alone.len()..], alone.len())
            .map(|()| "the bits of the prefill".into())
            .map_err(|error| format!("a decode has other bits than the prefill: {error}"));
        let activation = Activation::Attended(layer);
        let subject =
            format!("{} (decode, {})", self.device.kernel_name(activation), activation.description());
        Ok(Finding::new(subject, outcome))
    }
}

/// Follows one step through the forward pass.
struct Comparison<'a, D: Inspect> {
    trial: &'a Trial<D>,
    step: &'a Step,
    shown: Activations,
    /// The kernels since the last result that the device showed. A wrong one may be any of these.
    unseen: Vec<String>,
    findings: &'a mut Vec<Finding>,
}

impl<D: Inspect> Comparison<'_, D> {
    /// Returns what attention gave.
    fn check_attention(&mut self, layer: usize) -> Vec<f32> {
        let Trial { shape, host, .. } = self.trial;
        let embedding = |input: &Input| match input {
            Input::Token(token) => host.embedding.row(token.index()),
            Input::Slot(_) => unreachable!("the prefill reads no slot"),
        };
        let earlier_findings = self.findings.len();
        let embedded =
            self.expect(Activation::Embedded, self.step.inputs.iter().flat_map(embedding).collect());
        let normed =
            self.expect(Activation::Normed, plain::rms_norm(&embedded, &host.norm, shape.norm_epsilon));
        let qkv = self.expect(Activation::Qkv, host.qkv.multiply(&normed));
        // Up to here every layer is the first one again.
        if layer > 0 {
            self.findings.truncate(earlier_findings);
        }

        let places = places(self.step);
        let positions = places.iter().map(|place| place.position);
        let window = shape.windows[layer].unwrap_or(Window { span: shape.context, sinks: 0 });
        let sink_positions = positions.clone().map(|position| position.min(window.sinks + window.span - 1));
        let for_sinks = plain::rotate(shape, &qkv, &host.heads, sink_positions);
        let rotated =
            self.expect(Activation::Rotated(layer), plain::rotate(shape, &qkv, &host.heads, positions));
        self.expect(Activation::Attended(layer), plain::attend(shape, window, &places, &rotated, &for_sinks))
    }

    fn check_rest(&mut self, attended: &[f32]) {
        let Trial { shape, host, .. } = self.trial;
        let embedded = self.shown.get(&Activation::Embedded).cloned().unwrap_or_default();
        let residual =
            self.expect(Activation::AfterAttention, plain::add(&embedded, &host.output.multiply(attended)));
        let normed =
            self.expect(Activation::MlpNormed, plain::rms_norm(&residual, &host.norm, shape.norm_epsilon));
        let gate_up = self.expect(Activation::GateUp, host.gate_up.multiply(&normed));
        let gated = self.expect(Activation::Gated, plain::silu_multiply(&gate_up, shape.intermediate));
        let residual = self.expect(Activation::AfterMlp, plain::add(&residual, &host.down.multiply(&gated)));
        let hidden =
            self.expect(Activation::Hidden, plain::rms_norm(&residual, &host.final_norm, shape.norm_epsilon));
        let state = |&input: &u32| &hidden[input as usize * shape.hidden..][..shape.hidden];
        let wanted: Vec<f32> = self.step.outputs.iter().flat_map(state).copied().collect();
        self.expect(Activation::Logits, host.embedding.multiply(&wanted));
    }

    /// Compares an activation with what it should be. Returns the device's values, or else `expected`.
    fn expect(&mut self, activation: Activation, expected: Vec<f32>) -> Vec<f32> {
        self.unseen.push(self.trial.device.kernel_name(activation));
        let Some(found) = self.shown.get(&activation) else { return expected };
        let rows =
            if activation == Activation::Logits { self.step.outputs.len() } else { self.step.inputs.len() };
        let width = expected.len() / rows;
        let outcome = require_close(found, &expected, width)
            .map(|error| format!("{rows} × {width}, within {:.2}%", 100.0 * error));
        let subject = format!("{} ({})", self.unseen.join(" and "), activation.description());
        self.unseen.clear();
        self.findings.push(Finding::new(subject, outcome));
        if found.len() == expected.len() { found.clone() } else { expected }
    }
}

fn places(step: &Step) -> Vec<Place> {
    let mut places = Vec::new();
    for row in &step.rows {
        let (row_start, block) = (row.inputs.start as usize, row.block as usize);
        places.extend((0..row.inputs.len()).map(|position| Place { row_start, position, block }));
    }
    places
}
