//! Turns each operation, or each run that can be fused, into launches.

use baton_model::Program;
use baton_model::program::{
    self, AttendLatent, Buffer, BufferId, Embed, Factor, Gather, HeadMatMul, Logits, MatMul, Norm, Op, Slice,
    WriteKv,
};
use half::bf16;

use super::adapters::{self, Operands};
use super::builder::PlanBuilder;
use super::fusion::{Matcher, NormRun, RotateRun, is_head_norm};
use super::{
    Adapters, AddNorm, AllGather, Attend, Block, Fusion, Launch, Output, Plan, Rotate, Source, Stored,
    Target, encoder, experts, packed, recurrent,
};

pub(super) fn lower(program: &Program, fusion: Fusion, adapters: Adapters) -> Plan {
    let mut builder = PlanBuilder::new(program, adapters);
    let matcher = (fusion == Fusion::On).then(|| Matcher::new(program));
    let mut next = 0;
    while let Some(op) = program.ops.get(next) {
        if let Some(run) = matcher.as_ref().and_then(|matcher| matcher.norm_run(next)) {
            add_norm(&mut builder, &run);
            next += run.len();
        } else if let Some(run) = matcher.as_ref().and_then(|matcher| matcher.rotate_run(next)) {
            rotate(&mut builder, &run);
            next += run.len();
        } else if let Some(run) = matcher.as_ref().and_then(|matcher| matcher.packed_run(next)) {
            packed::products(&mut builder, &run);
            next += run.len();
        } else if let Some(run) = matcher.as_ref().and_then(|matcher| matcher.conv_run(next)) {
            recurrent::convs(&mut builder, &run);
            next += run.len();
        } else {
            alone(&mut builder, op);
            next += 1;
        }
    }
    builder.finish()
}

fn alone(builder: &mut PlanBuilder<'_>, op: &Op) {
    if let Some(product) = packed::Product::of(builder.program, op) {
        return packed::products(builder, &[product]);
    }
    let launch = match op {
        Op::Activate(activate) => Launch::Activate {
            function: activate.function,
            gate: builder.exact(activate.gate),
            up: builder.exact(activate.up),
            product: builder.target(activate.output),
        },
        Op::Add(add) => Launch::Add {
            first: builder.exact(add.residual),
            second: builder.exact(add.update),
            scale: add.scale,
            sum: builder.target(add.output),
        },
        Op::Scale(scale) => Launch::Scale {
            input: builder.exact(scale.input),
            factor: scale.factor,
            gates: if let Factor::Sigmoid(gates) = scale.factor { Some(builder.exact(gates)) } else { None },
            output: builder.target(scale.output),
        },
        Op::Norm(norm) if is_head_norm(builder.program, norm) => Launch::NormHeads {
            input: builder.exact(norm.input),
            weight: norm.weight,
            epsilon: norm.epsilon,
            output: builder.target(norm.output),
        },
        Op::LayerNorm(norm) => Launch::LayerNorm {
            norm: norm.clone(),
            input: builder.exact(norm.input),
            output: builder.target(norm.output),
        },
        Op::Gelu(gelu) => Launch::Gelu {
            input: builder.exact(gelu.input),
            is_exact: gelu.is_exact,
            output: builder.target(gelu.output),
        },
        Op::Rope(rope) => Launch::Rope {
            input: builder.exact(rope.input),
            rope: rope.clone(),
            output: builder.target(rope.output),
        },
        Op::WriteKv(write) => {
            record_cache_writes(builder, write);
            Launch::WriteKv {
                keys: builder.exact(write.keys),
                values: builder.exact(write.values),
                layer: write.layer,
            }
        }
        Op::WriteLatent(write) => {
            builder.record_result(write.rotated_keys, Stored::Keys(write.layer));
            builder.record_result(write.latents, Stored::Values(write.layer));
            Launch::WriteLatent {
                latents: builder.exact(write.latents),
                rotated_keys: builder.exact(write.rotated_keys),
                layer: write.layer,
            }
        }
        Op::Attend(attend) => {
            let kind = builder.attention_kind(op);
            attend_keys(builder, attend, kind)
        }
        Op::AttendLatent(attend) => {
            let kind = builder.attention_kind(op);
            attend_latents(builder, attend, kind)
        }
        Op::Norm(norm) => return add_norm(builder, &NormRun { add: None, norm, logits: None }),
        Op::Embed(op) => return embed(builder, op),
        Op::MatMul(op) => return matmul(builder, op),
        Op::HeadMatMul(op) => return head_matmul(builder, op),
        Op::Gather(op) => return gather(builder, op),
        Op::Conv(op) => return recurrent::convs(builder, &[op]),
        Op::Scan(op) => return recurrent::scan(builder, op),
        Op::Slice(op) => return slice(builder, op),
        Op::Route(op) => return experts::route(builder, op),
        Op::ExpertMatMul(op) => return experts::matmul(builder, op),
        Op::Combine(op) => return experts::combine(builder, op),
        Op::Feed(op) => return encoder::feed(builder, op),
        Op::Output(op) => return encoder::output(builder, op),
        Op::Pause => return builder.end_stage(),
        Op::Logits(op) => return logits(builder, op),
        // A graph's matmuls have a fixed number of rows, so dropping tokens here would save nothing. They are
        // dropped just before the head.
        Op::KeepWanted => return,
    };
    builder.push(launch);
}

