//! A device that computes one token at a time, to test the executor, the sharding and the checks
//! themselves. Faults can be planted in it.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use baton_core::{Capacity, Drawn, TokenId};
use baton_engine::{DeviceError, Input, Pick, Row, Step, Transfer};
use candle_core::Device::Cpu;
use candle_core::{DType, Tensor};

use crate::plain_draw;
use baton_model::{
    Checkpoint, Device, HostMatrix, ModelExecutor, PAGE_TOKENS, QkvWeights, Receipt, Role, Shape, Window,
};

type Result<T> = std::result::Result<T, DeviceError>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    SkipsAllReduce,
    WidensWindow,
    RotatesSinksInPlace,
    IgnoresBlocks,
    MasksByMultiplying,
    DependsOnBatch,
    ForgetsSlots,
    CopiesOneLayer,
    KeepsOneMoreThanTopK,
    IgnoresMinP,
    SamplesNan,
}

pub(crate) fn start(
    checkpoint: &Checkpoint,
    ranks: usize,
    kv_tokens: usize,
    fault: Option<Fault>,
) -> Result<ModelExecutor> {
    let exchange = Arc::new(Exchange::default());
    ModelExecutor::start(checkpoint, ranks, Some(kv_tokens), move |shape| {
        Ok(PlainDevice {
            shape: shape.clone(),
            fault,
            exchange: exchange.clone(),
            step: Step::default(),
            slots: Vec::new(),
            cache: Vec::new(),
            residual: Vec::new(),
            kept: Vec::new(),
            logits: Vec::new(),
            kept_logits: Vec::new(),
            hidden: Vec::new(),
        })
    })
}

/// Gives every rank the values of all ranks, in their order.
#[derive(Default)]
struct Exchange {
    /// What each rank has offered in each round.
    offers: Mutex<Vec<Vec<Vec<f32>>>>,
    changed: Condvar,
}

impl Exchange {
    fn gather(&self, shape: &Shape, own: Vec<f32>) -> Vec<Vec<f32>> {
        let mut offers = self.offers.lock().unwrap();
        offers.resize(shape.rank.count, Vec::new());
        let round = offers[shape.rank.index].len();
        offers[shape.rank.index].push(own);
        self.changed.notify_all();
        let offers =
            self.changed.wait_while(offers, |offers| offers.iter().any(|rank| rank.len() <= round)).unwrap();
        offers.iter().map(|rank| rank[round].clone()).collect()
    }
}

struct PlainDevice {
    shape: Shape,
    fault: Option<Fault>,
    exchange: Arc<Exchange>,
    step: Step,
    slots: Vec<TokenId>,
    /// For each layer and each cell of each page: its keys, then its values.
    cache: Vec<Vec<Vec<f32>>>,
    residual: Vec<Vec<f32>>,
    /// Each token's queries before their rotation, attention's output or gated columns.
    kept: Vec<Vec<f32>>,
    logits: Vec<Vec<f32>>,
    /// By slot.
    kept_logits: Vec<Vec<f32>>,
    hidden: Vec<f32>,
}

struct PlainReceipt(Vec<Option<Drawn>>, Vec<f32>);

