//! Enough of the hub's HTTP interface, on loopback, to serve one model and to misbehave.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Barrier, Mutex, MutexGuard};

use serde_json::json;

use crate::HubSettings;
use crate::repository::sha256;

/// The id of the one model.
pub const MODEL: &str = "acme/tiny";
/// Its one commit.
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// A name for that commit besides `main`, with a character that a URL must escape.
pub const TAG: &str = "release/v1";

/// What goes wrong when weights are sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Mishap {
    /// The connection closes before the first byte.
    HangUp,
    /// It closes halfway.
    CutOff,
    /// It stays open, and falls silent halfway.
    Stall,
    /// The last byte is wrong.
    FlippedBit,
}

/// What a test sets, and what it reads back.
#[derive(Default)]
pub struct State {
    /// The commit's files. Those that end in `.safetensors` or `.gguf` are weights, and are kept in a store elsewhere.
    pub files: BTreeMap<String, Vec<u8>>,
    /// Files are served only to this token.
    pub gate: Option<&'static str>,
    /// A mirror serves weights itself and ignores ranges.
    pub is_mirror: bool,
    /// The size that redirects give for weights in place of the true one. Empty leaves the header out.
    pub linked_size: Option<&'static str>,
    /// The status and headers with which the next requests are refused. Each request pops one.
    pub refusals: Vec<&'static str>,
    /// What goes wrong in the next transfers of weights. Each transfer pops one.
    pub mishaps: Vec<Mishap>,
    /// Every transfer of weights waits here halfway.
    pub barrier: Option<Arc<Barrier>>,
    /// How many requests the hub and the store have received.
    pub requests: usize,
    /// The requests that brought a token to the store.
    pub leaked_tokens: usize,
    /// The names of the files that have been sent, in order.
    pub sent: Vec<String>,
    /// The bytes of weights that have been sent.
    pub weight_bytes: usize,
    store: String,
}

/// A hub and its store, each on a port of its own.
pub struct MockHub {
    endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    /// Starts to serve these files.
    pub fn serving(files: BTreeMap<String, Vec<u8>>) -> Self {
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        state.lock().unwrap().store = listen(state.clone());
        Self { endpoint: listen(state.clone()), state }
    }

    /// The hub answers nothing while this is held.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// What `HF_ENDPOINT` must be for another process to use it.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// The settings of a machine that uses this hub, and keeps its cache in `cache`.
    pub fn settings(&self, cache: &Path) -> HubSettings {
        HubSettings {
            cache: cache.to_owned(),
            endpoint: self.endpoint.clone(),
            token: None,
            show_progress: false,
            ..HubSettings::from_variables(|_| None)
        }
    }
}

fn listen(state: Arc<Mutex<State>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let state = state.clone();
            std::thread::spawn(move || serve(stream, &state));
        }
    });
    endpoint
}

struct Request<'a> {
    is_head: bool,
    path: &'a str,
    /// The first byte and, unless it is empty, the last.
    range: Option<(&'a str, &'a str)>,
    token: Option<&'a str>,
}

struct Answer {
    /// The status and any headers.
    head: String,
    length: usize,
    body: Vec<u8>,
    stalls: bool,
    barrier: Option<Arc<Barrier>>,
}

impl Answer {
    fn new(head: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { head: head.into(), length: body.len(), body, stalls: false, barrier: None }
    }

