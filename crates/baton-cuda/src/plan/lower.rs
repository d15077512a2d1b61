//! Turns each operation, or each run that can be fused, into launches.

use baton_model::Program;
use baton_model::program::{
    self, AttendLatent, Buffer, BufferId, Embed, Factor, Gather, HeadMatMul, Logits, MatMul, Norm, Op, Slice,
    WriteKv,
};
use half::bf16;

use super::adapters::{self, Operands};
use super::draft::Draft;
use super::fusion::{Matcher, NormRun, RotateRun, is_head_norm};
use super::{
    Adapters, AddNorm, AllGather, Attend, Block, Fusion, Launch, Output, Plan, Rotate, Source, Stored, Target,
};
use super::{encoder, experts, packed, recurrent};

pub(super) fn lower(program: &Program, fusion: Fusion, adapters: Adapters) -> Plan {
    let mut draft = Draft::new(program, adapters);
    let matcher = (fusion == Fusion::On).then(|| Matcher::new(program));
    let mut next = 0;
    while let Some(op) = program.ops.get(next) {
        if let Some(run) = matcher.as_ref().and_then(|matcher| matcher.norm_run(next)) {
            add_norm(&mut draft, &run);
            next += run.len();
        } else if let Some(run) = matcher.as_ref().and_then(|matcher| matcher.rotate_run(next)) {
            rotate(&mut draft, &run);
            next += run.len();
        } else if let Some(run) = matcher.as_ref().and_then(|matcher| matcher.packed_run(next)) {
            packed::products(&mut draft, &run);
            next += run.len();
        } else if let Some(run) = matcher.as_ref().and_then(|matcher| matcher.conv_run(next)) {
            recurrent::convs(&mut draft, &run);
            next += run.len();
        } else {
            alone(&mut draft, op);
            next += 1;
        }
    }
    draft.finish()
}

fn alone(draft: &mut Draft<'_>, op: &Op) {
    if let Some(product) = packed::Product::of(draft.program, op) {
        return packed::products(draft, &[product]);
    }
    let launch = match op {
        Op::Activate(activate) => Launch::Activate {
            function: activate.function,
            gate: draft.exact(activate.gate),
            up: draft.exact(activate.up),
            product: draft.target(activate.output),
        },
        Op::Add(add) => Launch::Add {
            first: draft.exact(add.residual),
            second: draft.exact(add.update),
            scale: add.scale,
            sum: draft.target(add.output),
        },
        Op::Scale(scale) => Launch::Scale {
            input: draft.exact(scale.input),
            factor: scale.factor,
            gates: if let Factor::Sigmoid(gates) = scale.factor { Some(draft.exact(gates)) } else { None },
            output: draft.target(scale.output),
        },
        Op::Norm(norm) if is_head_norm(draft.program, norm) => Launch::NormHeads {
            input: draft.exact(norm.input),
            weight: norm.weight,
            epsilon: norm.epsilon,
            output: draft.target(norm.output),
        },
        Op::LayerNorm(norm) => Launch::LayerNorm {
            norm: norm.clone(),
            input: draft.exact(norm.input),
            output: draft.target(norm.output),
        },
        Op::Gelu(gelu) => Launch::Gelu {
            input: draft.exact(gelu.input),
            is_exact: gelu.is_exact,
            output: draft.target(gelu.output),
        },
        Op::Rope(rope) => Launch::Rope {
            input: draft.exact(rope.input),
            rope: rope.clone(),
            output: draft.target(rope.output),
        },
        Op::WriteKv(write) => {
            show_cached(draft, write);
            Launch::WriteKv {
                keys: draft.exact(write.keys),
                values: draft.exact(write.values),
                layer: write.layer,
            }
        }
        Op::WriteLatent(write) => {
            draft.show(write.rotated_keys, Stored::Keys(write.layer));
            draft.show(write.latents, Stored::Values(write.layer));
            Launch::WriteLatent {
                latents: draft.exact(write.latents),
                rotated_keys: draft.exact(write.rotated_keys),
                layer: write.layer,
            }
        }
        Op::Attend(attend) => {
            let kind = draft.attention_kind(op);
            attend_keys(draft, attend, kind)
        }
        Op::AttendLatent(attend) => {
            let kind = draft.attention_kind(op);
            attend_latents(draft, attend, kind)
        }
        Op::Norm(norm) => return add_norm(draft, &NormRun { add: None, norm, logits: None }),
        Op::Embed(op) => return embed(draft, op),
        Op::MatMul(op) => return matmul(draft, op),
        Op::HeadMatMul(op) => return head_matmul(draft, op),
        Op::Gather(op) => return gather(draft, op),
        Op::Conv(op) => return recurrent::convs(draft, &[op]),
        Op::Scan(op) => return recurrent::scan(draft, op),
        Op::Slice(op) => return slice(draft, op),
        Op::Route(op) => return experts::route(draft, op),
        Op::ExpertMatMul(op) => return experts::matmul(draft, op),
        Op::Combine(op) => return experts::combine(draft, op),
        Op::Feed(op) => return encoder::feed(draft, op),
        Op::Output(op) => return encoder::output(draft, op),
        Op::Pause => return draft.end_stage(),
        Op::Logits(op) => return logits(draft, op),
        // A graph's matmuls have a fixed number of rows, so dropping tokens here would save nothing. They are
        // dropped just before the head.
        Op::KeepWanted => return,
    };
    draft.push(launch);
}

