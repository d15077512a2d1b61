//! Times the CPU device alone, with no scheduler or router, against this machine's measured limits.
//!
//! `cargo bench --bench cpu_steps -- --help` lists the options.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use baton_core::{
    AdapterSlot, CacheKind, Draw, LogitEdit, NoiseKey, PageId, STATES_PER_SEQUENCE, SlotId, TokenId,
};
use baton_cpu::{Cpu, CpuOptions, KernelSet, MachineLimits};
use baton_engine::{Executor, Input, Pick, Readback, Row, RowState, StateWrite, Step};
use baton_model::program::{AdapterSlots, Cache};
use baton_model::{Adapter, Checkpoint, KernelTime, ModelExecutor, ModelOptions, PAGE_TOKENS, Profile};
use baton_quant::{KvEncoding, Scheme};
use clap::Parser;

#[derive(Parser)]
struct Options {
    /// `solo`, `crowd`, `long-prompt`, `long-context`, or REQUESTSxPROMPT+OUTPUT such as `4x512+16`
    #[arg(default_values = ["solo", "crowd", "long-prompt", "long-context"])]
    workloads: Vec<String>,
    /// A hub id, a folder or a GGUF file
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Needs only the model's config.json
    #[arg(long)]
    random_weights: bool,
    /// Quantizes a bf16 model as it loads: int8, int4 or fp8
    #[arg(long, value_parser = parse_scheme)]
    quantize: Option<Scheme>,
    /// The size of a cached key's or value's elements: 16 or 8
    #[arg(long, default_value = "16", value_parser = parse_kv_bits)]
    kv_bits: KvEncoding,
    #[arg(long, default_value_t = CpuOptions::default().threads)]
    threads: usize,
    #[arg(long, default_value_t = 1)]
    ranks: usize,
    #[arg(long, default_value_t = KernelSet::best())]
    kernels: KernelSet,
    /// Each workload's median run is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Draws with temperature, top-p, penalties and five top log-probs, instead of greedily
    #[arg(long)]
    sampled: bool,
    /// Spreads the requests over this many random adapters, and compares each step with that of the base model
    #[arg(long, default_value_t = 0)]
    adapters: usize,
    /// The LoRA rank of those adapters, on every linear layer
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    lora_rank: u16,
    /// Runs each workload once more, and lists the time of each kernel
    #[arg(long)]
    profile: bool,
    /// Reports the memory in use after each workload. It never falls, so list the smallest workload first.
    #[arg(long)]
    memory: bool,
    /// Passed by Cargo
    #[arg(long, hide = true)]
    bench: bool,
}

fn parse_scheme(name: &str) -> Result<Scheme> {
    let mut schemes = [Scheme::Int8, Scheme::Int4, Scheme::Fp8].into_iter();
    schemes.find(|scheme| scheme.name() == name).context("it must be int8, int4 or fp8")
}

fn parse_kv_bits(bits: &str) -> Result<KvEncoding> {
    match bits {
        "16" => Ok(KvEncoding::Bf16),
        "8" => Ok(KvEncoding::Int8),
        _ => bail!("it must be 16 or 8"),
    }
}

#[derive(Clone, Copy)]
struct Workload {
    requests: usize,
    prompt: usize,
    output: usize,
}

impl Workload {
    fn parse(name: &str) -> Result<Self> {
        let sizes = match name {
            "solo" => "1x32+256",
            "crowd" => "32x128+128",
            "long-prompt" => "1x2048+1",
            "long-context" => "8x1024+128",
            sizes => sizes,
        };
        match sizes.split(['x', '+']).map(str::parse).collect::<Vec<_>>()[..] {
            [Ok(requests @ 1..), Ok(prompt @ 1..), Ok(output @ 1..)] => Ok(Self { requests, prompt, output }),
            _ => bail!("`{name}` is not a workload; give a name, or sizes such as 4x512+16"),
        }
    }

    fn pages(self) -> usize {
        (self.prompt + self.output).div_ceil(PAGE_TOKENS)
    }

    /// The pages of the pool that each request ends with.
    fn pool_pages(self, cache: &Cache) -> usize {
        cache.pool_pages(self.pages() * PAGE_TOKENS)
    }
}

/// The positions of one request that a step computes, from `start` up to `end`.
struct Chunk {
    request: usize,
    start: usize,
    end: usize,
}

/// The seconds that some steps took, and the fewest that the machine's limits allow.
#[derive(Clone, Copy, Default)]
struct Times {
    taken: f64,
    limit: f64,
    /// The limit for attention alone.
    attention_limit: f64,
    sampling: f64,
    /// The seconds that the same steps took without their adapters.
    base: f64,
}

