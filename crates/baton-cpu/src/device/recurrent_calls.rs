//! Looks up the operands of the recurrent operations, and calls their kernels.

use baton_model::program::{Conv, Rule, Scan};

use super::calls::ForwardPass;
use super::reserved::ReservedMemory;
use crate::kernels::recurrent::{Convolution, Recurrence, ScanInputs, ScanRule, States};
use crate::lanes::Lanes;

impl ForwardPass<'_> {
    pub(super) fn conv<L: Lanes>(&mut self, lanes: L, conv: &Conv) {
        let program = self.program;
        let weights = self.weights;
        let ReservedMemory { workspace, cache, .. } = self.memory;
        let (from, to) = workspace.open(lanes, conv.output);
        let layout = &program.cache.state;
        let layer = &program[conv.layer];
        let convolution = Convolution {
            input: from.rows(conv.input),
            weights: &weights[conv.weights],
            bias: conv.bias.map(|bias| &weights[bias]),
            states: States { table: &self.step.states, cache, layout, layer },
        };
        convolution.run(lanes, self.threads, &to);
    }

    pub(super) fn scan<L: Lanes>(&mut self, lanes: L, scan: &Scan) {
        let program = self.program;
        let weights = self.weights;
        let ReservedMemory { workspace, cache, scan: space, .. } = self.memory;
        let (from, to) = workspace.open(lanes, scan.output);
        let inputs = ScanInputs {
            queries: from.rows(scan.queries),
            keys: from.rows(scan.keys),
            key_size: scan.key_size,
            time_steps: from.rows(scan.time_steps),
            time_bias: &weights[scan.time_bias],
            log_rates: &weights[scan.log_rates],
            rule: match scan.rule {
                Rule::Delta { strengths } => ScanRule::Delta { strengths: from.rows(strengths) },
                Rule::Mamba { skips, least_step, most_step } => {
                    ScanRule::Mamba { skips: &weights[skips], least_step, most_step }
                }
            },
        };
        let layout = &program.cache.state;
        let layer = &program[scan.layer];
        let recurrence = Recurrence {
            inputs,
            values: from.rows(scan.values),
            head_size: program[scan.values].head_size.expect("the values of a scan are heads"),
            first_head: scan.first_head,
            states: States { table: &self.step.states, cache, layout, layer },
        };
        recurrence.run(lanes, self.threads, space, &to);
    }
}
