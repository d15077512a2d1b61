//! Queues a plan's launches for one step.
//!
//! No launch waits, allocates, or depends on more of the step than its [`StepShape`]. So every launch except an
//! all-gather can be recorded in a graph.

mod adapters;
mod encoder;
mod experts;
mod heads;
mod packed;
mod recurrent;

use baton_model::Program;
use baton_model::program::{Activation, Factor, MatrixId, VectorId};

use crate::collective::Collective;
use crate::driver::{Address, Function};
use crate::experts::ExpertKernel;
use crate::grid::{launch_on_rows, threads_for};
use crate::kernels::Kernels;
use crate::packed::PackedKernel;
use crate::plan::{AddNorm, AllGather, Block, Launch, Output, Plan, Source, Target};
use crate::step::StepShape;
use crate::weights::Weights;
use crate::workspace::Workspace;
use crate::{Result, arguments};

/// Kernels that a check forces the device to use, whatever the size of the step.
#[derive(Clone, Copy, Default)]
pub(crate) struct ForcedKernels {
    pub(crate) expert: Option<ExpertKernel>,
    pub(crate) packed: Option<PackedKernel>,
}

/// Borrows everything that the launches of one step need.
pub(crate) struct Launcher<'a> {
    pub(crate) program: &'a Program,
    pub(crate) plan: &'a Plan,
    pub(crate) kernels: &'a Kernels,
    pub(crate) weights: &'a Weights,
    pub(crate) collective: Option<&'a Collective>,
    pub(crate) memory: &'a Workspace,
    pub(crate) shape: &'a StepShape,
    pub(crate) forced: ForcedKernels,
}

