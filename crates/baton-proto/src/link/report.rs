//! Reports on the wire.

use baton_core::{Drawn, Ending, Error, Reason, Report, Result, Scored, TokenId, TokenLogprob};

use super::wire::EndingKind;
use super::wire::report::Kind;
use super::{malformed, required, wire};

impl From<(u64, Report)> for wire::Report {
    fn from((id, report): (u64, Report)) -> Self {
        let kind = match report {
            Report::Accepted => Kind::Accepted(true),
            Report::Refused => Kind::Refused(true),
            Report::Began { cached_tokens } => Kind::Began(cached_tokens),
            Report::Token { choice, drawn, ending, unmask_step } => Kind::Token(wire::Token {
                choice,
                token_id: drawn.token.0,
                logprob: drawn.logprob,
                top: convert(drawn.top),
                ending: ending.map(Into::into),
                unmask_step,
            }),
            Report::Ended { choice, ending } => {
                Kind::Ended(wire::Ended { choice, ending: Some(ending.into()) })
            }
            Report::Scored(Scored { position, token, top, logits }) => Kind::Scored(wire::Scored {
                position,
                token: token.map(Into::into),
                top: convert(top),
                logits,
            }),
            Report::Embedded(values) => Kind::Embedded(wire::Embedded { values }),
            Report::Failed(error) => Kind::Failed(error.into()),
        };
        Self { id, kind: Some(kind) }
    }
}

impl TryFrom<wire::Report> for (u64, Report) {
    type Error = Error;

    fn try_from(wire::Report { id, kind }: wire::Report) -> Result<Self> {
        let report = match required(kind, "report")? {
            Kind::Accepted(_) => Report::Accepted,
            Kind::Refused(_) => Report::Refused,
            Kind::Began(cached_tokens) => Report::Began { cached_tokens },
            Kind::Token(wire::Token { choice, token_id, logprob, top, ending, unmask_step }) => {
                Report::Token {
                    choice,
                    drawn: Drawn { token: TokenId(token_id), logprob, top: convert(top), certainty: None },
                    ending: ending.map(TryInto::try_into).transpose()?,
                    unmask_step,
                }
            }
            Kind::Ended(wire::Ended { choice, ending }) => {
                Report::Ended { choice, ending: required(ending, "ending")?.try_into()? }
            }
            Kind::Scored(wire::Scored { position, token, top, logits }) => {
                Report::Scored(Scored { position, token: token.map(Into::into), top: convert(top), logits })
            }
            Kind::Embedded(embedded) => Report::Embedded(embedded.values),
            Kind::Failed(failed) => Report::Failed(failed.into()),
        };
        Ok((id, report))
    }
}

impl From<Error> for wire::Failed {
    fn from(error: Error) -> Self {
        Self { reason: error.reason.name().into(), message: error.message }
    }
}

impl From<wire::Failed> for Error {
    fn from(wire::Failed { reason, message }: wire::Failed) -> Self {
        Self::new(Reason::from_name(&reason).unwrap_or(Reason::Internal), message)
    }
}

fn convert<A: Into<B>, B>(values: Vec<A>) -> Vec<B> {
    values.into_iter().map(Into::into).collect()
}

impl From<TokenLogprob> for wire::Logprob {
    fn from(TokenLogprob { token, logprob }: TokenLogprob) -> Self {
        Self { token_id: token.0, logprob: Some(logprob) }
    }
}

impl From<wire::Logprob> for TokenLogprob {
    fn from(entry: wire::Logprob) -> Self {
        Self { token: TokenId(entry.token_id), logprob: entry.logprob() }
    }
}

impl From<Ending> for wire::Ending {
    fn from(ending: Ending) -> Self {
        let (kind, matched) = match ending {
            Ending::EndOfSequence => (EndingKind::EndOfSequence, 0),
            Ending::StopString(index) => (EndingKind::StopString, index),
            Ending::StopToken(token) => (EndingKind::StopToken, token.0),
            Ending::MaxTokens => (EndingKind::MaxTokens, 0),
            Ending::ContextFull => (EndingKind::ContextFull, 0),
            Ending::ToolCalls => (EndingKind::ToolCalls, 0),
            Ending::Repetition => (EndingKind::Repetition, 0),
        };
        Self { kind: kind.into(), matched }
    }
}

impl TryFrom<wire::Ending> for Ending {
    type Error = Error;

    fn try_from(ending: wire::Ending) -> Result<Self> {
        Ok(match ending.kind() {
            EndingKind::Unspecified => return Err(malformed("ending")),
            EndingKind::EndOfSequence => Self::EndOfSequence,
            EndingKind::StopString => Self::StopString(ending.matched),
            EndingKind::StopToken => Self::StopToken(TokenId(ending.matched)),
            EndingKind::MaxTokens => Self::MaxTokens,
            EndingKind::ContextFull => Self::ContextFull,
            EndingKind::ToolCalls => Self::ToolCalls,
            EndingKind::Repetition => Self::Repetition,
        })
    }
}