    fn redirect(location: &str) -> Self {
        Self::new(format!("302 Found\r\nlocation: {location}"), "Found. Redirecting")
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = lines.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let request = Request {
        is_head: lines[0].starts_with("HEAD"),
        path,
        range: header("range: bytes=").and_then(|range| range.split_once('-')),
        token: header("authorization: Bearer "),
    };
    let Answer { head, length, body, stalls, barrier } = state.lock().unwrap().answer(&request);
    write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n")?;
    if request.is_head {
        return Ok(());
    }
    let (first_half, second_half) = body.split_at(body.len() / 2);
    stream.write_all(first_half)?;
    if let Some(barrier) = barrier {
        barrier.wait();
    }
    stream.write_all(second_half)?;
    if stalls {
        stream.read_exact(&mut [0])?;
    }
    Ok(())
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

impl State {
    fn answer(&mut self, request: &Request) -> Answer {
        self.requests += 1;
        if let Some(refusal) = self.refusals.pop() {
            return Answer::new(refusal, "");
        }
        if let Some(revision) = request.path.strip_prefix(&format!("/api/models/{MODEL}/revision/")) {
            if !["main", &TAG.replace('/', "%2F"), COMMIT].contains(&revision) {
                return Answer::new("404 Not Found\r\nx-error-code: RevisionNotFound", "");
            }
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            return Answer::new("200 OK", json!({"sha": COMMIT, "siblings": siblings}).to_string());
        }
        if let Some(path) = request.path.strip_prefix("/store/") {
            self.leaked_tokens += usize::from(request.token.is_some());
            // The store redirects once more, within itself.
            return match path.strip_prefix("near/") {
                Some(name) => self.send(name, request),
                None => Answer::redirect(&format!("/store/near/{path}")),
            };
        }
        let resolved = request.path.strip_prefix(&format!("/{MODEL}/resolve/{COMMIT}/"));
        let Some(name) = resolved.or(request.path.strip_prefix("/resolve-cache/")) else {
            return Answer::new("401 Unauthorized\r\nx-error-message: Invalid username or password.", "");
        };
        if self.gate.is_some_and(|gate| request.token != Some(gate)) {
            Answer::new("401 Unauthorized\r\nx-error-code: GatedRepo", "")
        } else if self.is_mirror || resolved.is_none() {
            self.send(name, request)
        } else if is_weights(name) {
            let mut answer = Answer::redirect(&format!("{}/store/{name}", self.store));
            answer.head += &format!("\r\nx-linked-etag: \"{}\"", self.etag(name));
            let size = self.linked_size.map_or_else(|| self.files[name].len().to_string(), str::to_owned);
            if !size.is_empty() {
                answer.head += &format!("\r\nx-linked-size: {size}");
            }
            answer
        } else {
            Answer::redirect(&format!("/resolve-cache/{name}"))
        }
    }

    /// The SHA-256 for weights. Other files have a Git object id, of 40 digits.
    pub fn etag(&self, name: &str) -> String {
        sha256(&self.files[name][..]).unwrap()[..if is_weights(name) { 64 } else { 40 }].to_owned()
    }

    fn send(&mut self, name: &str, request: &Request) -> Answer {
        let bytes = &self.files[name];
        if request.is_head {
            return Answer::new(format!("200 OK\r\netag: W/\"{}\"", self.etag(name)), &bytes[..]);
        }
        let mut answer = match request.range.filter(|_| !self.is_mirror) {
            Some((first, "")) => Answer::new("206 Partial Content", &bytes[first.parse().unwrap()..]),
            // A peek is no transfer.
            Some((first, last)) => {
                let end = bytes.len().min(last.parse::<usize>().unwrap() + 1);
                return Answer::new("206 Partial Content", &bytes[first.parse().unwrap()..end]);
            }
            None => Answer::new("200 OK", &bytes[..]),
        };
        self.sent.push(name.to_owned());
        if is_weights(name) {
            let mishap = self.mishaps.pop();
            match mishap {
                Some(Mishap::HangUp) => answer.body.clear(),
                Some(Mishap::CutOff | Mishap::Stall) => answer.body.truncate(answer.length / 2),
                Some(Mishap::FlippedBit) => answer.body[answer.length - 1] ^= 1,
                None => {}
            }
            answer.stalls = mishap == Some(Mishap::Stall);
            answer.barrier = self.barrier.clone();
            self.weight_bytes += answer.body.len();
        }
        answer
    }
}
