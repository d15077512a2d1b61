//! From a media file to what a model reads: its text in a prompt, and the input of its encoder.
//!
//! A router calls [`ImagePreprocessor::lay_out`], which reads only a file's header. A worker calls
//! [`ImagePreprocessor::tiles`], which decodes it. Both follow one plan, so they agree on every size, and the pixels
//! are the same on every CPU. Each [`baton_core::MediaKind`] has a preprocessor of its own. Nothing here does I/O.

mod file;
mod format;
mod plan;
mod preprocessor;
mod resize;
mod settings;
mod webp;

pub use preprocessor::{ImageLayout, ImagePreprocessor};
