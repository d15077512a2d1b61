//! Queues a plan's launches for one step. None waits, allocates or looks at the step, so any but an
//! all-gather can be recorded in a graph.

use std::f32::consts::LOG2_E;

use baton_model::Program;
use baton_model::program::{KvLayerId, MatrixId, RotationId};

use crate::attention::AttentionKernel;
use crate::collective::Collective;
use crate::driver::{Address, Function};
use crate::kernels::{Kernels, WARP, launch_on_rows, threads_for};
use crate::plan::{AddNorm, AllGather, Attend, Block, Launch, Output, Plan, Rotate, Source, Target};
use crate::step::Extent;
use crate::weights::Weights;
use crate::workspace::Workspace;
use crate::{Result, arguments};

/// The most blocks along a grid's second axis.
const TALLEST_GRID: usize = 65_535;
/// A block of the kernels for heads has this many warps, and each takes one head.
const HEADS_IN_A_BLOCK: usize = 4;

pub(crate) struct Launcher<'a> {
    pub(crate) program: &'a Program,
    pub(crate) plan: &'a Plan,
    pub(crate) kernels: &'a Kernels,
    pub(crate) weights: &'a Weights,
    pub(crate) collective: Option<&'a Collective>,
    pub(crate) memory: &'a Workspace,
    pub(crate) extent: &'a Extent,
}

