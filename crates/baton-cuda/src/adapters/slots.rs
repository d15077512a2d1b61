//! The memory that holds adapters on a card, and the copies that fill it.
//!
//! A slot holds a table with an entry for each of the program's adapter targets, followed by the adapter's weights.
//! It is filled through pinned memory, on a stream of its own. The thread that fills it never touches the steps'
//! stream, which may be recording a graph, and the steps' stream never waits for its copies.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use baton_core::AdapterSlot;
use baton_engine::DeviceError;
use baton_model::program::{AdapterShard, BufferId};
use baton_model::{AdapterWriter, Program};
use bytemuck::Zeroable;
use half::bf16;

use super::first_targets;
use crate::driver::{Address, Buffer, Event, Gpu, Pinned};
use crate::{Result, arguments};

/// Slots, and the values in them, start at multiples of this many bytes.
const ALIGNMENT: usize = 256;
/// The most bytes in one copy. A step's upload may have to wait for such a copy, so each is kept short.
const PIECE_BYTES: usize = 1 << 20;

/// The sizes in one slot.
#[derive(Clone, Copy)]
struct Layout {
    targets: usize,
    value_bytes: usize,
}

impl Layout {
    fn of(program: &Program) -> Self {
        Self { targets: program.adapter_targets().len(), value_bytes: program.adapter_slots.bytes }
    }

    fn table_bytes(self) -> usize {
        (self.targets * size_of::<arguments::LowRank>()).next_multiple_of(ALIGNMENT)
    }

    fn bytes(self) -> usize {
        self.table_bytes() + self.value_bytes.next_multiple_of(ALIGNMENT)
    }
}

/// The memory that all the slots of `program` take on a card.
pub(crate) fn slots_bytes(program: &Program) -> usize {
    program.adapter_slots.count.saturating_mul(Layout::of(program).bytes())
}

pub(crate) struct Slots {
    /// Recorded on the steps' stream when a slot is about to be refilled. The copies into the slot wait for it.
    given_up: Event,
    shared: Arc<Shared>,
}

/// The part of [`Slots`] that the loading threads share.
struct Shared {
    copies: Arc<Gpu>,
    /// The host fills one buffer while the card copies the other. This field is declared before `memory`, because
    /// dropping the buffers waits for their copies.
    staging: Mutex<[Pinned<u8>; 2]>,
    memory: Buffer<u8>,
    layout: Layout,
    first_targets: HashMap<BufferId, usize>,
}

impl Slots {
    pub(crate) fn new(gpu: &Arc<Gpu>, program: &Program) -> Result<Self> {
        let copies = gpu.with_new_stream()?;
        let layout = Layout::of(program);
        let staging = || Pinned::new(&copies, PIECE_BYTES.min(layout.bytes()));
        let shared = Shared {
            staging: Mutex::new([staging()?, staging()?]),
            copies,
            memory: Buffer::new(gpu, slots_bytes(program))?,
            layout,
            first_targets: first_targets(program),
        };
        Ok(Self { given_up: Event::new(gpu)?, shared: Arc::new(shared) })
    }

    pub(crate) fn start(&self) -> Address {
        self.shared.memory.address()
    }

    /// The distance from one slot to the next.
    pub(crate) fn slot_bytes(&self) -> usize {
        self.shared.layout.bytes()
    }

    /// Returns a function that another thread calls to fill `slot`. Its copies start after the steps that have been
    /// queued so far, which may still read the old adapter.
    pub(crate) fn writer(&self, slot: AdapterSlot) -> Result<AdapterWriter> {
        self.given_up.record()?;
        self.shared.copies.queue_after(&self.given_up)?;
        let shared = self.shared.clone();
        Ok(Box::new(move |shard| shared.write(slot, shard)))
    }
}

impl Shared {
    fn write(&self, slot: AdapterSlot, shard: &AdapterShard) -> Result<()> {
        let values: &[u8] = bytemuck::cast_slice(&shard.values);
        if values.len() > self.layout.value_bytes {
            return Err(DeviceError(format!(
                "an adapter of {} bytes does not fit a slot of {}; raise --adapter-mib",
                values.len(),
                self.layout.value_bytes
            )));
        }
        let start = slot.index() * self.layout.bytes();
        let mut staging = self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        self.copies.bind()?;
        self.queue(&mut staging, start, bytemuck::cast_slice(&self.table(shard)))?;
        self.queue(&mut staging, start + self.layout.table_bytes(), values)?;
        staging.iter().try_for_each(Pinned::wait)
    }

    fn table(&self, shard: &AdapterShard) -> Vec<arguments::LowRank> {
        let mut table = vec![arguments::LowRank::zeroed(); self.layout.targets];
        for update in &shard.updates {
            let target = update.shape.target;
            table[self.first_targets[&target.output] + target.index] = arguments::LowRank {
                start: (self.layout.table_bytes() + update.offset * size_of::<bf16>()) as u64,
                rank: update.rank as u32,
                scale: update.scale,
            };
        }
        table
    }

    /// Queues the copies that put `bytes` in the slots' memory, from byte `start` on.
    fn queue(&self, staging: &mut [Pinned<u8>; 2], start: usize, bytes: &[u8]) -> Result<()> {
        for (piece, start) in bytes.chunks(PIECE_BYTES).zip((start..).step_by(PIECE_BYTES)) {
            staging.swap(0, 1);
            staging[0].contents()?[..piece.len()].copy_from_slice(piece);
            staging[0].upload_at(&self.memory, start, piece.len())?;
        }
        Ok(())
    }
}
