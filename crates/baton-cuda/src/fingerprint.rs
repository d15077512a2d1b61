//! Names all that decides the bits of a worker's cards.

use std::collections::BTreeSet;

use crate::matmul::MatmulBits;

/// Rises with any change to the host's code that moves a bit, such as a kernel's constants or the number of
/// its threads. A change to the kernels' source moves the fingerprint by itself.
pub(crate) const NUMERICS_VERSION: u32 = 1;

/// What start-up learnt of one rank.
pub(crate) struct RankNumerics<'a> {
    pub(crate) card_name: &'a str,
    pub(crate) matmuls: &'a MatmulBits,
}

/// No sum crosses ranks, so their number can change a bit only through the algorithms that cuBLASLt offers
/// for a shard. The number is left out if all ranks were seen to add in one order, and that order is named.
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