impl Launcher<'_> {
    pub(crate) fn launch_all(&self, launches: &[Launch]) -> Result<()> {
        launches.iter().try_for_each(|launch| self.launch(launch))
    }

    pub(crate) fn launch(&self, launch: &Launch) -> Result<()> {
        let Self { weights, memory, shape, .. } = self;
        match *launch {
            Launch::Embed { table, output } => self.embed(table, output),
            Launch::PickEmbeddings { gathered, output } => self.pick_embeddings(gathered, output),
            Launch::Copy { input, output } => self.copy(input, output),
            Launch::Add { first, second, scale, sum } => {
                self.add(self.source(first), self.source(second), scale, sum)
            }
            Launch::Scale { input, factor, gates, output } => self.scale(input, factor, gates, output),
            Launch::AddNorm(ref launch) => self.add_norm(launch),
            Launch::Activate { function, gate, up, product } => self.activate(function, gate, up, product),
            Launch::LayerNorm { ref norm, input, output } => self.layer_norm(norm, input, output),
            Launch::Gelu { input, is_exact, output } => self.gelu(input, is_exact, output),
            Launch::Feed(ref launch) => self.feed(launch),
            Launch::MatMul { input, matrix, product } => {
                weights.multiply(matrix, self.address(input), self.address(product), shape.tokens)
            }
            Launch::AddBias { product, bias } => self.add_bias(product, bias),
            Launch::Head { input, matrix } => {
                weights.multiply(matrix, self.address(input), memory.logits.address(), shape.outputs)
            }
            Launch::ReorderInputs(ref launch) => self.reorder_inputs(launch),
            Launch::PackedMatMul(ref launch) => self.packed_matmul(launch),
            Launch::CapLogits { divisor, soft_cap } => self.cap_logits(divisor, soft_cap),
            Launch::AllGather(ref gather) => self.all_gather(gather),
            Launch::NormHeads { input, weight, epsilon, output } => {
                self.norm_heads(input, weight, epsilon, output)
            }
            Launch::Rope { ref rope, input, output } => self.rope(rope, input, output),
            Launch::WriteKv { keys, values, layer } => self.write_kv(keys, values, layer),
            Launch::Rotate(ref launch) => self.rotate(launch),
            Launch::WriteLatent { latents, rotated_keys, layer } => {
                self.write_latent(latents, rotated_keys, layer)
            }
            Launch::Attend(ref launch) => self.attend(launch),
            Launch::HeadMatMul { input, matrix, heads, output } => {
                self.head_matmul(input, matrix, heads, output)
            }
            Launch::Convolve(ref convs) => self.convolve(convs),
            Launch::Scan(ref launch) => self.scan(launch),
            Launch::Route { ref route, logits, choices } => self.route(route, logits, choices),
            Launch::SortChoices { choices, ref sorted } => self.sort_choices(choices, sorted),
            Launch::ExpertMatMul(ref launch) => self.expert_matmul(launch),
            Launch::Combine { input, choices, per_token, output } => {
                self.combine(input, choices, per_token, output)
            }
            Launch::SortAdaptedChoices { choices, ref sorted } => self.sort_adapted_choices(choices, sorted),
            Launch::AdapterShrink(ref launch) => self.adapter_shrink(launch),
            Launch::AdapterExpand(ref launch) => self.adapter_expand(launch),
        }
    }

    pub(crate) fn all_gather(&self, gather: &AllGather) -> Result<()> {
        let collective = self.collective.expect("only a program for several ranks gathers");
        let words = gather.words(self.shape.tokens);
        collective.exchange.gather_from(self.address(gather.own), self.address(gather.all), words)
    }

    fn embed(&self, table: MatrixId, output: Target) -> Result<()> {
        if self.program[table].encoding.is_some() {
            return self.embed_packed(self.weights.packed(table), output);
        }
        let ids = self.program.vocab_slice();
        let arguments = arguments::Embed {
            tokens: self.memory.step.tokens(),
            slots: self.memory.sampler.slots.address(),
            table: self.weights.matrix(table),
            output: self.target(output),
            first_id: ids.start as u32,
            end_id: ids.end as u32,
        };
        self.on_rows(&self.kernels.embed, output, arguments)
    }

    fn pick_embeddings(&self, gathered: Block, output: Target) -> Result<()> {
        let arguments = arguments::PickEmbeddings {
            tokens: self.memory.step.tokens(),
            slots: self.memory.sampler.slots.address(),
            gathered: self.address(gathered),
            output: self.target(output),
            vocab_stride: self.program.vocab_stride() as u32,
        };
        self.on_rows(&self.kernels.pick_embeddings, output, arguments)
    }

    fn copy(&self, input: Source, output: Output) -> Result<()> {
        let rows = self.rows_of(output);
        let (output, wanted) = self.output(output);
        let arguments = arguments::CopyRows { input: self.source(input), output, wanted };
        launch_on_rows(&self.kernels.copy_rows, rows, output, arguments)
    }

    fn add(
        &self,
        first: arguments::Source,
        second: arguments::Source,
        scale: f32,
        sum: Target,
    ) -> Result<()> {
        self.on_rows(
            &self.kernels.add_rows,
            sum,
            arguments::AddRows { first, second, sum: self.target(sum), scale },
        )
    }

    fn add_bias(&self, product: Block, bias: VectorId) -> Result<()> {
        let width = self.program[bias].length;
        let in_every_row = arguments::Source::new(self.weights.vector(bias), 0, 0);
        self.add(
            self.source(Source::whole(product, width)),
            in_every_row,
            1.0,
            Target::exact(product, width, 1),
        )
    }

    fn scale(&self, input: Source, factor: Factor, gates: Option<Source>, output: Target) -> Result<()> {
        let mut arguments = arguments::ScaleRows {
            tokens: self.memory.step.tokens(),
            input: self.source(input),
            output: self.target(output),
            columns: Address::NULL,
            gates: self.optional_source(gates),
            learned: Address::NULL,
            constant: 0.0,
            period: 0,
            rows_per_token: output.rows_per_token as u32,
        };
        match factor {
            Factor::Constant(factor) => arguments.constant = factor,
            Factor::Learned(weight) => arguments.learned = self.weights.vector(weight),
            Factor::Columns(weights) => arguments.columns = self.weights.vector(weights),
            Factor::Sigmoid(_) => {}
            Factor::ByPosition { growth, period } => {
                arguments.constant = growth;
                arguments.period = period.min(i32::MAX as usize) as u32;
            }
        }
        self.on_rows(&self.kernels.scale_rows, output, arguments)
    }

    fn activate(&self, function: Activation, gate: Source, up: Source, product: Target) -> Result<()> {
        let silu = arguments::Activate {
            gate: self.source(gate),
            up: self.source(up),
            product: self.target(product),
            function: arguments::Activation::Silu,
            slope: 0.0,
            limit: 0.0,
        };
        let arguments = match function {
            Activation::Silu => silu,
            Activation::Gelu => arguments::Activate { function: arguments::Activation::Gelu, ..silu },
            Activation::Sigmoid => arguments::Activate { function: arguments::Activation::Sigmoid, ..silu },
            Activation::Relu => arguments::Activate { function: arguments::Activation::Relu, ..silu },
            Activation::Clamped { slope, limit } => {
                arguments::Activate { function: arguments::Activation::Clamped, slope, limit, ..silu }
            }
        };
        self.on_rows(&self.kernels.activate, product, arguments)
    }

    fn cap_logits(&self, divisor: f32, soft_cap: Option<f32>) -> Result<()> {
        let logits =
            arguments::Target::new(self.memory.logits.address(), Address::NULL, self.program.vocab_stride());
        let arguments = arguments::CapLogits { logits, divisor, cap: soft_cap.unwrap_or(0.0) };
        launch_on_rows(&self.kernels.cap_logits, self.shape.outputs, logits, arguments)
    }

    fn add_norm(&self, launch: &AddNorm) -> Result<()> {
        let (normed, wanted) = self.output(launch.output);
        let fours = self.program[launch.weight].length / 4;
        let arguments = arguments::AddNorm {
            input: self.source(launch.input),
            update: self.optional_source(launch.update),
            sum: self.target(launch.sum),
            weight: self.weights.vector(launch.weight),
            normed,
            wanted,
            fours: fours as u32,
            update_scale: launch.update_scale,
            epsilon: launch.epsilon,
        };
        // The number of threads decides the order of the sum, so it must depend only on the norm's length.
        let grid = [self.rows_of(launch.output), normed.fours as usize / fours, 1];
        self.kernels.add_norm.launch(grid, threads_for(fours, 1024), arguments)
    }

    fn on_rows<A>(&self, kernel: &Function<A>, output: Target, arguments: A) -> Result<()> {
        launch_on_rows(kernel, self.rows_of(Output::Rows(output)), self.target(output), arguments)
    }

    /// The rows that a kernel visits to store `output`.
    fn rows_of(&self, output: Output) -> usize {
        match output {
            Output::Rows(target) => self.shape.tokens * target.rows_per_token,
            Output::Wanted(_) | Output::Hidden { .. } => self.shape.tokens,
        }
    }

    fn optional_vector(&self, id: Option<VectorId>) -> Address {
        id.map_or(Address::NULL, |id| self.weights.vector(id))
    }

    fn address(&self, block: Block) -> Address {
        self.memory.address(self.plan, block)
    }

    fn optional_address(&self, block: Option<Block>) -> Address {
        block.map_or(Address::NULL, |block| self.address(block))
    }

    fn source(&self, source: Source) -> arguments::Source {
        arguments::Source::new(self.address(source.block), source.pitch, source.column)
    }

    fn optional_source(&self, source: Option<Source>) -> arguments::Source {
        source.map_or(arguments::Source::NONE, |source| self.source(source))
    }

    fn target(&self, Target { exact, rounded, width, .. }: Target) -> arguments::Target {
        arguments::Target::new(self.optional_address(exact), self.optional_address(rounded), width)
    }

    /// Returns the kernel's target, and its `wanted` argument: the step's tokens if only the wanted rows are
    /// stored, and otherwise null.
    fn output(&self, output: Output) -> (arguments::Target, Address) {
        match output {
            Output::Rows(target) => (self.target(target), Address::NULL),
            Output::Wanted(head_input) => {
                let hidden_states = self.memory.hidden_states.address();
                let width = self.program.hidden;
                (
                    arguments::Target::new(hidden_states, self.address(head_input), width),
                    self.memory.step.tokens(),
                )
            }
            Output::Hidden { width } => {
                let hidden_states =
                    arguments::Target::new(self.memory.hidden_states.address(), Address::NULL, width);
                (hidden_states, self.memory.step.tokens())
            }
        }
    }
}
