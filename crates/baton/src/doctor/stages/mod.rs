//! The stages of `baton doctor --thorough`.

mod adapter_speed;
mod bits;
mod encoders;
mod kernels;
mod libraries;
mod pages;
mod ranks;
mod serving;
mod speed;
mod steps;

use super::Args;
use super::device::{Device, MemoryNeed};
use super::models::{self, TestModel};
use super::report::Log;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Stage {
    /// The libraries and the cards
    Libraries,
    /// Every kernel against plain arithmetic, and two layers against the CPU
    Kernels,
    /// The same bits in every size of step, with graphs and without
    Bits,
    /// Pages and recurrent states to host memory and back, and between rank counts
    Pages,
    /// A router and two workers, one of which is killed
    Serving,
    /// Tensor parallelism
    Ranks,
    /// Speed as a share of the device's measured limits
    Speed,
    /// The times of steps of many sizes, for `baton simulate --measured`
    Steps,
}

impl Stage {
    /// `first` is the model that --model names. Without that flag it is `small`, and the other built-in shapes follow.
    ///
    /// Each stage's own `run` returns `None` if it had to stop early, after logging why.
    pub(super) fn run(self, args: &Args, first: &TestModel, log: &mut Log<'_>) {
        // A stuck card must time out before the check does, since the card's error says more than a killed process.
        let device = Device::new(args.device, args.check_timeout() / 4);
        let ranks = args.tensor_parallel.get();
        if self == Self::Libraries {
            return libraries::run(device, ranks, log);
        }
        // The stage `libraries` reports an unusable device as a failure, so the other stages only skip.
        if let Err(error) = device.require(ranks) {
            return log.skip("the device cannot be used", error);
        }
        let limits = (self == Self::Speed).then(|| speed::measure_limits(device, ranks, log)).flatten();
        let run_model = |model: &TestModel, log: &mut Log<'_>| match self {
            Self::Libraries => unreachable!("it runs no model"),
            Self::Kernels => kernels::run(device, model, log),
            Self::Bits => bits::run(device, model, log),
            _ if !model.checkpoint.program().has_logits() => {
                log.skip("the whole model", "this stage needs a model that generates");
                None
            }
            Self::Pages => pages::run(device, model, log),
            Self::Serving => serving::run(device, model, ranks, log),
            Self::Ranks => ranks::run(device, model, log),
            Self::Speed => speed::run(device, model, ranks, limits?, log),
            Self::Steps => steps::run(device, model, ranks, log),
        };

        log.model = Some(first.name.clone());
        run_model(first, log);
        if args.model.is_some() {
            return;
        }
        // The speed of a small shape says little.
        let small = models::other_small_shapes().filter(|_| !matches!(self, Self::Speed | Self::Steps));
        let encoders = models::encoder_shapes().filter(|_| matches!(self, Self::Kernels | Self::Bits));
        let real = models::real_shapes().filter(|_| matches!(device, Device::Cuda(_)));
        for name in small.chain(encoders).chain(real) {
            log.model = Some(name.to_owned());
            // A hung kernel would cost every shape the same wait.
            if log.has_failed {
                log.skip("the whole model", "a smaller shape has failed; --model runs this one alone");
                continue;
            }
            let Some(model) = log.prepare("its config", || TestModel::open_unnamed(name, args.storage))
            else {
                continue;
            };
            match device.require_room(&model.checkpoint, MemoryNeed { ranks, kv_tokens: 0, copies: 1 }) {
                Ok(()) => _ = run_model(&model, log),
                Err(error) => log.skip("the whole model", error),
            }
        }
    }
}