/// With several ranks, each looks up the rows that it holds. The results are gathered, and each token's row is
/// picked from the rank that has it.
fn embed(builder: &mut PlanBuilder<'_>, &Embed { table, output }: &Embed) {
    if builder.program.rank.count == 1 {
        let output = builder.target(output);
        return builder.push(Launch::Embed { table, output });
    }
    let width = builder.program[output].width;
    let own = builder.allocate::<bf16>(width);
    builder.push(Launch::Embed { table, output: Target::rounded(own, width, 1) });
    let all = all_gather::<bf16>(builder, own, width);
    let pick = Launch::PickEmbeddings { gathered: builder.read(all), output: builder.target(output) };
    builder.push(pick);
}

fn add_norm(builder: &mut PlanBuilder<'_>, run: &NormRun<'_>) {
    let &Norm { input, weight, epsilon, output: normed } = run.norm;
    let input = builder.exact(run.add.map_or(input, |add| add.residual));
    let update = run.add.map(|add| builder.exact(add.update));
    let sum = run.add.map(|add| builder.target(add.output)).unwrap_or_default();
    let update_scale = run.add.map_or(1.0, |add| add.scale);
    let launch =
        |output| Launch::AddNorm(AddNorm { input, update, update_scale, sum, weight, epsilon, output });
    if let Some(logits) = run.logits {
        builder.record_result(normed, Stored::HiddenStates);
        head(builder, logits, launch);
    } else {
        let output = Output::Rows(builder.target(normed));
        builder.push(launch(output));
    }
}

fn logits(builder: &mut PlanBuilder<'_>, logits: &Logits) {
    let input = builder.exact(logits.input);
    head(builder, logits, |output| Launch::Copy { input, output });
}

/// Pushes the launch that keeps the wanted rows, and then the head.
fn head(builder: &mut PlanBuilder<'_>, logits: &Logits, keep_wanted: impl FnOnce(Output) -> Launch) {
    let wanted = builder.allocate::<bf16>(builder.program.hidden);
    builder.push(keep_wanted(Output::Wanted(wanted)));
    let input = builder.read(wanted);
    if builder.program[logits.head].encoding.is_some() {
        packed::head(builder, logits.head, input);
    } else {
        builder.push(Launch::Head { input, matrix: logits.head });
    }
    let &Logits { divisor, soft_cap, .. } = logits;
    if divisor != 1.0 || soft_cap.is_some() {
        builder.push(Launch::CapLogits { divisor, soft_cap });
    }
}

fn matmul(builder: &mut PlanBuilder<'_>, op: &MatMul) {
    let (mut last_launch, product) = multiply(builder, op);
    if let Some(bias) = op.bias {
        builder.push(last_launch);
        last_launch = Launch::AddBias { product: builder.read(product), bias };
    }
    builder.push_product(last_launch, &op.outputs);
}

/// Returns the last launch of a matmul without its bias, and the block in which its outputs lie side by side.
fn multiply(builder: &mut PlanBuilder<'_>, op: &MatMul) -> (Launch, Block) {
    let input = builder.rounded(op.input);
    let product = builder.allocate_side_by_side(&op.outputs);
    let operands = Operands { input: op.input, outputs: &op.outputs, choices: None, heads: 1 };
    (adapters::update(builder, Launch::MatMul { input, matrix: op.matrix, product }, operands), product)
}

fn head_matmul(builder: &mut PlanBuilder<'_>, op: &HeadMatMul) {
    let input = builder.rounded(op.input);
    let matrix = op.matrix;
    let heads = builder.program[op.input].width / builder.program[matrix].inputs;
    if !builder.applies_adapters() {
        let output = builder.target(op.output);
        return builder.push(Launch::HeadMatMul { input, matrix, heads, output });
    }
    // Updates are added in f32, so the result is rounded only after them.
    let outputs = &[op.output];
    let output = Target::exact(builder.allocate_side_by_side(outputs), builder.program[op.output].width, 1);
    let operands = Operands { input: op.input, outputs, choices: None, heads };
    let last_launch =
        adapters::update(builder, Launch::HeadMatMul { input, matrix, heads, output }, operands);
    builder.push_product(last_launch, outputs);
}

