//! OpenAI's chat, text completion, embedding and model routes, with the fields that vLLM adds to them.

pub(super) mod chat;
mod columns;
pub(super) mod completions;
mod echo;
pub(super) mod embeddings;
pub(super) mod models;
mod prompt_scores;
mod reply;
mod request;