struct Driver {
    executor: ModelExecutor,
    limits: MachineLimits,
    cache: Cache,
    /// For each request, which of its states is the current one.
    current_states: Vec<usize>,
    /// The share of the matmuls' arithmetic that is done in integers.
    integer_share: f64,
    vocab: usize,
    sampled: bool,
    /// Whether each step also runs without its adapters. A machine's speed drifts too much to compare whole runs.
    compares: bool,
}

impl Driver {
    /// Gives the step's last row its recurrent state. As in the engine, it reads one state and writes another.
    fn add_state(&mut self, step: &mut Step, request: usize) {
        let pages = self.cache.state.pages();
        let row = &step.rows[step.rows.len() - 1];
        let mut list = |turn: usize| {
            let start = step.state_pages.len() as u32;
            let state = STATES_PER_SEQUENCE * request + turn;
            step.state_pages.extend((0..pages).map(|page| PageId((state * pages + page) as u32)));
            start
        };
        let current = &mut self.current_states[request];
        let read = (row.position > 0).then(|| list(*current));
        *current = (*current + 1) % STATES_PER_SEQUENCE;
        let write = step.state_writes.len() as u32;
        step.state_writes.push(StateWrite { tokens: row.inputs.len() as u32, state: list(*current) });
        step.states.push(RowState { read, writes: write..write + 1 });
    }

    /// Runs one step, and adds its time and its limit to `times`.
    fn step(&mut self, workload: Workload, rows: &[Chunk], times: &mut Times) -> Result<()> {
        let size = self.executor.model_size();
        let groups = self.executor.cache_groups().to_vec();
        let mut step = Step::default();
        let mut picks = Vec::new();
        let tokens: usize = rows.iter().map(|chunk| chunk.end - chunk.start).sum();
        let mut kv_bytes = 0.0;
        let mut attention_flops = 0.0;
        let mut state_bytes = 0.0;
        let mut state_flops = 0.0;
        // The pool begins with the recurrent states.
        let state_pages = workload.requests * STATES_PER_SEQUENCE * self.cache.state.pages();
        let kv_groups = self.cache.groups.len();
        let vocab = self.vocab;
        for &Chunk { request, start, end } in rows {
            let slot = SlotId(request as u32);
            let first_input = step.inputs.len() as u32;
            let first_page = step.pages.len() as u32;
            let prompt_token = |position| TokenId(((request * 7919 + position * 104_729) % vocab) as u32);
            let input =
                |at| if at < workload.prompt { Input::Token(prompt_token(at)) } else { Input::Slot(slot) };
            step.inputs.extend((start..end).map(input));
            // Requests that grow together, and their cache groups, take turns at the pool's next page.
            let table_length = end.div_ceil(PAGE_TOKENS);
            for group in 0..kv_groups {
                let page_id = |page| state_pages + (page * workload.requests + request) * kv_groups + group;
                step.pages.extend((0..table_length).map(|page| PageId(page_id(page) as u32)));
            }
            let inputs = first_input..step.inputs.len() as u32;
            let pages = first_page..first_page + table_length as u32;
            if end >= workload.prompt {
                let mut draw = Draw::default();
                if self.sampled {
                    let penalty = |at| LogitEdit {
                        repetition: 1.1,
                        penalty: 0.2,
                        ..LogitEdit::neutral(prompt_token(at))
                    };
                    draw.edits.sparse.extend((0..end.min(self.vocab / 2)).map(penalty));
                    let noise = NoiseKey::new(0, slot.0, end as u32);
                    draw = Draw { temperature: 0.8, top_p: 0.95, logprobs: Some(5), noise, ..draw };
                }
                picks.push(Pick { output: step.outputs.len() as u32, slot: Some(slot), draw });
                step.outputs.push(inputs.end - 1);
            }
            step.rows.push(Row { position: start as u32, inputs, pages, block: 1 });
            step.set_adapter(
                request.checked_rem(self.executor.adapter_slots()).map(|slot| AdapterSlot(slot as _)),
            );
            for group in &groups {
                if let CacheKind::State { .. } = group.kind {
                    self.add_state(&mut step, request);
                    state_bytes += group.bytes_per_entry;
                    state_flops += (end - start) as f64 * group.flops_per_entry;
                    continue;
                }
                let reach = group.kind.window().map_or(usize::MAX, |window| window.size + window.sinks);
                let pairs: usize = (start..end).map(|position| reach.min(position + 1)).sum();
                kv_bytes += end.min(reach.saturating_add(end - start - 1)) as f64 * group.bytes_per_entry;
                attention_flops += pairs as f64 * group.flops_per_entry;
            }
        }
        let matmul_ops = tokens as f64 * size.flops_per_token + picks.len() as f64 * size.flops_per_output;
        let integer_ops = self.integer_share * matmul_ops;
        let arithmetic = integer_ops / self.limits.integer_ops_per_second
            + (matmul_ops - integer_ops + attention_flops + state_flops) / self.limits.flops_per_second;
        let bytes = size.step_bytes(tokens) + kv_bytes + state_bytes;
        times.limit += (bytes / self.limits.bytes_per_second).max(arithmetic);
        times.attention_limit +=
            (kv_bytes / self.limits.bytes_per_second).max(attention_flops / self.limits.flops_per_second);

        self.time(&step, &picks, times)?;
        if self.compares {
            let mut base = Times::default();
            self.time(&Step { adapters: Vec::new(), ..step }, &picks, &mut base)?;
            times.base += base.taken;
        }
        Ok(())
    }

