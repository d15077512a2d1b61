//! Builds the fingerprint of a worker's cards, which names everything that decides the bits of their results.

use std::collections::BTreeSet;

use crate::matmul::MatmulBits;

/// Raise this with any change to the host's code that changes a bit of a result, such as a kernel's constants or
/// its number of threads. A change to the kernels' source changes the fingerprint without it.
pub(crate) const NUMERICS_VERSION: u32 = 1;

/// What start-up found out about one rank's arithmetic.
pub(crate) struct RankNumerics<'a> {
    pub(crate) card_name: &'a str,
    pub(crate) matmuls: &'a MatmulBits,
}

/// No sum crosses ranks, so the number of ranks can change a bit only through the algorithms that cuBLASLt offers
/// for a shard's size. If all ranks were seen to add in the same order, the fingerprint names that order and leaves
/// their number out.
pub(crate) fn fingerprint(ranks: &[RankNumerics<'_>], cublas_version: &str) -> String {
    let names: BTreeSet<&str> = ranks.iter().map(|rank| rank.card_name).collect();
    let names = Vec::from_iter(names).join(" and ");
    let common = format!("cuda {names} numerics {NUMERICS_VERSION} cublaslt {cublas_version}");
    if let Some(orders) = ranks[0].matmuls.orders
        && ranks.iter().all(|rank| rank.matmuls.orders == Some(orders))
    {
        return format!("{common} {:.16}", orders.to_hex());
    }
    let mut shards = blake3::Hasher::new();
    for rank in ranks {
        shards.update(rank.matmuls.shard.as_bytes());
    }
    format!("{common} ranks {} {:.16}", ranks.len(), shards.finalize().to_hex())
}
