//! Choosing a kernel set at run time.

use std::fmt;
use std::str::FromStr;

#[cfg(all(test, target_arch = "x86_64"))]
use super::avx512_model::Avx512Model;
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};
use crate::CpuError;

/// The kernels for one instruction set. All sets give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelSet {
    /// `avx512-bf16`: AMD from Zen 4, and Intel from Sapphire Rapids.
    Avx512Bf16,
    /// `avx512`: Intel Xeons from Skylake.
    Avx512,
    /// `avx2`: x86-64 with AVX2 and FMA.
    Avx2,
    /// `neon`: 64-bit ARM with the dot product extension, such as Grace, and Graviton from 2.
    Neon,
    /// `portable`: any processor.
    Portable,
}

impl KernelSet {
    const ALL: [Self; 5] = [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The sets that this processor can run, the default first.
    pub fn supported() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|set| set.detect().is_some())
    }

    /// The set that is used unless another is asked for.
    pub fn best() -> Self {
        Self::supported().next().unwrap_or(Self::Portable)
    }

    pub(crate) fn kernels(self) -> Result<Kernels, CpuError> {
        self.detect().ok_or_else(|| CpuError::Unsupported {
            set: self.to_string(),
            supported: list(Self::supported()),
        })
    }

    fn detect(self) -> Option<Kernels> {
        match self {
            Self::Portable => Some(Kernels::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().map(Kernels::Avx2),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::detect().map(Kernels::Avx512),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => Avx512::detect().map(Kernels::Avx512Bf16),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Neon::detect().map(Kernels::Neon),
            _ => None,
        }
    }
}

fn list(sets: impl IntoIterator<Item = KernelSet>) -> String {
    sets.into_iter().map(|set| set.to_string()).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for KernelSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        })
    }
}

impl FromStr for KernelSet {
    type Err = CpuError;

    fn from_str(name: &str) -> Result<Self, CpuError> {
        let known = Self::ALL.into_iter().find(|set| set.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| CpuError::UnknownSet { name: name.to_owned(), known: list(Self::ALL) })
    }
}

/// A [`KernelSet`] that this processor was found to support. [`with_lanes`] runs code on it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kernels {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    #[cfg(all(test, target_arch = "x86_64"))]
    Avx512Model(Avx512Model<false>),
    #[cfg(all(test, target_arch = "x86_64"))]
    Avx512Bf16Model(Avx512Model<true>),
}

impl Kernels {
    /// Whether the set decodes 12-bit weights faster than memory delivers 16-bit ones.
    pub(crate) fn decodes_quickly(self) -> bool {
        !matches!(self, Self::Portable(_))
    }

    /// Every set that this processor runs, and the AVX-512 sets on the software model.
    #[cfg(test)]
    pub(crate) fn under_test() -> Vec<Self> {
        let real = KernelSet::ALL.into_iter().filter_map(KernelSet::detect);
        #[cfg(target_arch = "x86_64")]
        let real = real.chain(Avx512Model::detect().map(Self::Avx512Model));
        #[cfg(target_arch = "x86_64")]
        let real = real.chain(Avx512Model::detect().map(Self::Avx512Bf16Model));
        real.collect()
    }
}

/// Evaluates `$body` with `$lanes` bound to the [`Lanes`](super::Lanes) of `$kernels`.
macro_rules! with_lanes {
    ($kernels:expr, |$lanes:ident| $body:expr) => {
        match $kernels {
            $crate::lanes::Kernels::Portable($lanes) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::lanes::Kernels::Avx2($lanes) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::lanes::Kernels::Avx512($lanes) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::lanes::Kernels::Avx512Bf16($lanes) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::lanes::Kernels::Neon($lanes) => $body,
            #[cfg(all(test, target_arch = "x86_64"))]
            $crate::lanes::Kernels::Avx512Model($lanes) => $body,
            #[cfg(all(test, target_arch = "x86_64"))]
            $crate::lanes::Kernels::Avx512Bf16Model($lanes) => $body,
        }
    };
}

pub(crate) use with_lanes;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_back_and_a_wrong_one_lists_the_choices() {
        for set in KernelSet::ALL {
            assert_eq!(set.to_string().to_uppercase().parse::<KernelSet>().unwrap(), set);
        }
        assert_eq!(
            "sse".parse::<KernelSet>().unwrap_err().to_string(),
            "there is no CPU kernel set `sse`; choose one of avx512-bf16, avx512, avx2, neon, portable"
        );
    }

    #[test]
    #[cfg(target_arch = "aarch64")]
    fn neon_is_the_default_where_there_is_a_dot_product() {
        let has_dot = std::arch::is_aarch64_feature_detected!("dotprod");
        assert_eq!(KernelSet::best(), if has_dot { KernelSet::Neon } else { KernelSet::Portable });
    }
}