    fn time(&mut self, step: &Step, picks: &[Pick], times: &mut Times) -> Result<()> {
        let began = Instant::now();
        let mut readback = Readback::default();
        self.executor.forward(step)?;
        if self.sampled {
            // A draw of nothing marks the end of the forward pass.
            self.executor.sample(&[])?;
            self.executor.wait(&mut readback)?;
        }
        self.executor.sample(picks)?;
        self.executor.wait(&mut readback)?;
        times.taken += began.elapsed().as_secs_f64();
        times.sampling += readback.busy.as_secs_f64();
        readback.drawn.iter().try_for_each(|drawn| drawn.as_ref().map(drop).context("a draw failed"))
    }

    /// The times of the prefill and of the decoding.
    fn run(&mut self, workload: Workload) -> Result<[Times; 2]> {
        self.compares = self.executor.adapter_slots() > 0;
        Ok([self.prefill(workload)?, self.decode(workload)?])
    }

    fn prefill(&mut self, workload: Workload) -> Result<Times> {
        let Workload { requests, prompt, .. } = workload;
        let budget = self.executor.capacity().step_tokens as usize;
        let mut times = Times::default();
        for first in (0..requests * prompt).step_by(budget) {
            let clip = |request: usize, token: usize| token.saturating_sub(request * prompt).min(prompt);
            let rows = (0..requests).map(|request| Chunk {
                request,
                start: clip(request, first),
                end: clip(request, first + budget),
            });
            self.step(
                workload,
                &rows.filter(|chunk| chunk.start < chunk.end).collect::<Vec<_>>(),
                &mut times,
            )?;
        }
        Ok(times)
    }

    fn decode(&mut self, workload: Workload) -> Result<Times> {
        let Workload { requests, prompt, output } = workload;
        let mut times = Times::default();
        for position in prompt..prompt + output - 1 {
            let rows: Vec<_> =
                (0..requests).map(|request| Chunk { request, start: position, end: position + 1 }).collect();
            self.step(workload, &rows, &mut times)?;
        }
        Ok(times)
    }

    /// Runs the workload once more, and says where its time goes.
    fn profile(&mut self, workload: Workload, profile: &Profile) -> Result<()> {
        self.compares = false;
        println!("  prefill");
        print_kernels(profile.record(|| self.prefill(workload).map(drop))?);
        let mut times = Times::default();
        let kernels = profile.record(|| self.decode(workload).map(|decode| times = decode))?;
        if let Some(attention) = kernels.get("attention") {
            let share = 100.0 * times.attention_limit / attention.time.as_secs_f64();
            println!("  decode, with attention at {share:.0}% of its limit");
            print_kernels(kernels);
        }
        Ok(())
    }
}

/// Lists the kernels, the costliest first.
fn print_kernels(kernels: BTreeMap<String, KernelTime>) {
    let total: Duration = kernels.values().map(|kernel| kernel.time).sum();
    let mut kernels = Vec::from_iter(kernels);
    kernels.sort_by_key(|(_, kernel)| Reverse(kernel.time));
    for (name, KernelTime { launches, time }) in kernels {
        let share = 100.0 * time.div_duration_f64(total);
        let each = 1e6 * time.as_secs_f64() / launches as f64;
        println!("{share:8.1}% {each:10.1} µs × {launches:<7} {name}");
    }
}

fn resident_bytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status").context("--memory needs Linux")?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(1024.0 * size.context("the process's status has no resident size")?.trim().parse::<f64>()?)
}

