//! NVIDIA's data-centre GPUs, by their datasheets.

use clap::ValueEnum;
use clap::builder::PossibleValue;

/// A GPU. Its speeds are published peaks, not measurements.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// What `--card` calls it.
    pub name: &'static str,
    /// The memory that a process can use, which is a little less than the datasheet's.
    mebibytes: u64,
    pub(crate) gigabytes_per_second: f64,
    /// Dense bf16 arithmetic.
    pub(crate) tflops: f64,
    /// To the worker's other cards, in one direction: NVLink if the card has it, and otherwise PCIe.
    pub(crate) link_gigabytes_per_second: f64,
    /// What a copy from host memory is assumed to reach over the card's generation of PCIe.
    pub(crate) host_gigabytes_per_second: f64,
    /// The most sequences that a worker on this card puts in one step.
    pub(crate) slots: u32,
    /// The most tokens that a worker on this card puts in one step.
    pub(crate) step_tokens: u32,
}

impl Card {
    /// From the smallest up.
    pub const ALL: [Self; 7] =
        [Self::L4, Self::A100_40GB, Self::L40S, Self::A100_80GB, Self::H100, Self::H200, Self::B200];

    const L4: Self = Self {
        name: "l4",
        mebibytes: 22_500,
        gigabytes_per_second: 300.0,
        tflops: 121.0,
        link_gigabytes_per_second: 32.0,
        host_gigabytes_per_second: 25.0,
        slots: 128,
        step_tokens: 1792,
    };
    const L40S: Self = Self {
        name: "l40s",
        mebibytes: 45_500,
        gigabytes_per_second: 864.0,
        tflops: 362.0,
        slots: 256,
        step_tokens: 4352,
        ..Self::L4
    };
    const A100_40GB: Self = Self {
        name: "a100-40gb",
        mebibytes: 40_400,
        gigabytes_per_second: 1555.0,
        tflops: 312.0,
        link_gigabytes_per_second: 300.0,
        host_gigabytes_per_second: 25.0,
        slots: 256,
        step_tokens: 3328,
    };
    const A100_80GB: Self = Self {
        name: "a100-80gb",
        mebibytes: 81_100,
        gigabytes_per_second: 2039.0,
        slots: 512,
        ..Self::A100_40GB
    };
    pub(crate) const H100: Self = Self {
        name: "h100",
        mebibytes: 81_000,
        gigabytes_per_second: 3350.0,
        tflops: 989.0,
        link_gigabytes_per_second: 450.0,
        host_gigabytes_per_second: 50.0,
        slots: 512,
        step_tokens: 4096,
    };
    const H200: Self =
        Self { name: "h200", mebibytes: 143_100, gigabytes_per_second: 4800.0, slots: 896, ..Self::H100 };
    const B200: Self = Self {
        name: "b200",
        mebibytes: 182_600,
        gigabytes_per_second: 8000.0,
        tflops: 2250.0,
        link_gigabytes_per_second: 900.0,
        host_gigabytes_per_second: 50.0,
        slots: 1024,
        step_tokens: 4608,
    };

    pub(crate) const fn with_step_sizes(self, slots: u32, step_tokens: u32) -> Self {
        Self { slots, step_tokens, ..self }
    }

    /// The card's memory.
    pub fn bytes(&self) -> u64 {
        self.mebibytes << 20
    }
}

impl ValueEnum for Card {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name))
    }
}