/// With several ranks, each looks up the rows that it holds. The results are gathered, and each token's row is
/// picked from the rank that has it.
fn embed(draft: &mut Draft<'_>, &Embed { table, output }: &Embed) {
    if draft.program.rank.count == 1 {
        let output = draft.target(output);
        return draft.push(Launch::Embed { table, output });
    }
    let width = draft.program[output].width;
    let own = draft.allocate::<bf16>(width);
    draft.push(Launch::Embed { table, output: Target::rounded(own, width, 1) });
    let all = all_gather::<bf16>(draft, own, width);
    let pick = Launch::PickEmbeddings { gathered: draft.read(all), output: draft.target(output) };
    draft.push(pick);
}

fn add_norm(draft: &mut Draft<'_>, run: &NormRun<'_>) {
    let &Norm { input, weight, epsilon, output: normed } = run.norm;
    let input = draft.exact(run.add.map_or(input, |add| add.residual));
    let update = run.add.map(|add| draft.exact(add.update));
    let sum = run.add.map(|add| draft.target(add.output)).unwrap_or_default();
    let update_scale = run.add.map_or(1.0, |add| add.scale);
    let launch =
        |output| Launch::AddNorm(AddNorm { input, update, update_scale, sum, weight, epsilon, output });
    if let Some(logits) = run.logits {
        draft.show(normed, Stored::HiddenStates);
        head(draft, logits, launch);
    } else {
        let output = Output::Rows(draft.target(normed));
        draft.push(launch(output));
    }
}

fn logits(draft: &mut Draft<'_>, logits: &Logits) {
    let input = draft.exact(logits.input);
    head(draft, logits, |output| Launch::Copy { input, output });
}

/// Pushes the launch that keeps the wanted rows, and then the head.
fn head(draft: &mut Draft<'_>, logits: &Logits, keep_wanted: impl FnOnce(Output) -> Launch) {
    let wanted = draft.allocate::<bf16>(draft.program.hidden);
    draft.push(keep_wanted(Output::Wanted(wanted)));
    let input = draft.read(wanted);
    if draft.program[logits.head].encoding.is_some() {
        packed::head(draft, logits.head, input);
    } else {
        draft.push(Launch::Head { input, matrix: logits.head });
    }
    let &Logits { divisor, soft_cap, .. } = logits;
    if divisor != 1.0 || soft_cap.is_some() {
        draft.push(Launch::CapLogits { divisor, soft_cap });
    }
}

fn matmul(draft: &mut Draft<'_>, op: &MatMul) {
    let (mut last_launch, product) = multiply(draft, op);
    if let Some(bias) = op.bias {
        draft.push(last_launch);
        last_launch = Launch::AddBias { product: draft.read(product), bias };
    }
    draft.push_product(last_launch, &op.outputs);
}

/// Returns the last launch of a matmul without its bias, and the block in which its outputs lie side by side.
fn multiply(draft: &mut Draft<'_>, op: &MatMul) -> (Launch, Block) {
    let (input, product) = (draft.rounded(op.input), draft.allocate_side_by_side(&op.outputs));
    let operands = Operands { input: op.input, outputs: &op.outputs, choices: None, heads: 1 };
    (adapters::update(draft, Launch::MatMul { input, matrix: op.matrix, product }, operands), product)
}

fn head_matmul(draft: &mut Draft<'_>, op: &HeadMatMul) {
    let (input, matrix) = (draft.rounded(op.input), op.matrix);
    let heads = draft.program[op.input].width / draft.program[matrix].inputs;
    if !draft.applies_adapters() {
        let output = draft.target(op.output);
        return draft.push(Launch::HeadMatMul { input, matrix, heads, output });
    }
    // Updates are added in f32, so the result is rounded only after them.
    let outputs = &[op.output];
    let output = Target::exact(draft.allocate_side_by_side(outputs), draft.program[op.output].width, 1);
    let operands = Operands { input: op.input, outputs, choices: None, heads };
    let last_launch = adapters::update(draft, Launch::HeadMatMul { input, matrix, heads, output }, operands);
    draft.push_product(last_launch, outputs);
}