impl Launcher<'_> {
    pub(crate) fn launch_all(&self, launches: &[Launch]) -> Result<()> {
        launches.iter().try_for_each(|launch| self.launch(launch))
    }

    pub(crate) fn launch(&self, launch: &Launch) -> Result<()> {
        let Self { program, kernels, weights, memory, extent, .. } = self;
        let tokens = memory.step.tokens();
        match *launch {
            Launch::Embed { table, output } => self.embed(table, output),
            Launch::PickEmbeddings { gathered, output } => {
                let arguments = arguments::PickEmbeddings {
                    tokens,
                    slots: memory.sampler.slots.address(),
                    gathered: self.address(gathered),
                    output: self.target(output),
                    vocab_stride: program.vocab_stride() as u32,
                };
                self.on_rows(&kernels.pick_embeddings, arguments.output, arguments)
            }
            Launch::Copy { input, output } => {
                let (output, wanted) = self.output(output);
                let arguments = arguments::CopyRows { input: self.source(input), output, wanted };
                self.on_rows(&kernels.copy_rows, output, arguments)
            }
            Launch::Add { first, second, sum } => self.add(self.source(first), self.source(second), sum),
            Launch::AddNorm(ref launch) => self.add_norm(launch),
            Launch::SiluMultiply { gate, up, product } => {
                let (gate, up, product) = (self.source(gate), self.source(up), self.target(product));
                self.on_rows(&kernels.silu_multiply, product, arguments::SiluMultiply { gate, up, product })
            }
            Launch::MatMul { input, matrix, product } => {
                weights.multiply(matrix, self.address(input), self.address(product), extent.tokens)
            }
            Launch::AddBias { product, bias } => {
                let width = program[bias].length;
                let bias = arguments::Source::new(weights.vector(bias), 0, width);
                let sum = Target { exact: Some(product), rounded: None, width };
                self.add(self.source(Source::whole(product, width)), bias, sum)
            }
            Launch::Head { input, matrix } => {
                weights.multiply(matrix, self.address(input), memory.logits.address(), extent.outputs)
            }
            Launch::AllGather(ref gather) => self.all_gather(gather),
            Launch::NormHeads { input, weight, epsilon, output } => {
                let head_size = program[weight].length;
                let arguments = arguments::NormHeads {
                    input: self.source(input),
                    weight: weights.vector(weight),
                    output: self.target(output),
                    heads: (output.width / head_size) as u32,
                    epsilon,
                };
                self.on_heads(&kernels.for_heads(head_size).norm_heads, arguments.heads, arguments)
            }
            Launch::Rope { input, rotation, last_position, output } => {
                let head_size = 2 * program[rotation].inverse_frequencies.len();
                let arguments = arguments::Rope {
                    tokens,
                    input: self.source(input),
                    rotation: self.rotation(rotation),
                    output: self.target(output),
                    heads: (output.width / head_size) as u32,
                    last_position: position_limit(last_position),
                };
                self.on_heads(&kernels.for_heads(head_size).rope, arguments.heads, arguments)
            }
            Launch::WriteKv { keys, values, layer } => {
                let arguments = arguments::WriteKv {
                    tokens,
                    keys: self.source(keys),
                    values: self.source(values),
                    layer: self.cache_layer(layer),
                    kv_heads: program[layer].kv_heads as u32,
                };
                let kernel = &kernels.for_heads(program[layer].head_size).write_kv;
                self.on_heads(kernel, arguments.kv_heads, arguments)
            }
            Launch::Rotate(ref launch) => self.rotate(launch),
            Launch::Attend(ref launch) => self.attend(launch),
        }
    }

    pub(crate) fn all_gather(&self, gather: &AllGather) -> Result<()> {
        let collective = self.collective.expect("only a program for several ranks gathers");
        let words = gather.words(self.extent.tokens);
        collective.links.gather_from(self.address(gather.own), self.address(gather.all), words)
    }

    fn embed(&self, table: MatrixId, output: Target) -> Result<()> {
        let ids = self.program.vocab_slice();
        let arguments = arguments::Embed {
            tokens: self.memory.step.tokens(),
            slots: self.memory.sampler.slots.address(),
            table: self.weights.matrix(table),
            output: self.target(output),
            first_id: ids.start as u32,
            end_id: ids.end as u32,
        };
        self.on_rows(&self.kernels.embed, arguments.output, arguments)
    }

    fn add(&self, first: arguments::Source, second: arguments::Source, sum: Target) -> Result<()> {
        let sum = self.target(sum);
        self.on_rows(&self.kernels.add_rows, sum, arguments::AddRows { first, second, sum })
    }

    fn add_norm(&self, launch: &AddNorm) -> Result<()> {
        let (normed, wanted) = self.output(launch.output);
        let fours = self.program[launch.weight].length / 4;
        let arguments = arguments::AddNorm {
            input: self.source(launch.input),
            update: launch.update.map_or(arguments::Source::NONE, |update| self.source(update)),
            sum: self.target(launch.sum),
            weight: self.weights.vector(launch.weight),
            normed,
            wanted,
            fours: fours as u32,
            epsilon: launch.epsilon,
        };
        // The number of threads decides the order of the sum, so it follows from the norm's length alone.
        let grid = [self.extent.tokens, normed.fours as usize / fours, 1];
        self.kernels.add_norm.launch(grid, threads_for(fours, 1024), arguments)
    }

    fn rotate(&self, launch: &Rotate) -> Result<()> {
        let layer = &self.program[launch.layer];
        let vector = |id: Option<_>| id.map_or(Address::NULL, |id| self.weights.vector(id));
        let bias_of = |input: Source| {
            launch.bias.map_or(Address::NULL, |bias| self.weights.vector(bias).float(input.column))
        };
        let arguments = arguments::Rotate {
            tokens: self.memory.step.tokens(),
            queries: self.source(launch.queries),
            keys: self.source(launch.keys),
            values: self.source(launch.values),
            query_bias: bias_of(launch.queries),
            key_bias: bias_of(launch.keys),
            value_bias: bias_of(launch.values),
            query_norm: vector(launch.query_norm),
            key_norm: vector(launch.key_norm),
            rotation: self.rotation(launch.rotation),
            rotated_queries: self.target(launch.rotated_queries),
            sink_queries: self.target(launch.sink_queries),
            layer: self.cache_layer(launch.layer),
            heads: (launch.rotated_queries.width / layer.head_size) as u32,
            kv_heads: layer.kv_heads as u32,
            last_sink_position: position_limit(launch.last_sink_position),
            epsilon: launch.epsilon,
        };
        let kernel = &self.kernels.for_heads(layer.head_size).rotate;
        self.on_heads(kernel, arguments.heads + arguments.kv_heads, arguments)
    }

    fn attend(&self, launch: &Attend) -> Result<()> {
        let (step, kind) = (&self.memory.step, &self.plan.attention_kinds[launch.kind]);
        let (blocks, output) = (&self.extent.attention_blocks[launch.kind], self.target(launch.output));
        for kernel in AttentionKernel::ALL {
            let arguments = arguments::Attend {
                step: step.start(),
                list: step.list(launch.kind, kernel),
                queries: self.address(launch.queries),
                sink_queries: self.address(launch.sink_queries),
                pages: self.memory.pool.pages(&self.program[launch.layer]),
                partials: self.memory.partials.address(),
                exact: output.exact,
                rounded: output.rounded,
                group: kind.group,
                kv_heads: kind.kv_heads as u32,
                span: kind.window.span,
                scale: LOG2_E / launch.score_divisor,
            };
            let depth = if kernel == AttentionKernel::Merge { kind.merge_depth(blocks) } else { 1 };
            let grid = [kind.kv_heads, blocks[kernel as usize].min(TALLEST_GRID), depth];
            self.kernels.for_heads(kind.head_size).attention(kernel).launch(
                grid,
                kernel.threads(),
                arguments,
            )?;
        }
        Ok(())
    }

    fn on_rows<A>(&self, kernel: &Function<A>, output: arguments::Target, arguments: A) -> Result<()> {
        launch_on_rows(kernel, self.extent.tokens, output, arguments)
    }

    fn on_heads<A>(&self, kernel: &Function<A>, heads: u32, arguments: A) -> Result<()> {
        let grid = [self.extent.tokens, (heads as usize).div_ceil(HEADS_IN_A_BLOCK), 1];
        kernel.launch(grid, HEADS_IN_A_BLOCK * WARP, arguments)
    }

    fn address(&self, block: Block) -> Address {
        self.memory.address(self.plan, block)
    }

    fn source(&self, source: Source) -> arguments::Source {
        arguments::Source::new(self.address(source.block).float(source.column), source.pitch, source.slice)
    }

    fn target(&self, target: Target) -> arguments::Target {
        let address = |block: Option<Block>| block.map_or(Address::NULL, |block| self.address(block));
        arguments::Target::new(address(target.exact), address(target.rounded), target.width)
    }

    /// The target, and the tokens that choose its rows if it takes only the wanted ones.
    fn output(&self, output: Output) -> (arguments::Target, Address) {
        match output {
            Output::Rows(target) => (self.target(target), Address::NULL),
            Output::Wanted(head_input) => {
                let (states, width) = (self.memory.states.address(), self.program.hidden);
                (arguments::Target::new(states, self.address(head_input), width), self.memory.step.tokens())
            }
        }
    }

    fn rotation(&self, id: RotationId) -> arguments::Rotation {
        arguments::Rotation { inverse_frequencies: self.weights.rotation(id), scale: self.program[id].scale }
    }

    fn cache_layer(&self, id: KvLayerId) -> arguments::CacheLayer {
        let layer = &self.program[id];
        let (step, pages) = (self.memory.step.start(), self.memory.pool.pages(layer));
        arguments::CacheLayer { step, pages, group: layer.group as u32 }
    }
}

fn position_limit(last_position: Option<usize>) -> i32 {
    last_position.and_then(|position| position.try_into().ok()).unwrap_or(i32::MAX)
}