fn main() -> Result<()> {
    let Options {
        workloads: names,
        model,
        random_weights,
        quantize,
        kv_bits,
        threads,
        ranks,
        kernels,
        runs,
        sampled,
        adapters,
        lora_rank,
        profile,
        memory,
        ..
    } = Options::parse();
    let workloads = names.iter().map(|name| Workload::parse(name)).collect::<Result<Vec<_>>>()?;
    let limits = MachineLimits::measure(kernels, threads)?;
    let began = Instant::now();
    let cpu = Cpu::new(CpuOptions { threads, ranks, kernels, ..CpuOptions::default() })?;
    let description = cpu.description();
    let checking = began.elapsed();
    let profile = profile.then(|| cpu.profile().clone());
    let options =
        ModelOptions { random_weights, quantize, kv_encoding: kv_bits, ..ModelOptions::new(&model) };
    let checkpoint = Checkpoint::open(&options)?;
    let random_adapter = |seed| Arc::new(Adapter::random(checkpoint.program(), seed, |_| lora_rank.into()));
    let adapters: Vec<_> = (0..adapters as u64).map(random_adapter).collect();
    let bytes = adapters.first().map_or(0, |adapter| adapter.spec().bytes as usize);
    let checkpoint = checkpoint.with_adapter_slots(AdapterSlots { count: adapters.len(), bytes });
    let cache = checkpoint.program().cache.clone();
    let pool_pages = workloads.iter().map(|workload| workload.requests * workload.pool_pages(&cache)).max();
    let kv_tokens = pool_pages.map(|pages| pages.div_ceil(cache.groups.len()) * PAGE_TOKENS);
    let mut executor =
        ModelExecutor::start(&checkpoint, ranks, kv_tokens, move |program| cpu.device(program))?;
    for (slot, adapter) in (0..).map(AdapterSlot).zip(adapters) {
        executor.load_adapter_now(slot, adapter)?;
    }
    println!("{model} on {description}: ready in {:.2?}, of which checking {checking:.1?}", began.elapsed());
    println!(
        "limits: {:.1} GB/s, {:.0} GFLOP/s, {:.0} GOP/s",
        limits.bytes_per_second / 1e9,
        limits.flops_per_second / 1e9,
        limits.integer_ops_per_second / 1e9
    );

    let program = checkpoint.program();
    let current_states = vec![0; executor.capacity().slots as usize];
    let mut driver = Driver {
        executor,
        limits,
        cache,
        current_states,
        integer_share: program.integer_share(),
        vocab: program.vocab,
        sampled,
        compares: false,
    };
    for (name, workload) in names.iter().zip(workloads) {
        if driver.executor.adapter_slots() > 0 {
            // The first touch of each page would count against the adapters alone.
            driver.run(workload)?;
        }
        let mut all = (0..runs).map(|_| driver.run(workload)).collect::<Result<Vec<_>>>()?;
        all.sort_by(|a, b| (a[0].taken + a[1].taken).total_cmp(&(b[0].taken + b[1].taken)));
        let [prefill, decode] = all[all.len() / 2];
        let taken = prefill.taken + decode.taken;
        let limit = prefill.limit + decode.limit;
        let tokens = workload.requests * if workload.output == 1 { workload.prompt } else { workload.output };
        print!(
            "{name:<14}{:8.1} tokens/s, {:3.0}% of the limit",
            tokens as f64 / taken,
            100.0 * limit / taken
        );
        if workload.output > 1 {
            let [prefill_share, decode_share] =
                [prefill, decode].map(|times| 100.0 * times.limit / times.taken);
            let step = 1e3 * decode.taken / (workload.output - 1) as f64;
            print!(" (prefill {prefill_share:.0}%; decode {decode_share:.0}%, {step:.2} ms a step)");
            if sampled {
                print!(", sampling {:.1}% of decode", 100.0 * decode.sampling / decode.taken);
            }
        }
        println!();
        if driver.compares {
            let share = |base: f64, taken: f64| 100.0 * base / taken;
            print!("  {:.1}% of the base model's speed", share(prefill.base + decode.base, taken));
            if workload.output > 1 {
                let [prefill, decode] = [prefill, decode].map(|times| share(times.base, times.taken));
                print!(" (prefill {prefill:.1}%; decode {decode:.1}%)");
            }
            println!();
        }
        if memory {
            let cached = workload.pool_pages(&driver.cache) * driver.cache.page_bytes * ranks;
            println!(
                "  {:.0} MB of pages for each request, {:.0} MB resident",
                cached as f64 / 1e6,
                resident_bytes()? / 1e6
            );
        }
        if let Some(profile) = &profile {
            driver.profile(workload, profile)?;
        }
    }
    Ok(())
}
