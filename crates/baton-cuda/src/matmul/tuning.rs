//! Chooses the fastest algorithm for each bucket, among those that give the same bits.
//!
//! Algorithms that give the same bits form a class. Timing must not choose the class, or two equal cards
//! could give different tokens. So the class is fixed first, from the library's suggestions alone.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::Duration;

use super::probe::Probe;
use crate::Result;
use crate::cache::Entry;
use crate::driver::{Algorithm, Card, cublas_version};

/// Part of the cache key. Raise it with any change to how the class is chosen.
const RULE_VERSION: u32 = 2;
/// The most algorithms that a bucket tries from its own suggestions, and also the most that it borrows from other
/// buckets.
const CANDIDATES: usize = 32;
const TIMINGS: usize = 3;

type Class = blake3::Hash;

pub(super) struct Choice {
    /// One algorithm for each bucket.
    pub(super) algorithms: Vec<Algorithm>,
    /// The class that all the algorithms share, or a message that says where their bits depend on the batch.
    pub(super) class: std::result::Result<Class, String>,
}

struct Candidate {
    algorithm: Algorithm,
    /// `None` if the library refuses the algorithm, or if its bits depend on a row's place.
    class: Option<Class>,
}

/// Returns the cached choice if it still gives one class in every bucket. Otherwise it tunes, and caches the
/// result.
pub(super) fn choose(probe: &Probe<'_>) -> Result<Choice> {
    let mut entry = Entry::open(&cache_key(probe)?);
    if let Some(choice) = entry.read().map(|bytes| verify(probe, &bytes)).transpose()?.flatten() {
        return Ok(choice);
    }
    tracing::debug!("timing the matmuls of {}", probe.size);
    let choice = tune(probe)?;
    if choice.class.is_ok() {
        entry.write(bytemuck::cast_slice(&choice.algorithms));
    }
    Ok(choice)
}

/// The key includes products of the weights. Coarse weights can hide that two algorithms differ, so a choice that
/// was made with them must not be used for other weights.
fn cache_key(probe: &Probe<'_>) -> Result<blake3::Hash> {
    let Card { name, capability, multiprocessors, .. } = &probe.gpu.card;
    let machine = format!("{name} {capability} {multiprocessors} {}", cublas_version()?.number);
    let rows: Vec<usize> = probe.buckets.iter().map(|bucket| bucket.rows).collect();
    let key = format!("matmul {RULE_VERSION} {machine} {} {rows:?} {:?}", probe.size, probe.group.expected);
    Ok(blake3::hash(key.as_bytes()))
}

/// The cached algorithms, if they still agree in every bucket.
fn verify(probe: &Probe<'_>, cached: &[u8]) -> Result<Option<Choice>> {
    if cached.len() != probe.buckets.len() * size_of::<Algorithm>() {
        return Ok(None);
    }
    let algorithms: Vec<Algorithm> =
        cached.chunks(size_of::<Algorithm>()).map(bytemuck::pod_read_unaligned).collect();
    let Some(class) = probe.borrowed_bits(&probe.buckets[0], &algorithms[0])? else { return Ok(None) };
    for (bucket, algorithm) in probe.buckets.iter().zip(&algorithms).skip(1) {
        if probe.borrowed_bits(bucket, algorithm)? != Some(class) {
            return Ok(None);
        }
    }
    Ok(Some(Choice { algorithms, class: Ok(class) }))
}

fn tune(probe: &Probe<'_>) -> Result<Choice> {
    let mut suggested = Vec::new();
    for bucket in &probe.buckets {
        let algorithms = probe.cublas.suggest(&bucket.problem, CANDIDATES)?.into_iter();
        let candidate = |algorithm| Ok(Candidate { algorithm, class: probe.bits(bucket, &algorithm)? });
        suggested.push(algorithms.map(candidate).collect::<Result<Vec<_>>>()?);
    }
    for class in ranked_classes(&suggested) {
        if let Some(members) = members_by_bucket(probe, &suggested, class)? {
            return Ok(Choice { algorithms: fastest(probe, &members)?, class: Ok(class) });
        }
    }

    let algorithms: Vec<Algorithm> = suggested.iter().map(|candidates| candidates[0].algorithm).collect();
    let difference =
        probe.first_difference(&algorithms)?.unwrap_or_else(|| "they vary from run to run".into());
    let variance =
        format!("no matmul of {} gives a row the same bits in every batch: {difference}", probe.size);
    tracing::warn!("{variance}; outputs may depend on the batch");
    Ok(Choice { algorithms, class: Err(variance) })
}

/// The classes in the order in which to try them. The one that the most buckets offer comes first, and a tie goes
/// to the one that the largest buckets prefer.
fn ranked_classes(suggested: &[Vec<Candidate>]) -> Vec<Class> {
    let mut seen = HashSet::new();
    let all = suggested.iter().rev().flatten().filter_map(|candidate| candidate.class);
    let mut classes: Vec<Class> = all.filter(|&class| seen.insert(class)).collect();
    let offers = |bucket: &[Candidate], class| bucket.iter().any(|candidate| candidate.class == Some(class));
    classes.sort_by_key(|&class| Reverse(suggested.iter().filter(|bucket| offers(bucket, class)).count()));
    classes
}

/// For each bucket, the algorithms that give the bits of `class`. A bucket that was suggested none borrows from the
/// nearest buckets. Returns `None` if some bucket still has none.
fn members_by_bucket(
    probe: &Probe<'_>,
    suggested: &[Vec<Candidate>],
    class: Class,
) -> Result<Option<Vec<Vec<Algorithm>>>> {
    let members_of = |index: usize| {
        suggested[index]
            .iter()
            .filter(|candidate| candidate.class == Some(class))
            .map(|member| member.algorithm)
    };
    let mut by_bucket = Vec::new();
    for (index, bucket) in probe.buckets.iter().enumerate() {
        let mut members: Vec<Algorithm> = members_of(index).collect();
        if members.is_empty() {
            let mut nearest: Vec<usize> = (0..suggested.len()).collect();
            nearest.sort_by_key(|other| other.abs_diff(index));
            let mut seen = HashSet::new();
            let borrowed =
                nearest.into_iter().flat_map(members_of).filter(|&algorithm| seen.insert(algorithm));
            for algorithm in borrowed.take(CANDIDATES) {
                if probe.borrowed_bits(bucket, &algorithm)? == Some(class) {
                    members.push(algorithm);
                }
            }
        }
        if members.is_empty() {
            return Ok(None);
        }
        by_bucket.push(members);
    }
    Ok(Some(by_bucket))
}

fn fastest(probe: &Probe<'_>, members: &[Vec<Algorithm>]) -> Result<Vec<Algorithm>> {
    let mut chosen = Vec::new();
    for (bucket, members) in probe.buckets.iter().zip(members) {
        let (mut best, mut best_time) = (members[0], Duration::MAX);
        for algorithm in members.iter().filter(|_| members.len() > 1) {
            for _ in 0..TIMINGS {
                let time = probe.time(bucket, algorithm)?;
                if time < best_time {
                    (best, best_time) = (*algorithm, time);
                }
                // Noise does not explain a gap this large, so further timings are pointless.
                if time / 2 > best_time {
                    break;
                }
            }
        }
        chosen.push(best);
    }
    Ok(chosen)
}
