//! Sends one plan's requests.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::Load;
use super::plan::{Piece, Plan, Session, Turn};
use super::results::{Goal, Run};
use super::tally::{Stream, Tally};
use super::target::Target;

const WARM_UP_TIMEOUT: Duration = Duration::from_secs(60);

/// Sends one short request for each model. That opens the connection, and shows that the server takes such requests.
pub(super) async fn warm_up(target: &Target, vocab_size: u32) -> Result<()> {
    let turn = Turn { prompt: vec![Piece { id: 0, tokens: 8 }], output_tokens: 2 };
    for model in &target.models {
        let request =
            target.generate(model, turn.tokens(rand::random(), vocab_size), turn.output_tokens, |_| {});
        let answer = timeout(WARM_UP_TIMEOUT, request).await.ok();
        let answer =
            answer.with_context(|| format!("a first, short request got no answer in {WARM_UP_TIMEOUT:?}"))?;
        answer.context("a first, short request failed")?;
    }
    Ok(())
}

/// Sends a plan's requests at its pace, and measures their answers.
pub(super) async fn run(
    target: &Target,
    plan: &Plan,
    load: &Load,
    vocab_size: u32,
    goal: Goal,
) -> Result<Run> {
    let seed = load.seed.unwrap_or_else(rand::random);
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} requests, {elapsed}")?;
    let progress = ProgressBar::new(plan.requests() as u64).with_style(style);
    progress.set_prefix(format!("{}, {}", plan.workload, plan.pace));
    progress.enable_steady_tick(Duration::from_millis(500));

    let tally = RefCell::new(Tally::new(goal)?);
    let began = Instant::now();
    let arrive = async |session: &Session| {
        let due = session.arrival.map(|arrival| began + arrival);
        if let Some(due) = due {
            sleep_until(due).await;
        }
        due
    };
    let converse = async |(session, model, mut due): (&Session, &String, Option<Instant>)| {
        for turn in &session.turns {
            let prompt = turn.tokens(seed, vocab_size);
            let prompt_tokens = prompt.len() as u64;
            // Time counts from when a request was due, so that a generator that falls behind cannot flatter the server.
            let mut stream = Stream::new(due.take().unwrap_or_else(Instant::now), prompt_tokens);
            tally.borrow_mut().sent();
            let on_tokens = |tokens| tally.borrow_mut().tokens(&mut stream, Instant::now(), tokens);
            let outcome = target.generate(model, prompt, turn.output_tokens, on_tokens).await;
            tally.borrow_mut().end(&stream, turn.output_tokens, outcome);
            progress.inc(1);
        }
    };
    let sessions = futures::stream::iter(plan.sessions.iter().zip(target.models.iter().cycle()));
    let sessions = sessions.then(async |(session, model)| (session, model, arrive(session).await));
    let all = sessions.for_each_concurrent(plan.callers, &converse);
    // Dropping the requests that are still open cancels them.
    let cut_off = timeout_at(began + Duration::from_secs_f64(load.max_seconds), all).await.is_err();
    progress.finish_and_clear();
    Ok(tally.borrow().summarise(plan, began.elapsed(), cut_off))
}