/// A slice usually needs no launch, since its readers take the columns where they lie. It is copied only if it
/// reaches across the parts that different ranks sent, since such an edge might cut a head in two.
fn slice(draft: &mut Draft<'_>, op: &Slice) {
    let whole = draft.exact(op.input);
    let input = Source { column: whole.column + op.start, ..whole };
    if input.column + draft.program[op.output].width <= input.pitch {
        draft.set_exact(op.output, input);
        draft.round_if_needed(op.output);
    } else {
        let output = Output::Rows(draft.target(op.output));
        draft.push(Launch::Copy { input, output });
    }
}

fn rotate(draft: &mut Draft<'_>, run: &RotateRun<'_>) {
    if let Some(op) = run.matmul {
        let (launch, _) = multiply(draft, op);
        draft.push(launch);
    }
    let [queries, keys, values] = run.inputs().map(|input| draft.exact(input));
    let rotate = Rotate {
        queries,
        keys,
        values,
        bias: run.matmul.and_then(|matmul| matmul.bias),
        query_norm: run.query_norm.map(|norm| norm.weight),
        key_norm: run.key_norm.map(|norm| norm.weight),
        epsilon: run.query_norm.map_or(0.0, |norm| norm.epsilon),
        rotation: run.query_rope.rotation,
        rotated_queries: draft.target(run.query_rope.output),
        sink_queries: run.sink_rope.map(|rope| draft.target(rope.output)).unwrap_or_default(),
        last_sink_position: run.sink_rope.and_then(|rope| rope.last_position),
        layer: run.write.layer,
    };
    show_cached(draft, run.write);
    draft.push(Launch::Rotate(rotate));
}

fn show_cached(draft: &mut Draft<'_>, write: &WriteKv) {
    draft.show(write.keys, Stored::Keys(write.layer));
    draft.show(write.values, Stored::Values(write.layer));
}

fn attend_keys(draft: &mut Draft<'_>, op: &program::Attend, kind: usize) -> Launch {
    Launch::Attend(Attend {
        queries: draft.rounded(op.queries),
        sink_queries: draft.rounded(op.sink_queries.unwrap_or(op.queries)),
        rotated_queries: None,
        layer: op.layer,
        kind,
        score_divisor: op.score_divisor,
        soft_cap: op.soft_cap,
        null_logits: op.null_logits,
        output: draft.target(op.output),
    })
}

fn attend_latents(draft: &mut Draft<'_>, op: &AttendLatent, kind: usize) -> Launch {
    let queries = draft.rounded(op.queries);
    Launch::Attend(Attend {
        queries,
        sink_queries: queries,
        rotated_queries: Some(draft.rounded(op.rotated_queries)),
        layer: op.layer,
        kind,
        score_divisor: op.score_divisor,
        soft_cap: None,
        null_logits: None,
        output: draft.target(op.output),
    })
}

fn gather(draft: &mut Draft<'_>, &Gather { input, output }: &Gather) {
    let Buffer { width, rows_per_token, .. } = draft.program[output];
    let slice = draft.program[input].width;
    if draft.is_only_read_rounded(output) {
        let own = draft.rounded(input);
        let all = all_gather::<bf16>(draft, own, rows_per_token * slice);
        // cuBLASLt needs whole rows. The copy that joins them moves each pair of bf16 as one f32.
        let input = Source::whole(draft.read(all), slice / 2);
        let joined = Target::exact(draft.allocate_rounded(output), width / 2, rows_per_token);
        draft.push(Launch::Copy { input, output: Output::Rows(joined) });
    } else {
        // Our own kernels read the slices where they lie.
        let own = block_of_its_own(draft, input);
        let all = all_gather::<f32>(draft, own, rows_per_token * slice);
        draft.set_exact(output, Source::whole(all, slice));
        draft.round_if_needed(output);
    }
}

/// A block that holds `buffer` in f32 and nothing else, as NCCL needs.
fn block_of_its_own(draft: &mut Draft<'_>, buffer: BufferId) -> Block {
    let Buffer { width, rows_per_token, .. } = draft.program[buffer];
    let input = draft.exact(buffer);
    if input == Source::whole(input.block, width) {
        return input.block;
    }
    let copy = draft.allocate::<f32>(rows_per_token * width);
    draft.push(Launch::Copy { input, output: Output::Rows(Target::exact(copy, width, rows_per_token)) });
    copy
}

/// Gathers a block of `width` values of type `T` for each token, and returns the block of all ranks' slices.
fn all_gather<T>(draft: &mut Draft<'_>, own: Block, width: usize) -> Block {
    let (own, all) = (draft.read(own), draft.allocate::<T>(draft.program.rank.count * width));
    draft.push(Launch::AllGather(AllGather { own, all, row_bytes: width * size_of::<T>() }));
    all
}
