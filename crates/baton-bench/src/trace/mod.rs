//! Requests over time, with the prefixes that they share.

mod mooncake;
mod synthetic;

pub(crate) use synthetic::Shape;

/// One request of a trace.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    /// When the request arrives.
    pub(crate) seconds: f64,
    pub(crate) prompt_tokens: u32,
    pub(crate) output_tokens: u32,
    /// One id for each block of the prompt, equal where prompts are equal up to that block's end.
    pub(crate) blocks: Vec<u64>,
    /// Which copy of a multiplied trace the request is in. Copies share no prefix.
    pub(crate) copy: u32,
}

impl Record {
    /// The tokens of the prompt and the output together.
    pub(crate) fn tokens(&self) -> usize {
        self.prompt_tokens as usize + self.output_tokens as usize
    }

    /// The ids of the prompt's blocks. A trace may give none for the last, partial block, so one more id follows,
    /// which only the record at `index` of the trace has.
    pub(crate) fn block_ids(&self, index: usize) -> impl Iterator<Item = u64> {
        self.blocks.iter().copied().chain([u64::MAX - index as u64])
    }
}

/// At least one record, in order of arrival from time 0.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Trace {
    pub(crate) block_tokens: u32,
    pub(crate) records: Vec<Record>,
}

impl Trace {
    fn new(block_tokens: u32, mut records: Vec<Record>) -> Self {
        records.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
        let first = records.first().map_or(0.0, |record| record.seconds);
        for record in &mut records {
            record.seconds -= first;
        }
        Self { block_tokens, records }
    }

    /// The time from the first arrival to the last.
    pub(crate) fn seconds(&self) -> f64 {
        self.records.last().map_or(0.0, |record| record.seconds)
    }

    /// Lays `copies` of the trace over each other, as if that many times the users had sent it.
    /// Each copy starts at another point and wraps around, so that their bursts do not coincide.
    pub(crate) fn multiply(&self, copies: u32) -> Self {
        let period = self.seconds();
        let copy = |copy: u32| {
            self.records.iter().map(move |record| {
                let seconds = record.seconds + period * f64::from(copy) / f64::from(copies);
                Record {
                    seconds: if seconds > period { seconds - period } else { seconds },
                    copy,
                    ..record.clone()
                }
            })
        };
        Self::new(self.block_tokens, (0..copies).flat_map(copy).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_shifted_and_keep_the_traces_length() {
        let record =
            |seconds| Record { seconds, prompt_tokens: 1, output_tokens: 1, blocks: vec![0], copy: 0 };
        let doubled = Trace::new(512, [7.0, 8.0, 15.0].map(record).into()).multiply(2);
        let arrivals: Vec<_> = doubled.records.iter().map(|record| (record.seconds, record.copy)).collect();
        assert_eq!(arrivals, [(0.0, 0), (1.0, 0), (4.0, 1), (4.0, 1), (5.0, 1), (8.0, 0)]);
    }
}
