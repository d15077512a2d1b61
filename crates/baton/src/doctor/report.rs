//! What the stages find: the events that they log, and the report that is built from the events.

use std::fmt::{self, Display};
use std::io::Write;
use std::time::Instant;

use baton_check::Finding;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::run::say;

/// The result of a check or of a stage. A stage's outcome is the last in this order that any of its checks has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    Skipped,
    Passed,
    Failed,
}

impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Skipped => "skipped",
            Self::Passed => "passed",
            Self::Failed => "FAILED",
        })
    }
}

/// Names a check.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Subject {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Check {
    #[serde(flatten)]
    subject: Subject,
    outcome: Outcome,
    /// What was found, what is wrong, or why it was skipped.
    detail: String,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    figures: Value,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// Work has begun that may crash or hang.
    Began(Subject),
    Ended(Check),
}

impl Event {
    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it holds only strings and JSON values")
    }
}

/// A stage reports its checks to this.
pub(super) struct Log<'a> {
    sink: &'a mut dyn FnMut(Event),
    /// The model that the next checks are about.
    pub(super) model: Option<String>,
    pub(super) has_failed: bool,
}

impl<'a> Log<'a> {
    pub(super) fn new(sink: &'a mut dyn FnMut(Event)) -> Self {
        Self { sink, model: None, has_failed: false }
    }

    /// Says what is about to run, so that a crash or a hang can be given its name.
    pub(super) fn begin(&mut self, name: &str) {
        let subject = self.subject(name);
        (self.sink)(Event::Began(subject));
    }

    /// Runs a step that later checks need, such as loading a model. Only its failure is logged as a check.
    pub(super) fn prepare<T, E: Display>(
        &mut self,
        name: &str,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Option<T> {
        self.begin(name);
        work().inspect_err(|error| self.end(name, Outcome::Failed, format!("{error:#}"), Value::Null)).ok()
    }

    /// Runs a check. `work` returns what it found, in words.
    pub(super) fn check<E: Display>(&mut self, name: &str, work: impl FnOnce() -> Result<String, E>) {
        if let Some(detail) = self.prepare(name, work) {
            self.end(name, Outcome::Passed, detail, Value::Null);
        }
    }

    /// Logs a passed check, with its figures for programs to read.
    pub(super) fn measured(&mut self, name: &str, figures: &(impl Display + Serialize)) {
        self.end(
            name,
            Outcome::Passed,
            figures.to_string(),
            serde_json::to_value(figures).unwrap_or_default(),
        );
    }

    /// Logs checks that have already run.
    pub(super) fn found(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for Finding { subject, outcome } in findings {
            self.check(&subject, || outcome);
        }
    }

    pub(super) fn skip(&mut self, name: &str, reason: impl Display) {
        self.end(name, Outcome::Skipped, reason.to_string(), Value::Null);
    }

    fn end(&mut self, name: &str, outcome: Outcome, detail: String, figures: Value) {
        self.has_failed |= outcome == Outcome::Failed;
        let check = Check { subject: self.subject(name), outcome, detail, figures };
        (self.sink)(Event::Ended(check));
    }

    fn subject(&self, name: &str) -> Subject {
        Subject { name: name.to_owned(), model: self.model.clone() }
    }
}

#[derive(Serialize)]
pub(super) struct StageReport {
    name: String,
    pub(super) outcome: Outcome,
    /// The first failure, or why all was skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    seconds: f64,
    checks: Vec<Check>,
    /// The last lines that a failed stage's process, and its workers, wrote to standard error.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) log: Vec<String>,
    /// The check that began last, which gets the blame for a crash or a hang.
    #[serde(skip)]
    running: Subject,
    #[serde(skip)]
    began: Instant,
    /// Prints a line for people.
    #[serde(skip)]
    print: fn(&dyn Display),
}

impl StageReport {
    /// Prints the stage's name, and later each check as it ends. With `json`, that goes to standard error.
    pub(super) fn start(name: String, json: bool) -> Self {
        let print: fn(&dyn Display) =
            if json { |line| _ = writeln!(std::io::stderr(), "{line}") } else { |line| say(line) };
        print(&name);
        Self {
            name,
            outcome: Outcome::Skipped,
            reason: None,
            seconds: 0.0,
            checks: Vec::new(),
            log: Vec::new(),
            running: Subject { name: "opening the device".into(), model: None },
            began: Instant::now(),
            print,
        }
    }

    pub(super) fn add(&mut self, event: Event) {
        let check = match event {
            Event::Began(subject) => {
                self.running = subject;
                return;
            }
            Event::Ended(check) => check,
        };
        let text = check.to_string().replace('\n', "\n          ");
        (self.print)(&format_args!("  {:<7} {text}", check.outcome));
        self.outcome = self.outcome.max(check.outcome);
        self.checks.push(check);
    }

    /// Fails the check that was running when the stage's process ended or hung.
    pub(super) fn cut_short(&mut self, detail: String) {
        let subject = self.running.clone();
        self.add(Event::Ended(Check { subject, outcome: Outcome::Failed, detail, figures: Value::Null }));
    }

    pub(super) fn finish(mut self) -> Self {
        self.seconds = self.began.elapsed().as_millis() as f64 / 1e3;
        let deciding = self.checks.iter().find(|check| check.outcome == self.outcome);
        self.reason = deciding.filter(|_| self.outcome != Outcome::Passed).map(Check::to_string);
        if self.outcome != Outcome::Failed {
            self.log.clear();
        }
        for line in &self.log {
            (self.print)(&format_args!("  | {line}"));
        }
        (self.print)(&"");
        self
    }
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(model) = &self.subject.model {
            write!(f, "{model}, ")?;
        }
        write!(f, "{}: {}", self.subject.name, self.detail)
    }
}

/// One line for each stage.
pub(super) fn summary(reports: &[StageReport]) -> String {
    let line = |StageReport { name, outcome, seconds, reason, .. }: &StageReport| {
        format!("{name:<9} {outcome:<7} {seconds:>5.0} s  {}", reason.as_deref().unwrap_or_default())
            .trim_end()
            .to_owned()
    };
    reports.iter().map(line).collect::<Vec<_>>().join("\n")
}
