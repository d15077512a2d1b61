//! The memory that holds a step's buffers, where the plan's layout puts them.

use baton_model::program::BufferId;

use crate::CpuError;
use crate::kernels::matmul_inputs::Inputs;
use crate::kernels::rows::{Rows, Writer};
use crate::lanes::Lanes;
use crate::memory::{Buffer, SharedSlice};
use crate::plan::{Form, Layout, Place};

pub(crate) struct Workspace {
    layout: Layout,
    regions: Vec<Region>,
    /// The number of live tokens.
    tokens: usize,
}

enum Region {
    Rows(Buffer),
    Inputs(Inputs),
}

impl Workspace {
    /// Room for steps of `tokens`.
    pub(crate) fn new(layout: &Layout, tokens: usize) -> Result<Self, CpuError> {
        let mut regions = Vec::new();
        for region in &layout.regions {
            regions.push(match region.form {
                Form::Rows => Region::Rows(Buffer::new(tokens * region.width)?),
                Form::Inputs => Region::Inputs(Inputs::new(tokens, region.width)?),
            });
        }
        Ok(Self { layout: layout.clone(), regions, tokens: 0 })
    }

    /// An estimate of the memory that a step of `tokens` makes resident.
    pub(crate) fn bytes(layout: &Layout, tokens: usize) -> usize {
        4 * tokens * layout.regions.iter().map(|region| region.width).sum::<usize>()
    }

    /// Starts a step of `tokens`.
    pub(crate) fn begin(&mut self, tokens: usize) {
        self.tokens = tokens;
    }

    /// Compacts the buffers that are still to be read, so that they hold only the rows of the `live` tokens.
    pub(crate) fn keep_rows(&mut self, live: &[u32]) {
        if live.len() == self.tokens {
            return;
        }
        for &Place { region, stride, rows_per_token, .. } in &self.layout.kept {
            let Region::Rows(values) = &mut self.regions[region] else {
                unreachable!("the layout keeps only rows")
            };
            let length = rows_per_token * stride;
            for (index, &token) in live.iter().enumerate() {
                let start = token as usize * length;
                values.copy_within(start..start + length, index * length);
            }
        }
        self.tokens = live.len();
    }

    /// The buffers, for a kernel that writes none.
    pub(crate) fn sources(&self) -> Sources<'_> {
        Sources { layout: &self.layout, tokens: self.tokens, before: &self.regions, after: &[] }
    }

    /// The buffers that a kernel may read, and the writer of its `output`. The outputs of a stacked matmul all
    /// go through the writer of the first.
    pub(crate) fn open<L: Lanes>(&mut self, lanes: L, output: BufferId) -> (Sources<'_>, Writer<'_>) {
        let Place { region, stride, add_scale, .. } = self.layout.place(output);
        let (before, rest) = self.regions.split_at_mut(region);
        let (written, after) = rest.split_first_mut().expect("the layout has this region");
        let writer = match written {
            Region::Rows(values) => {
                let to = SharedSlice::new(values);
                match add_scale {
                    Some(scale) => Writer::Add { to, stride, scale },
                    None => Writer::Store { to, stride },
                }
            }
            Region::Inputs(inputs) => Writer::Inputs(inputs.rewrite(lanes, self.tokens, stride)),
        };
        (Sources { layout: &self.layout, tokens: self.tokens, before, after }, writer)
    }
}

/// Read access to every region except the one that a kernel is writing.
#[derive(Clone, Copy)]
pub(crate) struct Sources<'a> {
    layout: &'a Layout,
    tokens: usize,
    before: &'a [Region],
    after: &'a [Region],
}

impl<'a> Sources<'a> {
    pub(crate) fn rows(&self, buffer: BufferId) -> Rows<'a> {
        let Place { region, stride, column, width, rows_per_token, .. } = self.layout.place(buffer);
        let Region::Rows(values) = self.region(region) else {
            unreachable!("a buffer is stored as rows unless only matmuls read it")
        };
        Rows { values: &values[column..], count: self.tokens * rows_per_token, width, stride }
    }

    /// The buffer in the layout of matmul inputs, or `None` if it is stored as f32 rows.
    pub(crate) fn inputs(&self, buffer: BufferId) -> Option<&'a Inputs> {
        match self.region(self.layout.place(buffer).region) {
            Region::Rows(_) => None,
            Region::Inputs(inputs) => Some(inputs),
        }
    }

    fn region(&self, index: usize) -> &'a Region {
        assert_ne!(index, self.before.len(), "a kernel reads the region that it writes");
        self.before.get(index).unwrap_or_else(|| &self.after[index - self.before.len() - 1])
    }
}
