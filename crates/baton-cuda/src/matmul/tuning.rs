//! Chooses the fastest algorithm for each bucket, among those that give the same bits.
//!
//! Algorithms that give the same bits form a class. Timing must not choose the class, or two equal cards
//! could give different tokens. So the class is fixed first, from the library's suggestions alone.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::Duration;

use super::tester::AlgorithmTester;
use crate::Result;
use crate::disk_cache::Entry;
use crate::driver::{Algorithm, Card, cublas_version};

/// Part of the cache key. Raise it with any change to how the class is chosen.
const RULE_VERSION: u32 = 3;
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
pub(super) fn choose(tester: &AlgorithmTester<'_>) -> Result<Choice> {
    let mut entry = Entry::open(&cache_key(tester)?);
    if let Some(choice) = entry.read().map(|bytes| verify(tester, &bytes)).transpose()?.flatten() {
        return Ok(choice);
    }
    tracing::debug!("timing the matmuls of {}", tester.size);
    let choice = tune(tester)?;
    if choice.class.is_ok() {
        entry.write(bytemuck::cast_slice(&choice.algorithms));
    }
    Ok(choice)
}

/// The key includes some products of the weights, so that a choice is reused only for the same weights. With
/// weights that have few significant bits, two algorithms can agree although they add in different orders.
fn cache_key(tester: &AlgorithmTester<'_>) -> Result<blake3::Hash> {
    let Card { name, capability, multiprocessors, .. } = &tester.gpu.card;
    let machine = format!("{name} {capability} {multiprocessors} {}", cublas_version()?.number);
    let rows: Vec<usize> = tester.buckets.iter().map(|bucket| bucket.rows).collect();
    let key = format!("matmul {RULE_VERSION} {machine} {} {rows:?} {:?}", tester.size, tester.group.expected);
    Ok(blake3::hash(key.as_bytes()))
}

/// The cached algorithms, if they still agree in every bucket.
fn verify(tester: &AlgorithmTester<'_>, cached: &[u8]) -> Result<Option<Choice>> {
    if cached.len() != tester.buckets.len() * size_of::<Algorithm>() {
        return Ok(None);
    }
    let algorithms: Vec<Algorithm> =
        cached.chunks(size_of::<Algorithm>()).map(bytemuck::pod_read_unaligned).collect();
    let Some(class) = tester.borrowed_bits(&tester.buckets[0], &algorithms[0])? else { return Ok(None) };
    for (bucket, algorithm) in tester.buckets.iter().zip(&algorithms).skip(1) {
        if tester.borrowed_bits(bucket, algorithm)? != Some(class) {
            return Ok(None);
        }
    }
    Ok(Some(Choice { algorithms, class: Ok(class) }))
}

fn tune(tester: &AlgorithmTester<'_>) -> Result<Choice> {
    let mut suggested = Vec::new();
    for bucket in &tester.buckets {
        let algorithms = tester.cublas.suggest(&bucket.problem, CANDIDATES)?.into_iter();
        let candidate = |algorithm| Ok(Candidate { algorithm, class: tester.bits(bucket, &algorithm)? });
        suggested.push(algorithms.map(candidate).collect::<Result<Vec<_>>>()?);
    }
    for class in ranked_classes(&suggested) {
        if let Some(members) = members_by_bucket(tester, &suggested, class)? {
            return Ok(Choice { algorithms: fastest(tester, &members)?, class: Ok(class) });
        }
    }

    let algorithms: Vec<Algorithm> = suggested.iter().map(|candidates| candidates[0].algorithm).collect();
    let difference =
        tester.first_difference(&algorithms)?.unwrap_or_else(|| "they vary from run to run".into());
    let variance =
        format!("no matmul of {} gives a row the same bits in every batch: {difference}", tester.size);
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
    tester: &AlgorithmTester<'_>,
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
    for (index, bucket) in tester.buckets.iter().enumerate() {
        let mut members: Vec<Algorithm> = members_of(index).collect();
        if members.is_empty() {
            let mut nearest: Vec<usize> = (0..suggested.len()).collect();
            nearest.sort_by_key(|other| other.abs_diff(index));
            let mut seen = HashSet::new();
            let borrowed =
                nearest.into_iter().flat_map(members_of).filter(|&algorithm| seen.insert(algorithm));
            for algorithm in borrowed.take(CANDIDATES) {
                if tester.borrowed_bits(bucket, &algorithm)? == Some(class) {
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

fn fastest(tester: &AlgorithmTester<'_>, members: &[Vec<Algorithm>]) -> Result<Vec<Algorithm>> {
    let mut chosen = Vec::new();
    for (bucket, members) in tester.buckets.iter().zip(members) {
        let mut best = members[0];
        let mut best_time = Duration::MAX;
        for algorithm in members.iter().filter(|_| members.len() > 1) {
            for _ in 0..TIMINGS {
                let time = tester.time(bucket, algorithm)?;
                if time < best_time {
                    best = *algorithm;
                    best_time = time;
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
