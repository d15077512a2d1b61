//! `baton generate` and `baton chat`. The answer goes to standard output, and all else to standard error.

use std::io::{IsTerminal, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use baton_client::{Client, Event, part};
use baton_proto::v1::{
    ChatOptions, FinishReason, GenerateRequest, Message, Priority, Sampling, Started, Summary,
};
use clap::Args;
use futures::TryStreamExt;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::ctrl_c;

use super::ClientConfig;

#[derive(Args)]
pub(crate) struct RequestArgs {
    /// The model or adapter to ask [default: the only base model]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Fail unless this revision answers, as `baton status` or `baton adapter list` shows it
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The most tokens of an answer [default: the model's, or until the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    /// 0 is greedy [default: the model's]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// The same request and seed give the same answer [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The priority class [default: interactive, or with an API key the router's default]
    #[arg(long, value_parser = ["batch", "standard", "interactive"])]
    priority: Option<String>,
}

#[derive(Args)]
pub(crate) struct GenerateArgs {
    /// What to say; `-` reads it from standard input
    prompt: String,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// A PNG, JPEG, WebP or GIF file to show before the prompt; may be repeated
    #[arg(long = "image", value_name = "FILE", conflicts_with = "raw")]
    images: Vec<PathBuf>,
    #[command(flatten)]
    request: RequestArgs,
}

impl RequestArgs {
    fn into_request(self, config: &ClientConfig) -> GenerateRequest {
        let priority = match self.priority.as_deref() {
            Some("batch") => Priority::Batch,
            Some("standard") => Priority::Standard,
            // An API key may not allow the interactive class, so the router chooses.
            None if config.api_key.is_some() => Priority::Unspecified,
            _ => Priority::Interactive,
        };
        GenerateRequest {
            model: self.model.unwrap_or_default(),
            revision: self.revision.unwrap_or_default(),
            messages: self.system.map(|content| message("system", content)).into_iter().collect(),
            max_tokens: self.max_tokens,
            sampling: Some(Sampling {
                temperature: self.temperature,
                seed: self.seed,
                ..Sampling::default()
            }),
            priority: priority.into(),
            ..GenerateRequest::default()
        }
    }
}

fn message(role: &str, content: String) -> Message {
    Message { role: role.into(), content: Some(content), ..Message::default() }
}

/// The images come before the text, as models are trained to see them.
fn message_with_images(images: &[PathBuf], text: String) -> Result<Message> {
    let mut parts = Vec::new();
    for path in images {
        let file = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        parts.push(part::image(file));
    }
    parts.push(part::text(text));
    Ok(Message { role: "user".into(), parts, ..Message::default() })
}

fn read_standard_input() -> Result<String> {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    Ok(baton_core::decode_text(&bytes).context("cannot read the prompt")?.into_owned())
}

pub(crate) async fn generate(config: &ClientConfig, args: GenerateArgs) -> Result<()> {
    let prompt = if args.prompt == "-" { read_standard_input()? } else { args.prompt };
    let mut request = args.request.into_request(config);
    if args.raw {
        request.prompt = Some(prompt);
    } else if args.images.is_empty() {
        request.messages.push(message("user", prompt));
    } else {
        request.messages.push(message_with_images(&args.images, prompt)?);
    }
    print_answer(config, &config.client()?, request, &mut String::new()).await
}

pub(crate) async fn chat(config: &ClientConfig, args: RequestArgs) -> Result<()> {
    let client = config.client()?;
    // This call finds a wrong address or key before the first question has been typed.
    config.list_models(&client).await?;
    let mut request = args.into_request(config);
    request.chat = Some(ChatOptions { truncate_history: true, ..ChatOptions::default() });
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        eprintln!("Ctrl-C stops an answer, and Ctrl-D leaves.");
    }
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    loop {
        if interactive {
            eprint!("> ");
        }
        let line = tokio::select! {
            line = lines.next_line() => line?,
            _ = ctrl_c() => None,
        };
        let Some(line) = line else { return Ok(()) };
        if line.trim().is_empty() {
            continue;
        }
        request.messages.push(message("user", line));
        let mut answer = String::new();
        let streamed = tokio::select! {
            streamed = print_answer(config, &client, request.clone(), &mut answer) => streamed,
            _ = ctrl_c() => writeln!(std::io::stdout()).map_err(Into::into),
        };
        match streamed {
            Ok(()) => request.messages.push(message("assistant", answer)),
            Err(error) if interactive => {
                eprintln!("error: {error:#}");
                request.messages.pop();
            }
            Err(error) => return Err(error),
        }
    }
}

/// Prints an answer as it comes, and appends its text to `answer`.
async fn print_answer(
    config: &ClientConfig,
    client: &Client,
    request: GenerateRequest,
    answer: &mut String,
) -> Result<()> {
    let mut events = client.generate(request);
    let mut output = std::io::stdout();
    let mut started = Started::default();
    let mut reason = FinishReason::Unspecified;
    while let Some(event) = events.try_next().await.map_err(|error| config.explain(error))? {
        match event {
            Event::Started(event) => started = event,
            Event::Delta(delta) => {
                eprint!("{}", delta.reasoning);
                output.write_all(delta.text.as_bytes())?;
                output.flush()?;
                answer.push_str(&delta.text);
            }
            Event::Finished(finished) => reason = finished.reason(),
            Event::Summary(summary) => {
                writeln!(output)?;
                if std::io::stderr().is_terminal() {
                    eprintln!("{}", describe(&summary, &started, reason));
                }
            }
        }
    }
    Ok(())
}

fn describe(summary: &Summary, started: &Started, reason: FinishReason) -> String {
    let mut parts = vec![
        format!("{} tokens at {:.0}/s", summary.completion_tokens, summary.decode_tokens_per_second),
        format!("{} of {} prompt tokens cached", summary.cached_tokens, summary.prompt_tokens),
        format!("seed {}", started.seed),
    ];
    // A router of an earlier release reports no revision.
    if !started.revision.is_empty() {
        parts.push(format!("revision {}", started.revision));
    }
    if summary.handoffs > 0 {
        parts.push(format!("hand-offs: {}", summary.handoffs));
    }
    match reason {
        FinishReason::MaxTokens => parts.push("cut at max-tokens".into()),
        FinishReason::ContextFull => parts.push("the context is full".into()),
        _ => {}
    }
    format!("[{}]", parts.join(", "))
}
