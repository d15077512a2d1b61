//! What one run sends, and when. Lengths and times never vary, so that every server gets the same load.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use rand::prelude::*;

use super::Load;
use crate::trace::{Record, Trace};

const CHAT_TURNS: usize = 6;
const CHAT_MESSAGE_TOKENS: u32 = 64;
const POISSON_REQUESTS: usize = 100;
const MAX_REQUESTS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Workload {
    /// 1 caller, 32 tokens in and 256 out.
    Solo,
    /// 32 callers, 128 tokens in and 128 out.
    Crowd,
    /// 1 caller, 2,048 tokens in and 1 out.
    LongPrompt,
    /// 8 callers, 1,024 tokens in and 128 out.
    LongContext,
    /// 8 conversations of 6 turns, 64 tokens in and 64 out, after one system prompt of 512.
    Chat,
}

/// A workload's sizes, unless flags replace them.
struct Sizes {
    callers: u32,
    prompt_tokens: u32,
    output_tokens: u32,
}

impl Workload {
    fn sizes(self) -> Sizes {
        match self {
            Self::Solo => Sizes { callers: 1, prompt_tokens: 32, output_tokens: 256 },
            Self::Crowd => Sizes { callers: 32, prompt_tokens: 128, output_tokens: 128 },
            Self::LongPrompt => Sizes { callers: 1, prompt_tokens: 2048, output_tokens: 1 },
            Self::LongContext => Sizes { callers: 8, prompt_tokens: 1024, output_tokens: 128 },
            Self::Chat => Sizes { callers: 8, prompt_tokens: 512, output_tokens: 64 },
        }
    }

    fn turns(self) -> usize {
        if self == Self::Chat { CHAT_TURNS } else { 1 }
    }
}

/// A stretch of random tokens. Within a run, the same id gives the same tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub(super) id: u64,
    pub(super) tokens: u32,
}

/// One request.
#[derive(Clone, Debug)]
pub(super) struct Turn {
    pub(super) prompt: Vec<Piece>,
    pub(super) output_tokens: u32,
}

impl Turn {
    /// The prompt's token ids. The lowest ids are left out, since many vocabularies use them for control tokens.
    pub(super) fn tokens(&self, seed: u64, vocab_size: u32) -> Vec<u32> {
        let tokens = |piece: &Piece| {
            let mut random = SmallRng::seed_from_u64(seed ^ piece.id.wrapping_mul(0x9E37_79B9_7F4A_7C15));
            (0..piece.tokens).map(move |_| random.random_range((vocab_size / 4).min(256)..vocab_size))
        };
        self.prompt.iter().flat_map(tokens).collect()
    }
}

/// Requests that one caller sends, each when the one before has ended.
#[derive(Clone, Debug)]
pub(super) struct Session {
    /// When the session starts, from the start of the run. `None` starts it as soon as a caller is free.
    pub(super) arrival: Option<Duration>,
    pub(super) turns: Vec<Turn>,
}

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) workload: String,
    /// The request rate or the number of callers, in words.
    pub(super) pace: String,
    /// The most sessions that run at once.
    pub(super) callers: usize,
    pub(super) sessions: Vec<Session>,
}

impl Plan {
    pub(super) fn requests(&self) -> usize {
        self.sessions.iter().map(|session| session.turns.len()).sum()
    }
}

/// One plan for each run that the flags ask for.
pub(super) fn plans(load: &Load) -> Result<Vec<Plan>> {
    let requests = load.requests.map(NonZeroUsize::get);
    if let Some(path) = &load.trace {
        let mut trace = Trace::read(path, load.block_tokens)?;
        trace.records.truncate(requests.unwrap_or(usize::MAX));
        return Ok(load.speed_up.iter().map(|&factor| replay(&trace, factor)).collect());
    }
    let count = requests.unwrap_or(0);
    ensure!(count <= MAX_REQUESTS, "--requests is {count}; it must be at most {MAX_REQUESTS}");
    let mut plans = Vec::new();
    for &workload in &load.workload {
        let name =
            || workload.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        for &rate in &load.rate {
            let mut sessions = sessions(workload, load, requests.unwrap_or(POISSON_REQUESTS));
            let mut random = StdRng::seed_from_u64(1);
            let mut seconds = 0.0;
            for session in &mut sessions {
                session.arrival = Some(Duration::from_secs_f64(seconds));
                seconds -= (1.0 - random.random::<f64>()).ln() * workload.turns() as f64 / rate;
            }
            plans.push(Plan {
                workload: name(),
                pace: format!("{rate}/s"),
                callers: sessions.len(),
                sessions,
            });
        }
        let default_callers =
            (load.rate.is_empty() && load.concurrency.is_empty()).then_some(workload.sizes().callers);
        for callers in load.concurrency.iter().copied().chain(default_callers).map(|callers| callers as usize)
        {
            let sessions = sessions(workload, load, requests.unwrap_or(callers * workload.turns()));
            plans.push(Plan { workload: name(), pace: format!("{callers} at once"), callers, sessions });
        }
    }
    Ok(plans)
}