impl Receipt for PlainReceipt {
    fn wait(self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>> {
        (*drawn, *hidden) = (self.0, self.1);
        Ok(None)
    }
}

fn multiply(matrix: &Tensor, vector: &[f32]) -> Vec<f32> {
    let column = Tensor::from_slice(vector, (vector.len(), 1), &Cpu).unwrap();
    matrix.matmul(&column).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

impl PlainDevice {
    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    /// Each input's row and position.
    fn places(&self) -> Vec<(Row, usize)> {
        let places = |row: &Row| {
            (row.position as usize..).take(row.inputs.len()).map(|at| (row.clone(), at)).collect::<Vec<_>>()
        };
        self.step.rows.iter().flat_map(places).collect()
    }

    fn cell(&self, row: &Row, position: usize) -> usize {
        let page = self.step.pages[row.pages.start as usize + position / PAGE_TOKENS];
        page.index() * PAGE_TOKENS + position % PAGE_TOKENS
    }

    fn norm(&self, values: &[f32], weights: &[f32]) -> Vec<f32> {
        let mean_square = values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32;
        let scale = 1.0 / (mean_square + self.shape.norm_epsilon).sqrt();
        values.iter().zip(weights).map(|(value, weight)| value * scale * weight).collect()
    }

    fn rotate(&self, head: &[f32], position: usize) -> Vec<f32> {
        let (rope, half) = (&self.shape.rope, head.len() / 2);
        let mut rotated = head.to_vec();
        for (pair, frequency) in rope.inverse_frequencies.iter().enumerate() {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            rotated[pair] = (head[pair] * cos - head[pair + half] * sin) * rope.scale;
            rotated[pair + half] = (head[pair + half] * cos + head[pair] * sin) * rope.scale;
        }
        rotated
    }

    fn attend_token(&self, layer: usize, queries: &[f32], row: &Row, position: usize) -> Vec<f32> {
        let Shape { heads, kv_heads, head_size, context, .. } = self.shape;
        let Window { span, sinks } = self.shape.windows[layer].unwrap_or(Window { span: context, sinks: 0 });
        let reach = span + usize::from(self.has(Fault::WidensWindow));
        let block = if self.has(Fault::IgnoresBlocks) { 1 } else { row.block as usize };
        let end = (position / block + 1) * block;
        let seen: Vec<usize> = (0..end).filter(|&key| key < sinks || key + reach > position).collect();
        let cells: Vec<&[f32]> =
            seen.iter().map(|&key| &self.cache[layer][self.cell(row, key)][..]).collect();
        let cells = Tensor::from_vec(cells.concat(), (seen.len(), 2 * kv_heads, head_size), &Cpu).unwrap();
        let column =
            |index: usize| cells.narrow(1, index, 1).unwrap().squeeze(1).unwrap().contiguous().unwrap();
        let sink_position =
            if self.has(Fault::RotatesSinksInPlace) { position } else { position.min(sinks + span - 1) };
        let mut attended = Vec::new();
        for (head, query) in queries.chunks(head_size).enumerate() {
            let kv_head = head / (heads / kv_heads);
            let keys = column(kv_head);
            let mut scores = multiply(&keys, &self.rotate(query, position));
            if sinks > 0 {
                let count = sinks.min(end);
                scores[..count]
                    .copy_from_slice(&multiply(&keys, &self.rotate(query, sink_position))[..count]);
            }
            let scores = (Tensor::new(scores, &Cpu).unwrap() / (head_size as f64).sqrt()).unwrap();
            let weights = candle_nn::ops::softmax(&scores, 0).unwrap().to_vec1().unwrap();
            attended.extend(multiply(&column(kv_heads + kv_head).t().unwrap(), &weights));
        }
        if self.has(Fault::MasksByMultiplying) {
            attended[0] += 0.0 * self.cache[layer][self.cell(row, position | (PAGE_TOKENS - 1))][0];
        }
        attended
    }

    /// For each rank, its values for each token.
    fn gather(&self, own: &[Vec<f32>]) -> Vec<Vec<Vec<f32>>> {
        let split =
            |all: Vec<f32>| all.chunks((all.len() / own.len().max(1)).max(1)).map(<[f32]>::to_vec).collect();
        self.exchange.gather(&self.shape, own.concat()).into_iter().map(split).collect()
    }

    fn add_over_ranks(&mut self, own: &[Vec<f32>]) {
        let ranks = if self.has(Fault::SkipsAllReduce) { vec![own.to_vec()] } else { self.gather(own) };
        for rank in ranks {
            for (residual, share) in self.residual.iter_mut().zip(rank) {
                residual.iter_mut().zip(share).for_each(|(sum, value)| *sum += value);
            }
        }
    }
}

impl Device for PlainDevice {
    type Matrix = Tensor;
    type Vector = Vec<f32>;
    type Receipt = PlainReceipt;

    fn load_matrix(&mut self, _: Role, matrix: HostMatrix<'_>) -> Result<Tensor> {
        let stored = Tensor::from_slice(matrix.values, (matrix.outputs, matrix.inputs), &Cpu).unwrap();
        Ok(stored.to_dtype(DType::F32).unwrap())
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity> {
        let pages = (kv_tokens.unwrap() / PAGE_TOKENS) as u32;
        Ok(Capacity { page_tokens: PAGE_TOKENS as u32, pages, slots: 16, step_tokens: 48 })
    }

    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        let cell = vec![0.0; 2 * self.shape.kv_heads * self.shape.head_size];
        self.cache = vec![vec![cell; capacity.tokens()]; self.shape.layers()];
        self.slots = vec![TokenId(0); capacity.slots as usize];
        self.kept_logits = vec![Vec::new(); capacity.slots as usize];
        Ok(())
    }

    fn aborter(&self) -> Box<dyn Fn() + Send + Sync> {
        Box::new(|| ())
    }

    fn run(&mut self, step: &Step, mut pass: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.step.copy_from(step);
        pass(self)
    }

    fn embed(&mut self, table: &Tensor) -> Result<()> {
        let (held, zeros) = (self.shape.vocab_slice(), vec![0.0; self.shape.hidden]);
        let row = |input: &Input| {
            let token = match *input {
                Input::Token(token) => token.index(),
                Input::Slot(slot) => self.slots[slot.index()].index(),
            };
            if held.contains(&token) {
                table.get(token - held.start).unwrap().to_vec1().unwrap()
            } else {
                zeros.clone()
            }
        };
        let rows: Vec<_> = self.step.inputs.iter().map(row).collect();
        self.residual = vec![zeros; rows.len()];
        if self.has(Fault::DependsOnBatch) && self.step.rows.len() > 3 {
            self.residual.iter_mut().for_each(|residual| residual[0] = 1e-6);
        }
        self.add_over_ranks(&rows);
        Ok(())
    }

    fn project_qkv(&mut self, layer: usize, weights: &QkvWeights<Self>) -> Result<()> {
        let Shape { heads, kv_heads, head_size, .. } = self.shape;
        self.kept.clear();
        for (index, (row, position)) in self.places().into_iter().enumerate() {
            let mut all = multiply(&weights.matrix, &self.norm(&self.residual[index], &weights.norm));
            all.iter_mut().zip(weights.bias.iter().flatten()).for_each(|(value, bias)| *value += bias);
            for (head, values) in all.chunks_mut(head_size).enumerate().take(heads + kv_heads) {
                if let Some((queries, keys)) = &weights.head_norms {
                    values.copy_from_slice(&self.norm(values, if head < heads { queries } else { keys }));
                }
                if head >= heads {
                    values.copy_from_slice(&self.rotate(values, position));
                }
            }
            let cell = self.cell(&row, position);
            self.cache[layer][cell] = all.split_off(heads * head_size);
            self.kept.push(all);
        }
        Ok(())
    }

    fn attend(&mut self, layer: usize) -> Result<()> {
        let tokens = self.kept.iter().zip(self.places());
        self.kept = tokens.map(|(queries, (row, at))| self.attend_token(layer, queries, &row, at)).collect();
        Ok(())
    }

    fn project_gated(&mut self, norm: &Vec<f32>, gate_up: &Tensor) -> Result<()> {
        let gated = |residual: &Vec<f32>| {
            let both = multiply(gate_up, &self.norm(residual, norm));
            let (gates, ups) = both.split_at(self.shape.intermediate);
            gates.iter().zip(ups).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
        };
        self.kept = self.residual.iter().map(gated).collect();
        Ok(())
    }

    fn add_projection(&mut self, matrix: &Tensor) -> Result<()> {
        let own: Vec<_> = self.kept.iter().map(|kept| multiply(matrix, kept)).collect();
        self.add_over_ranks(&own);
        Ok(())
    }

    fn project_logits(&mut self, norm: &Vec<f32>, head: &Tensor) -> Result<()> {
        let state = |input: &u32| self.norm(&self.residual[*input as usize], norm);
        let own: Vec<_> = self.step.outputs.iter().map(|input| multiply(head, &state(input))).collect();
        self.hidden = self.step.hidden.iter().flat_map(state).collect();
        let ranks = self.gather(&own);
        self.logits = (0..own.len())
            .map(|output| ranks.iter().flat_map(|rank| rank[output].clone()).collect())
            .collect();
        Ok(())
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        match transfer {
            Transfer::Page { from, to } => {
                let layers = if self.has(Fault::CopiesOneLayer) { 1 } else { self.cache.len() };
                for cells in &mut self.cache[..layers] {
                    let page = cells[from.index() * PAGE_TOKENS..][..PAGE_TOKENS].to_vec();
                    cells[to.index() * PAGE_TOKENS..][..PAGE_TOKENS].clone_from_slice(&page);
                }
            }
            Transfer::KeepLogits { output, slot } => {
                self.kept_logits[slot.index()].clone_from(&self.logits[output as usize]);
            }
            Transfer::RestoreLogits { slot, output } => {
                self.logits.resize(self.slots.len(), Vec::new());
                self.logits[output as usize].clone_from(&self.kept_logits[slot.index()]);
            }
        }
        Ok(())
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()> {
        logits.clone_from(&self.logits[output as usize]);
        Ok(())
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<PlainReceipt> {
        let mut all = Vec::new();
        for Pick { output, slot, draw } in picks {
            let (mut draw, mut logits) = (draw.clone(), self.logits[*output as usize].clone());
            match self.fault {
                Some(Fault::KeepsOneMoreThanTopK) if draw.top_k > 0 => {
                    draw.top_k = draw.top_k.saturating_add(1)
                }
                Some(Fault::IgnoresMinP) => draw.min_p = 0.0,
                Some(Fault::SamplesNan) => logits.iter_mut().for_each(|logit| *logit = logit.max(-1e3)),
                _ => {}
            }
            let drawn = plain_draw(&logits, &draw);
            if let Some(slot) = slot.filter(|_| !self.has(Fault::ForgetsSlots)) {
                self.slots[slot.index()] = drawn.as_ref().map_or(TokenId(0), |drawn| drawn.token);
            }
            all.push(drawn);
        }
        Ok(PlainReceipt(all, std::mem::take(&mut self.hidden)))
    }
}
