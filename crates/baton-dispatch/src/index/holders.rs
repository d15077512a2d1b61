//! The set of workers that hold one page, in eight bytes.

/// Marks an unused place of [`Holders::Few`], so no worker has this number.
pub(crate) const NOBODY: u16 = u16::MAX;

/// The workers that hold a page. Most pages are on one worker, but a shared system prompt is on all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holders {
    Few([u16; 3]),
    /// The index of a bitmap in [`HolderBitmaps`].
    Many(u32),
}

impl Holders {
    pub(crate) const NONE: Self = Self::Few([NOBODY; 3]);
}

/// A bitmap of workers, called a row, for each page that more than three workers hold.
#[derive(Debug, Default)]
pub(crate) struct HolderBitmaps {
    /// The words in a row.
    width: usize,
    words: Vec<u64>,
    free_rows: Vec<u32>,
}

impl HolderBitmaps {
    /// Widens the rows, if need be, to hold this many workers.
    pub(crate) fn reserve(&mut self, workers: usize) {
        let width = workers.div_ceil(64);
        if width <= self.width {
            return;
        }
        let mut words = Vec::new();
        for row in self.words.chunks(self.width.max(1)) {
            words.extend_from_slice(row);
            words.resize(words.len() + width - self.width, 0);
        }
        self.width = width;
        self.words = words;
    }

    pub(crate) fn row(&self, row: u32) -> &[u64] {
        &self.words[row as usize * self.width..][..self.width]
    }

    fn word(&mut self, row: u32, worker: u16) -> &mut u64 {
        &mut self.words[row as usize * self.width + usize::from(worker) / 64]
    }

    pub(crate) fn contains(&self, holders: Holders, worker: u16) -> bool {
        match holders {
            Holders::Few(few) => few.contains(&worker),
            Holders::Many(row) => self.row(row)[usize::from(worker) / 64] & bit(worker) != 0,
        }
    }

    /// Calls `visit` with each worker among `holders`.
    pub(crate) fn for_each(&self, holders: Holders, visit: impl FnMut(usize)) {
        match holders {
            Holders::Few(few) => {
                few.into_iter().filter(|&worker| worker != NOBODY).map(usize::from).for_each(visit)
            }
            Holders::Many(row) => members(self.row(row)).for_each(visit),
        }
    }

    /// Adds a worker that is not yet among `holders`.
    pub(crate) fn insert(&mut self, holders: &mut Holders, worker: u16) {
        match holders {
            Holders::Many(row) => *self.word(*row, worker) |= bit(worker),
            Holders::Few(few) => match few.iter_mut().find(|place| **place == NOBODY) {
                Some(place) => *place = worker,
                None => {
                    let row = self.free_rows.pop().unwrap_or_else(|| {
                        self.words.resize(self.words.len() + self.width, 0);
                        (self.words.len() / self.width - 1) as u32
                    });
                    for member in few.iter().copied().chain([worker]) {
                        *self.word(row, member) |= bit(member);
                    }
                    *holders = Holders::Many(row);
                }
            },
        }
    }

    pub(crate) fn remove(&mut self, holders: &mut Holders, worker: u16) {
        match *holders {
            Holders::Few(few) => {
                *holders = Holders::Few(few.map(|place| if place == worker { NOBODY } else { place }));
            }
            Holders::Many(row) => {
                *self.word(row, worker) &= !bit(worker);
                if self.row(row).iter().map(|word| word.count_ones()).sum::<u32>() > 3 {
                    return;
                }
                let mut few = [NOBODY; 3];
                for (place, member) in few.iter_mut().zip(members(self.row(row))) {
                    *place = member as u16;
                }
                self.words[row as usize * self.width..][..self.width].fill(0);
                self.free_rows.push(row);
                *holders = Holders::Few(few);
            }
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        8 * self.words.capacity() + 4 * self.free_rows.capacity()
    }
}

/// A worker's bit within its word of a row.
fn bit(worker: u16) -> u64 {
    1 << (worker % 64)
}

/// The workers in a row.
pub(crate) fn members(row: &[u64]) -> impl Iterator<Item = usize> {
    row.iter().enumerate().flat_map(|(index, &word)| ones(word).map(move |place| 64 * index + place))
}

/// The indices of a word's set bits.
pub(crate) fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(place)
    })
}
