//! Reads an adapter from its source, and checks that it fits a slot.

use std::sync::Arc;

use baton_core::{AdapterSpec, Result};
use baton_model::{Adapter, Checkpoint, ModelError, Program, Source};

use super::mib;
use crate::sources::{AllowedSources, bad_source};

/// A file is refused unread if it is over this many times the size of one slot on all ranks. The factor allows for
/// weights in f32, and for modules that are dropped because text does not use them.
const FILE_BYTES_PER_SLOT_BYTE: usize = 8;
/// The allowance for the file's header.
const FILE_SLACK: usize = 16 << 20;

pub(crate) struct AdapterReader {
    /// A checkpoint with the model's shape and random weights. It holds no file open, so the disk space of old weights
    /// is freed after a switch.
    pub(super) base: Checkpoint,
    /// Each rank's program.
    pub(super) shards: Vec<Program>,
    pub(super) allowed: Arc<AllowedSources>,
}

/// The size of the slots that an adapter needs.
pub(super) fn slot_bytes_for(adapter: &Adapter, shards: &[Program]) -> usize {
    shards.iter().map(|shard| adapter.shard_bytes(shard)).max().unwrap_or(0)
}

/// The message for an adapter that needs `needed` bytes of a slot.
pub(super) fn too_large(source: &str, needed: usize, slot_bytes: usize) -> String {
    format!(
        "the adapter {source} is too large for a slot of {:.1} MiB; raise --adapter-mib to {}",
        slot_bytes as f64 / f64::from(1 << 20),
        mib(needed)
    )
}

impl AdapterReader {
    pub(super) fn has_slots(&self) -> bool {
        self.base.program().adapter_slots.count > 0
    }

    /// Reads what a source holds now.
    pub(super) fn read_newest(&self, source: &str) -> Result<Adapter> {
        self.read(&self.check(source)?.at_newest_commit().map_err(bad_source)?)
    }

    /// Reads an adapter that some worker has read before, and checks that the source still holds the same weights.
    pub(super) fn read_again(&self, spec: &AdapterSpec) -> Result<Adapter> {
        let adapter = self.read(&self.check(&spec.source)?)?;
        if adapter.spec().digest != spec.digest {
            return Err(bad_source(format!(
                "{} no longer holds the adapter {}; add it again with replace, or give each version a folder of its own",
                spec.source, spec.digest
            )));
        }
        Ok(adapter)
    }

    fn check(&self, source: &str) -> Result<Source> {
        if !self.has_slots() {
            return Err(bad_source(
                "the worker has no slots for adapters; start it with --allow-source, and --adapter-slots above 0",
            ));
        }
        self.allowed.check(source)
    }

    fn read(&self, source: &Source) -> Result<Adapter> {
        let name = source.to_string();
        let slot_bytes = self.base.program().adapter_slots.bytes;
        let check_file = |bytes: u64| {
            if bytes as usize > FILE_BYTES_PER_SLOT_BYTE * slot_bytes * self.shards.len() + FILE_SLACK {
                return Err(ModelError::Unsupported(too_large(&name, bytes as usize, slot_bytes)));
            }
            Ok(())
        };
        let adapter = Adapter::open(source, &self.base, check_file).map_err(bad_source)?;
        let needed = slot_bytes_for(&adapter, &self.shards);
        if needed > slot_bytes {
            return Err(bad_source(too_large(&name, needed, slot_bytes)));
        }
        Ok(adapter)
    }
}