fn sessions(workload: Workload, load: &Load, requests: usize) -> Vec<Session> {
    let Sizes { prompt_tokens, output_tokens, .. } = workload.sizes();
    let prompt_tokens = load.prompt_tokens.unwrap_or(prompt_tokens);
    let output_tokens = load.output_tokens.map_or(output_tokens, NonZeroU32::get);
    let mut last_id = 0;
    let mut fresh = |tokens| {
        last_id += 1;
        Piece { id: last_id, tokens }
    };
    let system = fresh(prompt_tokens);
    let session = |first: usize| {
        let mut history = vec![system];
        let mut turn = || {
            if workload != Workload::Chat {
                return Turn { prompt: vec![fresh(prompt_tokens)], output_tokens };
            }
            history.push(fresh(CHAT_MESSAGE_TOKENS));
            let prompt = history.clone();
            // A stand-in for the answer, as the real one would differ from server to server.
            history.push(fresh(output_tokens));
            Turn { prompt, output_tokens }
        };
        Session { arrival: None, turns: (first..requests).take(workload.turns()).map(|_| turn()).collect() }
    };
    (0..requests).step_by(workload.turns()).map(session).collect()
}

fn replay(trace: &Trace, speed_up: f64) -> Plan {
    let session = |(index, record): (usize, &Record)| {
        let starts = (0..record.prompt_tokens).step_by(trace.block_tokens as usize);
        let ids = record.block_ids(index);
        let piece = |(start, id)| Piece { id, tokens: trace.block_tokens.min(record.prompt_tokens - start) };
        let turn = Turn { prompt: starts.zip(ids).map(piece).collect(), output_tokens: record.output_tokens };
        Session { arrival: Some(Duration::from_secs_f64(record.seconds / speed_up)), turns: vec![turn] }
    };
    let sessions: Vec<_> = trace.records.iter().enumerate().map(session).collect();
    Plan { workload: "trace".into(), pace: format!("{speed_up}x"), callers: sessions.len(), sessions }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn planned(flags: &str) -> Vec<Plan> {
        #[derive(Parser)]
        struct Command {
            #[command(flatten)]
            load: Load,
        }
        plans(&Command::parse_from(["bench"].into_iter().chain(flags.split_whitespace())).load).unwrap()
    }

    #[test]
    fn the_default_is_one_round_of_each_of_four_workloads() {
        let size = |plan: &Plan| {
            let turn = &plan.sessions[0].turns[0];
            (plan.requests(), plan.callers, turn.tokens(0, 1000).len(), turn.output_tokens)
        };
        let sizes: Vec<_> = planned("").iter().map(size).collect();
        assert_eq!(sizes, [(1, 1, 32, 256), (32, 32, 128, 128), (1, 1, 2048, 1), (8, 8, 1024, 128)]);
    }

    #[test]
    fn a_chat_turn_extends_the_one_before_and_chats_share_only_the_system_prompt() {
        let plan = &planned("--workload chat --requests 8")[0];
        let prompt = |session: usize, turn: usize| plan.sessions[session].turns[turn].tokens(7, 30_000);
        assert_eq!((plan.requests(), prompt(0, 5).len()), (8, 512 + 6 * 64 + 5 * 64));
        assert!(prompt(0, 5).starts_with(&prompt(0, 4)));
        assert_eq!(
            prompt(0, 0).iter().zip(prompt(1, 0)).take_while(|(one, other)| **one == *other).count(),
            512
        );
        assert_ne!(prompt(0, 0), plan.sessions[0].turns[0].tokens(8, 30_000));
    }

    #[test]
    fn poisson_gaps_have_the_rates_mean_and_spread() {
        let plan = &planned("--workload solo --rate 50 --requests 5000")[0];
        let gap =
            |pair: &[Session]| (pair[1].arrival.unwrap() - pair[0].arrival.unwrap()).as_secs_f64() * 50.0;
        let moment = |power| plan.sessions.windows(2).map(|pair| gap(pair).powi(power)).sum::<f64>() / 4999.0;
        assert!((moment(1) - 1.0).abs() < 0.05 && (moment(2) - 2.0).abs() < 0.2);
    }

    #[test]
    fn a_replay_keeps_the_traces_lengths_times_and_prefixes() {
        let record = |seconds, prompt_tokens, blocks: &[u64]| Record {
            seconds,
            prompt_tokens,
            output_tokens: 3,
            blocks: blocks.into(),
            copy: 0,
        };
        let plan = replay(
            &Trace { block_tokens: 8, records: vec![record(0.0, 20, &[0, 1, 2]), record(3.0, 11, &[0])] },
            2.0,
        );
        let [first, second] = [0, 1].map(|index| plan.sessions[index].turns[0].tokens(1, 30_000));
        assert_eq!(
            (first.len(), second.len(), plan.sessions[1].arrival),
            (20, 11, Some(Duration::from_millis(1500)))
        );
        assert!(first[..8] == second[..8] && first[8..11] != second[8..]);
    }
}
