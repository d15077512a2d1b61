//! `baton status --watch`, which asks the router again and again, and outlasts its restarts.

use std::io::{IsTerminal, Write};
use std::time::Instant;

use anyhow::Result;
use baton_client::ErrorKind;
use baton_proto::v1::ListWorkersResponse;
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval};

use super::tables::{self, EarlierReply};
use super::{StatusArgs, list_workers};
use crate::client::ClientConfig;

// ANSI escape sequences.
const CURSOR_HOME: &str = "\x1b[H";
const CLEAR_TO_SCREEN_END: &str = "\x1b[J";
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";

/// The router's reply to one poll, or why there was none.
type Poll = Result<ListWorkersResponse, String>;

/// Ends only on an error that waiting cannot cure, such as a wrong API key or a closed pipe.
pub(super) async fn watch(config: &ClientConfig, args: &StatusArgs) -> Result<()> {
    let mut stdout = std::io::stdout();
    let can_redraw = stdout.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let mut ticks = interval(args.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut client = config.client()?;
    let mut previous: Option<(ListWorkersResponse, Instant)> = None;
    loop {
        ticks.tick().await;
        let poll: Poll = match list_workers(&client).await {
            Ok(fleet) => Ok(fleet),
            Err(error) if is_transient(error.kind) => {
                // The default address is chosen anew, as the router may come back on the other loopback address.
                client = config.client()?;
                Err(config.explain(error).to_string())
            }
            Err(error) => return Err(config.explain(error)),
        };
        let time = format!("{:.0}", jiff::Timestamp::now());
        if args.json {
            writeln!(stdout, "{}", json_frame(&poll, time))?;
        } else {
            let earlier = previous.as_ref().map(|(fleet, at)| EarlierReply { fleet, age: at.elapsed() });
            let frame = text_frame(&poll, &time, earlier.as_ref());
            stdout.write_all(if can_redraw { redraw(&frame) } else { frame + "\n" }.as_bytes())?;
            stdout.flush()?;
        }
        previous = poll.ok().map(|fleet| (fleet, Instant::now()));
    }
}

fn is_transient(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Unreachable | ErrorKind::Unavailable | ErrorKind::Overloaded)
}

fn json_frame(poll: &Poll, time: String) -> Value {
    let mut frame = match poll {
        Ok(fleet) => super::json::fleet(fleet),
        Err(cause) => json!({ "error": cause }),
    };
    frame["time"] = time.into();
    frame
}

fn text_frame(poll: &Poll, time: &str, earlier: Option<&EarlierReply>) -> String {
    match poll {
        Ok(fleet) => format!("{time}\n{}\n", tables::fleet_with_rates(fleet, earlier)),
        Err(cause) => format!("{time}\nWaiting for the router\n{cause}\n"),
    }
}

/// Replaces what the terminal shows with `frame`, whose long lines are cut off so that its columns stay aligned. The
/// terminal's modes are restored within each frame, so Ctrl-C leaves nothing to clean up.
fn redraw(frame: &str) -> String {
    format!("{CURSOR_HOME}{CLEAR_TO_SCREEN_END}{WRAP_OFF}{frame}{WRAP_ON}")
}
