//! Decides in which form each buffer is stored, and which buffers take turns in one region of the workspace.

use baton_model::Program;
use baton_model::program::{BufferId, Lifetime, Op, Placement};

use super::{Call, Fusion, Kernel, readers};

/// How a region holds its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// In f32, row after row. Any kernel can read these.
    Rows,
    /// In bf16, as [`Inputs`](crate::kernels::matmul_inputs::Inputs), which only a matmul can read.
    Inputs,
}

/// A piece of the workspace, with the same room for each token. It holds one [`Allocation`] at a time.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub(crate) form: Form,
    /// The most values that it ever holds for one token.
    pub(crate) width: usize,
}

/// Where one buffer lies.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// An index into [`Layout::regions`].
    pub(crate) region: usize,
    /// The distance between its rows. The outputs of a stacked matmul lie side by side in one row.
    pub(crate) stride: usize,
    /// The column of such a row at which this buffer starts.
    pub(crate) column: usize,
    pub(crate) width: usize,
    pub(crate) rows_per_token: usize,
    /// Set if the buffer is the update of a fused add. The update is then never stored: it is multiplied by this
    /// scale and added to the residual, which lies at this place.
    pub(crate) add_scale: Option<f32>,
}

#[derive(Clone, Default)]
pub(crate) struct Layout {
    pub(crate) regions: Vec<Region>,
    /// Indexed by [`BufferId`]. An entry is `None` if fusion has removed the buffer.
    places: Vec<Option<Place>>,
    /// The regions that must be compacted at [`Op::KeepWanted`], because they are written before it and read after
    /// it. Each is named by one of its places.
    pub(crate) kept: Vec<Place>,
    /// The widest buffer that a matmul reads from [`Form::Rows`], and so has to convert first.
    pub(crate) staged_width: usize,
}

/// Buffers that must share one region: the outputs of one call, and the sums that fused adds later write over them.
struct Allocation {
    form: Form,
    /// The number of values for one token.
    width: usize,
    first_call: usize,
    last_call: usize,
    /// The `region` of these places is filled in once all allocations are known.
    buffers: Vec<(BufferId, Place)>,
}

impl Layout {
    pub(super) fn new(program: &Program, calls: &[Call], fusion: Fusion) -> Self {
        let keep_wanted =
            calls.iter().position(|call| matches!(call.kernel, Kernel::Unfused(Op::KeepWanted)));
        let is_kept = |allocation: &Allocation| {
            keep_wanted.is_some_and(|at| allocation.first_call < at && at < allocation.last_call)
        };
        let readers = readers(program, calls);
        let mut allocations = find_allocations(program, calls, &readers);
        for allocation in &mut allocations {
            if fusion == Fusion::On
                && let [(buffer, _)] = allocation.buffers[..]
                && readers[buffer.0].iter().all(|&reader| calls[reader].kernel.matmul_input() == Some(buffer))
                && !is_kept(allocation)
            {
                allocation.form = Form::Inputs;
            }
        }

        let mut layout = Self { places: vec![None; program.buffers.len()], ..Self::default() };
        for form in [Form::Rows, Form::Inputs] {
            layout.add_regions(allocations.iter().filter(|allocation| allocation.form == form).collect());
        }
        layout.kept = allocations
            .iter()
            .filter(|allocation| is_kept(allocation))
            .map(|allocation| layout.place(allocation.buffers[0].0))
            .collect();
        let multiplied = calls.iter().filter_map(|call| call.kernel.matmul_input());
        let staged = multiplied.filter(|&input| layout.form(input) == Form::Rows);
        // The output head always converts its input rows too, and those are `hidden` wide.
        layout.staged_width = staged.map(|input| program[input].width).fold(program.hidden, usize::max);
        layout
    }

    pub(crate) fn place(&self, buffer: BufferId) -> Place {
        self.places[buffer.0].expect("a call reads and writes only buffers that are stored")
    }

    pub(crate) fn form(&self, buffer: BufferId) -> Form {
        self.regions[self.place(buffer).region].form
    }

    /// Puts `allocations`, which all have the same form, into as few new regions as their lifetimes allow.
    fn add_regions(&mut self, allocations: Vec<&Allocation>) {
        let lifetime = |allocation: &&Allocation| Lifetime {
            kernels: allocation.first_call..=allocation.last_call,
            size: 1,
        };
        let placement = Placement::of(&allocations.iter().map(lifetime).collect::<Vec<_>>());
        let first_region = self.regions.len();
        for (allocation, offset) in allocations.into_iter().zip(placement.offsets) {
            let region = first_region + offset;
            if region == self.regions.len() {
                self.regions.push(Region { form: allocation.form, width: 0 });
            }
            self.regions[region].width = self.regions[region].width.max(allocation.width);
            for &(buffer, place) in &allocation.buffers {
                self.places[buffer.0] = Some(Place { region, ..place });
            }
        }
    }
}

/// Lists the allocations in the order of their first calls. All start as [`Form::Rows`].
fn find_allocations(program: &Program, calls: &[Call], readers: &[Vec<usize>]) -> Vec<Allocation> {
    let mut allocations: Vec<Allocation> = Vec::new();
    let mut allocation_of = vec![0; program.buffers.len()];
    for (index, call) in calls.iter().enumerate() {
        let outputs = call.outputs();
        let stride = outputs.iter().map(|&output| program[output].width).sum();
        let Some(&first) = outputs.first() else { continue };
        let rows_per_token = program[first].rows_per_token;
        let mut place =
            Place { region: 0, stride, column: 0, width: stride, rows_per_token, add_scale: None };
        let allocation = match &call.add {
            Some(add) => {
                let allocation = allocation_of[add.residual.0];
                allocations[allocation]
                    .buffers
                    .push((add.update, Place { add_scale: Some(add.scale), ..place }));
                allocation
            }
            None => {
                let buffers = Vec::new();
                allocations.push(Allocation {
                    form: Form::Rows,
                    width: rows_per_token * stride,
                    first_call: index,
                    last_call: index,
                    buffers,
                });
                allocations.len() - 1
            }
        };
        for output in outputs {
            allocation_of[output.0] = allocation;
            let allocation = &mut allocations[allocation];
            place.width = program[output].width;
            allocation.buffers.push((output, place));
            allocation.last_call =
                allocation.last_call.max(readers[output.0].last().copied().unwrap_or(index));
            place.column += place.width;
        }
    }
    allocations
}
