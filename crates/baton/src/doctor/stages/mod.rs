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

use super::Args;
use super::device::Device;
use super::models::{self, Model};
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
}

impl Stage {
    /// `first` is the model that was asked for, or else the small one.
    pub(super) fn run(self, args: &Args, first: &Model, log: &mut Log<'_>) {
        // A wait for a card gives up first, since it can say more than a stage that is killed.
        let (device, ranks) = (Device::new(args.device, args.patience() / 4), args.tensor_parallel.get());
        if self == Self::Libraries {
            return libraries::run(device, ranks, log);
        }
        // The stage of the libraries fails for this.
        if let Err(error) = device.require(ranks) {
            return log.skip("the device cannot be used", error);
        }
        let limits = (self == Self::Speed).then(|| speed::measure_limits(device, ranks, log)).flatten();
        let run_model = |model: &Model, log: &mut Log<'_>| match self {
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
        };

        log.model = Some(first.name.clone());
        run_model(first, log);
        if args.model.is_some() {
            return;
        }
        // The speed of a small shape says little.
        let small = models::other_small_shapes().filter(|_| self != Self::Speed);
        let encoders = models::encoder_shapes().filter(|_| matches!(self, Self::Kernels | Self::Bits));
        let real = models::real_shapes().filter(|_| matches!(device, Device::Cuda(_)));
        for name in small.chain(encoders).chain(real) {
            log.model = Some(name.to_owned());
            // A hung kernel would cost every shape the same wait.
            if log.has_failed {
                log.skip("the whole model", "a smaller shape has failed; --model runs this one alone");
                continue;
            }
            let Some(model) = log.prepare("its config", || Model::open(name, args.storage.for_shape(name)))
            else {
                continue;
            };
            match device.require_room(&model.checkpoint, ranks, 0, 1) {
                Ok(()) => _ = run_model(&model, log),
                Err(error) => log.skip("the whole model", error),
            }
        }
    }
}
