//! Copies results back from the card. There are two sets of pinned buffers, so that the engine can read one step's
//! results while the next step's arrive.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use baton_core::{Certainty, Drawn, TokenId, TokenLogprob};
use baton_engine::{DeviceError, Pick};

use crate::driver::{Buffer, Event, Gpu, Pinned};
use crate::sampler::top_count;
use crate::{Result, arguments};

/// Two events, which measure the card's time for the work between them.
pub(crate) struct Timer {
    pub(crate) start: Event,
    pub(crate) end: Event,
}

impl Timer {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { start: Event::new(gpu)?, end: Event::new(gpu)? })
    }

    pub(crate) fn wait(&self) -> Result<Duration> {
        self.end.wait()?;
        self.end.since(&self.start)
    }
}

/// What a pick asked to have reported.
struct Wanted {
    top: Option<usize>,
    certainty: bool,
}

pub(crate) struct ReadbackBuffers {
    pub(crate) forward: Timer,
    pub(crate) sample: Timer,
    /// The number of hidden-state values to copy back. Set by the forward pass, and cleared once they are read.
    pub(crate) hidden_values: Option<usize>,
    wanted: Vec<Wanted>,
    drawn: Pinned<arguments::Drawn>,
    hidden_states: Pinned<f32>,
}

impl ReadbackBuffers {
    /// Queues the copies of one sample's results.
    pub(crate) fn fetch(
        &mut self,
        picks: &[Pick],
        vocab: usize,
        drawn: &Buffer<arguments::Drawn>,
        hidden_states: &Buffer<f32>,
    ) -> Result<()> {
        self.wanted.clear();
        self.wanted.extend(
            picks.iter().map(|pick| Wanted { top: top_count(pick, vocab), certainty: pick.draw.certainty }),
        );
        if !picks.is_empty() {
            self.drawn.download(drawn, picks.len())?;
        }
        match self.hidden_values {
            Some(len @ 1..) => self.hidden_states.download(hidden_states, len),
            _ => Ok(()),
        }
    }
}

pub(crate) struct Readbacks([Arc<Mutex<ReadbackBuffers>>; 2]);

impl Readbacks {
    pub(crate) fn new(gpu: &Arc<Gpu>, picks: usize, hidden_states: usize) -> Result<Self> {
        let buffers = || {
            Ok::<_, DeviceError>(Arc::new(Mutex::new(ReadbackBuffers {
                forward: Timer::new(gpu)?,
                sample: Timer::new(gpu)?,
                hidden_values: None,
                wanted: Vec::with_capacity(picks),
                drawn: Pinned::new(gpu, picks)?,
                hidden_states: Pinned::new(gpu, hidden_states)?,
            })))
        };
        Ok(Self([buffers()?, buffers()?]))
    }

    /// The buffers of the next receipt.
    pub(crate) fn next(&self) -> MutexGuard<'_, ReadbackBuffers> {
        self.0[0].lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn hand_over(&mut self) -> CudaReceipt {
        self.0.swap(0, 1);
        CudaReceipt(self.0[1].clone())
    }
}

/// The results of one call of `sample`, which may still be on their way from the card.
pub struct CudaReceipt(Arc<Mutex<ReadbackBuffers>>);

impl baton_model::Receipt for CudaReceipt {
    fn wait(self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>> {
        let buffers = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut busy = buffers.sample.wait()?;
        hidden.clear();
        if let Some(len) = buffers.hidden_values.take() {
            busy += buffers.forward.wait()?;
            hidden.extend_from_slice(&buffers.hidden_states.contents()?[..len]);
        }
        drawn.resize(buffers.wanted.len(), None);
        for ((result, packed), wanted) in
            drawn.iter_mut().zip(buffers.drawn.contents()?.iter()).zip(&buffers.wanted)
        {
            let spare = result.as_mut().map(|old| mem::take(&mut old.top)).unwrap_or_default();
            *result = unpack(packed, wanted, spare);
        }
        Ok(Some(busy))
    }
}

fn unpack(packed: &arguments::Drawn, wanted: &Wanted, mut top: Vec<TokenLogprob>) -> Option<Drawn> {
    let token = TokenId(packed.taken.token.try_into().ok()?);
    top.clear();
    // Filters may leave fewer tokens than were asked for.
    let entries = packed.top[..wanted.top.unwrap_or(0)].iter().take_while(|entry| entry.token >= 0);
    top.extend(
        entries.map(|entry| TokenLogprob { token: TokenId(entry.token as u32), logprob: entry.logprob }),
    );
    Some(Drawn {
        token,
        logprob: wanted.top.map(|_| packed.taken.logprob),
        top,
        certainty: wanted
            .certainty
            .then_some(Certainty { confidence: packed.confidence, entropy: packed.entropy }),
    })
}