/// A slice usually needs no launch, since its readers take the columns where they lie. It is copied only if it
/// reaches across the parts that different ranks sent, since such an edge might cut a head in two.
fn slice(builder: &mut PlanBuilder<'_>, op: &Slice) {
    let whole = builder.exact(op.input);
    let input = Source { column: whole.column + op.start, ..whole };
    if input.column + builder.program[op.output].width <= input.pitch {
        builder.set_exact(op.output, input);
        builder.round_if_needed(op.output);
    } else {
        let output = Output::Rows(builder.target(op.output));
        builder.push(Launch::Copy { input, output });
    }
}

fn rotate(builder: &mut PlanBuilder<'_>, run: &RotateRun<'_>) {
    if let Some(op) = run.matmul {
        let (launch, _) = multiply(builder, op);
        builder.push(launch);
    }
    let [queries, keys, values] = run.inputs().map(|input| builder.exact(input));
    let rotate = Rotate {
        queries,
        keys,
        values,
        bias: run.matmul.and_then(|matmul| matmul.bias),
        query_norm: run.query_norm.map(|norm| norm.weight),
        key_norm: run.key_norm.map(|norm| norm.weight),
        epsilon: run.query_norm.map_or(0.0, |norm| norm.epsilon),
        rotation: run.query_rope.rotation,
        rotated_queries: builder.target(run.query_rope.output),
        sink_queries: run.sink_rope.map(|rope| builder.target(rope.output)).unwrap_or_default(),
        last_sink_position: run.sink_rope.and_then(|rope| rope.last_position),
        layer: run.write.layer,
    };
    record_cache_writes(builder, run.write);
    builder.push(Launch::Rotate(rotate));
}

fn record_cache_writes(builder: &mut PlanBuilder<'_>, write: &WriteKv) {
    builder.record_result(write.keys, Stored::Keys(write.layer));
    builder.record_result(write.values, Stored::Values(write.layer));
}

fn attend_keys(builder: &mut PlanBuilder<'_>, op: &program::Attend, kind: usize) -> Launch {
    Launch::Attend(Attend {
        queries: builder.rounded(op.queries),
        sink_queries: builder.rounded(op.sink_queries.unwrap_or(op.queries)),
        rotated_queries: None,
        layer: op.layer,
        kind,
        score_divisor: op.score_divisor,
        soft_cap: op.soft_cap,
        null_logits: op.null_logits,
        output: builder.target(op.output),
    })
}

fn attend_latents(builder: &mut PlanBuilder<'_>, op: &AttendLatent, kind: usize) -> Launch {
    let queries = builder.rounded(op.queries);
    Launch::Attend(Attend {
        queries,
        sink_queries: queries,
        rotated_queries: Some(builder.rounded(op.rotated_queries)),
        layer: op.layer,
        kind,
        score_divisor: op.score_divisor,
        soft_cap: None,
        null_logits: None,
        output: builder.target(op.output),
    })
}

fn gather(builder: &mut PlanBuilder<'_>, &Gather { input, output }: &Gather) {
    let Buffer { width, rows_per_token, .. } = builder.program[output];
    let slice = builder.program[input].width;
    if builder.is_only_read_rounded(output) {
        let own = builder.rounded(input);
        let all = all_gather::<bf16>(builder, own, rows_per_token * slice);
        // cuBLASLt needs whole rows. The copy that joins them moves each pair of bf16 as one f32.
        let input = Source::whole(builder.read(all), slice / 2);
        let joined = Target::exact(builder.allocate_rounded(output), width / 2, rows_per_token);
        builder.push(Launch::Copy { input, output: Output::Rows(joined) });
    } else {
        // Our own kernels read the slices where they lie.
        let own = block_of_its_own(builder, input);
        let all = all_gather::<f32>(builder, own, rows_per_token * slice);
        builder.set_exact(output, Source::whole(all, slice));
        builder.round_if_needed(output);
    }
}

/// A block that holds `buffer` in f32 and nothing else, as NCCL needs.
fn block_of_its_own(builder: &mut PlanBuilder<'_>, buffer: BufferId) -> Block {
    let Buffer { width, rows_per_token, .. } = builder.program[buffer];
    let input = builder.exact(buffer);
    if input == Source::whole(input.block, width) {
        return input.block;
    }
    let copy = builder.allocate::<f32>(rows_per_token * width);
    builder.push(Launch::Copy { input, output: Output::Rows(Target::exact(copy, width, rows_per_token)) });
    copy
}

/// Gathers a block of `width` values of type `T` for each token, and returns the block of all ranks' slices.
fn all_gather<T>(builder: &mut PlanBuilder<'_>, own: Block, width: usize) -> Block {
    let own = builder.read(own);
    let all = builder.allocate::<T>(builder.program.rank.count * width);
    builder.push(Launch::AllGather(AllGather { own, all, row_bytes: width * size_of::<T>() }));
    all
}
