//! Safe wrappers over NVIDIA's libraries. All of the crate's `unsafe` code is here.
//!
//! Device addresses are plain numbers to the host: a wrong one faults the card, not this process.
#![allow(unsafe_code)]

mod api;
mod card;
mod copies;
mod cublas;
mod gpu;
mod graph;
mod library;
mod memory;
mod module;
mod nccl;
mod nvrtc;
mod toolkit;

pub use self::api::driver_present;
pub(crate) use self::card::{Card, card_count, cards, driver_version};
pub(crate) use self::copies::{copy_piece, pin};
pub(crate) use self::cublas::{Algorithm, Cublas, Operands, Problem, cublas_version};
pub(crate) use self::gpu::{Event, Gpu};
pub(crate) use self::graph::{Capture, Graph};
pub(crate) use self::library::Version;
pub(crate) use self::memory::{Address, Buffer, Pinned};
pub(crate) use self::module::{Function, Module};
pub(crate) use self::nccl::{Communicator, NcclUniqueId, nccl_version};
pub(crate) use self::nvrtc::{compile, nvrtc_version};
