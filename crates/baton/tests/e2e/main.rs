//! The shipped binary, run as its users run it: real processes, over loopback.
#![allow(clippy::unwrap_used, reason = "the harness is test code too")]

mod access;
mod batch;
mod bench;
mod buckets;
mod caller;
mod client;
mod commands;
mod cuda;
mod diffusion;
mod doctor;
mod encoders;
mod equivalence;
mod equivalence_encoders;
mod features;
mod fine_tunes;
mod fuzz;
mod golden;
mod handoff;
mod hybrids;
mod link;
mod neighbours;
mod pages;
mod process;
mod quantized;
mod releases;
mod serving;
mod telemetry;
mod weights;
