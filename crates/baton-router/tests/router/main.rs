//! The router as its callers see it, against fake workers that speak the real link.
#![cfg(test)]

/// Struct-update syntax, which a `non_exhaustive` config does not allow here.
macro_rules! changed {
    ($base:expr $(, $field:ident $(: $value:expr)?)*) => {{
        let mut config = $base;
        $(config.$field = changed!(@value $field $($value)?);)*
        config
    }};
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
}

mod access;
mod adapter_calls;
mod admission;
mod anthropic;
mod embeddings;
mod fleet;
mod fuzz;
mod generate;
mod hand_off;
mod image_routes;
mod image_urls;
mod images;
mod lifecycle;
mod links;
mod memory;
mod metrics;
mod openai;
mod pages;
mod pins;
mod processed;
mod registry;
mod rerank;
mod responses;
mod resume;
mod rollout;
mod score;
mod session;
mod support;
mod timings;
mod updates;
mod validation;
mod vllm;
